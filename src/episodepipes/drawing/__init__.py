"""Batches and episodes as pictures."""
