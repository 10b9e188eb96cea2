"""How quantized weights are stored."""
