"""FP8 (e4m3), with a scale for each tensor, each row or each 128 x 128 block."""
