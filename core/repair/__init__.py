"""Auditing a checkpoint that is already quantized, and making it load without changing its outputs."""
