"""Each Triton kernel's time beside its torch twin's, at the sizes of real models. Needs a GPU."""

import sys
from functools import partial

import torch

from bitlathe.kernels import examples
from bitlathe.kernels.matmul import int4_matmul
from bitlathe.kernels.pack import pack_words
from bitlathe.kernels.score import score_grids
from bitlathe.kernels.sweep import sweep

CASES = [
    ("the scale search, 4096 columns", score_grids, examples.scoring, (32, 1, 384, 128, 4, None)),
    ("the clip search, 28672 rows", score_grids, examples.scoring, (1, 16, 28672, 128, 4, torch.bfloat16)),
    ("4096 rows", sweep, examples.sweeping, (1, 32, 4096, 4)),
    ("64 experts of 2816 rows", sweep, examples.sweeping, (64, 32, 2816, 4)),
    ("14336 x 4096", pack_words, examples.packing, (14336, 4096, 4, 0)),
    ("1 token, 14336 x 4096", int4_matmul, examples.multiplying, (1, 14336, 4096, 128, torch.bfloat16)),
    ("2048 tokens, 14336 x 4096", int4_matmul, examples.multiplying, (2048, 14336, 4096, 128, torch.bfloat16)),
]


def main():
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU, and torch finds none.")
    from triton.testing import do_bench

    print(f"{torch.cuda.get_device_name()}\n\n| Kernel | Case | torch ms | Triton ms |\n|---|---|---:|---:|")
    for case, twin, make, shape in CASES:
        arguments = [each.cuda() if torch.is_tensor(each) else each for each in make(*shape)]
        plain, fused = (do_bench(partial(function, *arguments)) for function in (twin.plain, twin.triton))
        print(f"| {twin.name} | {case} | {plain:.3f} | {fused:.3f} |", flush=True)


if __name__ == "__main__":
    main()
