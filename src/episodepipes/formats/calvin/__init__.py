"""CALVIN as it is published."""
