"""The inside of `cut`, `unstack` and `join`, which make several episodes of one, or one of two."""
