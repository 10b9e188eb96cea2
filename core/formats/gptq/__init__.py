"""GPTQ: symmetric, 4 or 8 bit, with no reordering when serving."""
