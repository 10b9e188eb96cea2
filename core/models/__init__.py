"""Source models: their families, their files and their forward pass."""
