"""Files whose arrays hold many episodes, end to end or along an axis, and how to tell those apart."""
