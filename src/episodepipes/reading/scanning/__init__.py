"""How `scan` calls functions on each step."""
