"""TensorDicts that were saved as folders."""
