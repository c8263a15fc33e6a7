"""Minari's Arrow storage."""
