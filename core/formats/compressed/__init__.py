"""compressed-tensors: W4A16, and FP8 under its config."""
