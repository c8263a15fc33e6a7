"""Zarr 2 and 3, in a folder or a zip."""
