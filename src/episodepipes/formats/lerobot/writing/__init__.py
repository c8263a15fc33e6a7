"""Writing a LeRobot v3.0 dataset."""
