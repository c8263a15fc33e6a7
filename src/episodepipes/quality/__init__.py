"""The inside of `check` and `check_quality`: reading each episode once, and judging it beside the others."""
