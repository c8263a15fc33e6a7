"""Logs with one row a step: CSV, JSON, JSON lines and Parquet."""
