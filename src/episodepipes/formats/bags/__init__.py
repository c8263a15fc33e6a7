"""Recordings: MCAP, ROS 2 folders and ROS 1 bags.

- A key is its topic's name without the leading slash. Pictures lose their alpha, and a list whose length varies is an
  object for each step. JSON numbers are float64.
- Joints that come in separate messages are joined for as long as each is fresh. A frame of `tf` is stale while it has
  another parent than its first.
- Nothing in a file is run: definitions are interpreted as data, and SQLite's views and generated columns are refused.
"""
