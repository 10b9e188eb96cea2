"""AWQ: 4 bit with zero points, in the GEMM layout."""
