"""Quantize a language model into a checkpoint that is known to load."""

__version__ = "0.1.0"
