"""Recordings: MCAP, ROS 2 folders and ROS 1 bags."""
