"""Files from `torch.save`."""
