"""Errors, and what any part may need of the process or the job that it runs in."""
