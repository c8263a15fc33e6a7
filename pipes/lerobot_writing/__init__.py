"""The inside of `write_lerobot`."""
