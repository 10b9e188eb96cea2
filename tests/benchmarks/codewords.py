"""The codebook types beside ggml's own encoders, on normal weights of equal importance and one thread.

python tests/benchmarks/codewords.py      needs llama.cpp, as tests/llama_cpp does
"""

import sys
import time
from pathlib import Path

import torch

sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in ("support", "llama_cpp"))

from test_encoders import encoded_by_ggml

from bitlathe.core.formats.gguf.packing import from_blocks
from bitlathe.core.formats.gguf.types import TYPES
from bitlathe.core.methods.quantizers.registry import grid_quantizer
from bitlathe.core.methods.solver import searched
from bitlathe.core.system.devices import tuned


def ours(weight, block_type):
    quantizer = grid_quantizer(block_type.numbers, [[weight[None]]])
    return searched(weight[None], torch.ones_like(weight[:1]), quantizer).dequantize()[0]


def ggmls(weight, block_type):
    return from_blocks(torch.from_numpy(encoded_by_ggml(weight, block_type)), block_type).dequantize()


def measured(encode, weight, block_type):
    encode(weight[:1], block_type)  # which makes the tables
    began = time.process_time()
    rounded = encode(weight, block_type)
    nanoseconds = 1e9 * (time.process_time() - began) / weight.numel()
    return f"{(rounded - weight).square().mean():.4f} | {nanoseconds:.0f}"


def main():
    weight = torch.randn(1024, 512, generator=torch.Generator().manual_seed(0))
    print("| Type | Our squared error | Our ns a weight | ggml's error | ggml's ns |\n|---|---:|---:|---:|---:|")
    for name, block_type in TYPES.items():
        if block_type.codebook:
            print(f"| {name} | {measured(ours, weight, block_type)} | {measured(ggmls, weight, block_type)} |")


if __name__ == "__main__":
    with tuned(1):
        main()
