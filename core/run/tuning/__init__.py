"""Tuning what a solved model stores in floating point. stages/tune.py runs it."""
