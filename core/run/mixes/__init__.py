"""Comparing mixes of precisions at one size, on text that their solves did not see."""
