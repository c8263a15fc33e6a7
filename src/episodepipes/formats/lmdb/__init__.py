"""LMDB databases with one key for each step."""
