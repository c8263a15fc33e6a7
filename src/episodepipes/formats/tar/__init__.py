"""Tar shards in WebDataset's convention."""
