"""Pickled lists of episodes or of steps."""
