"""The inside of `ReplayBuffer`."""
