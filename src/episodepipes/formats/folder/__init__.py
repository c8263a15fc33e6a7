"""Episodes that are put together from several files."""
