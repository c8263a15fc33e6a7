"""From a batch of windows to its tensors: plan, fetch and gather."""
