"""Each Triton kernel against torch on a GPU: whether they agree, and their times at a real model's size."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bitlathe.core.events import Finding
from bitlathe.core.system.kernel_checks import fallback_finding
from bitlathe.kernels import examples
from bitlathe.kernels.codeword_examples import rounding_groups
from bitlathe.kernels.codewords import round_groups
from bitlathe.kernels.matmul import int4_matmul
from bitlathe.kernels.pack import pack_words
from bitlathe.kernels.score import score_grids
from bitlathe.kernels.sweep import sweep
from bitlathe.kernels.twins import Twin

REPEATS = 10
CASES: list[tuple[Twin[...], str, Callable[..., examples.Arguments], tuple[Any, ...]]] = [
    (score_grids, "the scale search, 4096 columns", examples.scoring, (32, 1, 384, 128, 4, None)),
    (score_grids, "the clip search, 28672 rows", examples.scoring, (1, 16, 28672, 128, 4, torch.bfloat16)),
    (sweep, "4096 rows", examples.sweeping, (1, 32, 4096, 4)),
    (sweep, "64 experts of 2816 rows", examples.sweeping, (64, 32, 2816, 4)),
    (sweep, "4096 rows of FP4", lambda *shape: examples.on_floats(examples.sweeping(*shape)), (1, 32, 4096, 4)),
    (round_groups, "16 experts of 3072 rows in IQ2_S", rounding_groups, (16, 16, 3072, 1024, 8, False)),
    (pack_words, "14336 x 4096", examples.packing, (14336, 4096, 4, 0)),
    (int4_matmul, "1 token, 14336 x 4096", examples.multiplying, (1, 14336, 4096, 128, torch.bfloat16)),
    (int4_matmul, "2048 tokens, 14336 x 4096", examples.multiplying, (2048, 14336, 4096, 128, torch.bfloat16)),
]


def kernel_times(device: torch.device) -> Iterator[Finding]:
    for twin, case, make, shape in CASES:
        arguments = [each.to(device) if torch.is_tensor(each) else each for each in make(*shape)]
        plain, fused = (_milliseconds(function, arguments, device) for function in (twin.plain, twin))
        if (check := twin.check(device)).problem:
            yield fallback_finding(check)
        else:
            message = f"{twin.name} agrees with torch. For {case}: {fused:.3f} ms, against torch's {plain:.3f} ms."
            yield Finding(code="kernel", severity="info", message=message)


def _milliseconds(function: Callable[..., object], arguments: list[Any], device: torch.device) -> float:
    function(*arguments)  # the first call compiles
    torch.cuda.synchronize(device)
    began = time.perf_counter()
    for _ in range(REPEATS):
        function(*arguments)
    torch.cuda.synchronize(device)
    return 1000 * (time.perf_counter() - began) / REPEATS
