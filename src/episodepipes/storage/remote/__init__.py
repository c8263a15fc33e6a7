"""Stores that fsspec reaches, and reading them in ranges through the disk cache."""
