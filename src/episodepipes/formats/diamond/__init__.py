"""The episodes that DIAMOND saves."""
