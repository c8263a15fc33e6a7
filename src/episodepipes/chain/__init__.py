"""Pipes and stages, and how an epoch is laid out by position."""
