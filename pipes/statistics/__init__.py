"""The inside of `stats`."""
