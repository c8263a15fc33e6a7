"""Frame-exact reading of videos through PyAV."""
