"""Donkey Car's tubs."""
