"""Tallies, sketches and scaling: the machinery of `stats` and `normalize`."""
