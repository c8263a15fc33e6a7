"""The LMDB that GR-1 makes of CALVIN."""
