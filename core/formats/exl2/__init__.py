"""EXL2, the format of ExLlamaV2, in which each group of columns has a bit width of its own."""
