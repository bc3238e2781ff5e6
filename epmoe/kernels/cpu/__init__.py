"""The back end for CPU tensors."""
