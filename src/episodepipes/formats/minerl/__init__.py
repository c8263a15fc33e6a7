"""MineRL, as it is released and as it is recorded."""
