"""Decoded blocks of stored columns: where they are cached, and how rows are fetched through the cache."""
