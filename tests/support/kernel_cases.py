"""Awkward arguments for each twinned kernel, for Triton's interpreter and for a GPU."""

import pytest
import torch

from bitlathe.core.formats.fp4 import NV_GROUPS
from bitlathe.core.formats.fp8 import BY_BLOCK
from bitlathe.core.formats.gguf.types import TYPES
from bitlathe.core.formats.numbers import WHOLE, Numbers
from bitlathe.kernels import examples
from bitlathe.kernels.codeword_examples import rounding_groups
from bitlathe.kernels.codewords import round_groups
from bitlathe.kernels.matmul import int4_matmul
from bitlathe.kernels.pack import pack_words
from bitlathe.kernels.rounding import Levels
from bitlathe.kernels.score import score_grids
from bitlathe.kernels.sweep import sweep

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
GRIDS = [Numbers(4, 32, symmetric=False), NV_GROUPS, Numbers(8, WHOLE), BY_BLOCK]
BLOCK_GRIDS = [TYPES[name].numbers for name in ("Q3_K", "Q4_K", "IQ4_NL")]  # signed, with offsets, and a table


def on_floats(make):
    return lambda *shape: examples.on_floats(make(*shape))


SHAPES = {
    (score_grids, on_floats(examples.scoring)): [
        (2, 8, 65, 16, 4, None),
        (1, 3, 5, 16, 4, torch.float32),
        (2, 1, 7, 128, 8, None),
    ],
    (sweep, on_floats(examples.sweeping)): [(1, 1, 1, 4), (3, 32, 33, 4), (2, 7, 31, 8)],
    (int4_matmul, on_floats(examples.multiplying)): [(1, 33, 576, 16, torch.bfloat16), (17, 5, 48, 16, torch.float32)],
    (score_grids, examples.scoring): [  # batch, candidates, rows, size, bits, the hessian's dtype
        (1, 1, 1, 32, 4, None),
        (3, 2, 65, 128, 8, None),
        (2, 3, 7, 20, 2, None),
        (2, 3, 65, 64, 3, torch.float32),
        (1, 2, 5, 40, 5, torch.float32),
        (3, 1, 1, 128, 4, torch.bfloat16),
        (1, 2, 64, 8, 6, torch.bfloat16),
    ],
    (sweep, examples.sweeping): [  # batch, run, rows, bits
        (1, 1, 1, 4),
        (3, 32, 33, 4),
        (1, 64, 5, 8),
        *((2, 7, 31, bits) for bits in range(2, 9)),
    ],
    (pack_words, examples.packing): [  # rows, columns, bits, dim, order
        (8, 1, 4, 0, None),
        (1, 8, 4, 1, AWQ_ORDER),
        (40, 131, 4, 0, AWQ_ORDER),
        (131, 40, 4, 1, None),
        (12, 7, 8, 0, None),
        (7, 12, 8, 1, None),
        (32, 3, 2, 0, None),
        (3, 48, 2, 1, None),
    ],
    (int4_matmul, examples.multiplying): [  # tokens, rows, columns, group size, dtype
        (1, 1, 2, 2, torch.float32),
        (1, 33, 576, 64, torch.bfloat16),
        (17, 65, 96, 32, torch.float16),
        (65, 3, 256, 128, torch.bfloat16),
        (5, 16, 200, 128, torch.float32),  # a partial last group
        (2, 7, 192, 128, torch.float32),  # and one with aligned halves
        (3, 5, 14, 1, torch.float32),  # what reordered groups become
    ],
}
CASES = [
    pytest.param(twin, make(*shape), id=f"{twin.name}{shape}{'' if hasattr(examples, make.__name__) else ' on floats'}")
    for (twin, make), shapes in SHAPES.items()
    for shape in shapes
]
for name, bits, levels in ("signed", 3, Levels(-4, 3)), ("offsets", 5, Levels(0, 31)), ("table", 8, examples.UNEVEN):
    for twin, make, shape in (
        (score_grids, examples.scoring, (2, 3, 65, 16, bits, None)),
        (score_grids, examples.scoring, (1, 2, 5, 16, bits, torch.float32)),
        (sweep, examples.sweeping, (2, 9, 33, bits)),
    ):
        CASES.append(pytest.param(twin, examples.on_levels(make(*shape), levels), id=f"{twin.name}{shape} {name}"))
for change in examples.with_offsets, examples.with_table:
    CASES.append(
        pytest.param(int4_matmul, change(examples.multiplying(17, 33, 96, 32, torch.float32)), id=change.__name__)
    )
for shape in (  # groups, size, rows, codewords, width, even, search
    (1, 8, 1, 16, 8, True, True),
    (1, 16, 5, 1024, 8, False, True),
    (1, 32, 3, 32, 4, True, True),
    (2, 8, 65, 32, 4, False, False),
):
    CASES.append(pytest.param(round_groups, rounding_groups(*shape), id=f"round_groups{shape}"))


def placed(arguments, device, strided=False):
    """If `strided`, each tensor is a transposed slice of a larger one, whose other values would spoil the result."""

    def place(tensor):
        if not strided or tensor.dim() == 1:
            return tensor.to(device)
        shape = [2 * size + 1 for size in tensor.mT.shape]
        whole = torch.full(shape, torch.nan if tensor.is_floating_point() else 255, dtype=tensor.dtype, device=device)
        return whole[(slice(1, None, 2),) * tensor.dim()].mT.copy_(tensor)

    return [place(each) if torch.is_tensor(each) else each for each in arguments]


def assert_twins_agree(twin, arguments):
    """Exactly for integers and sweeps, else as closely as the coarsest argument allows."""
    actual, expected = twin.triton(*arguments), twin.plain(*arguments)
    coarsest = max(torch.finfo(t.dtype).eps if t.is_floating_point() else 0 for t in arguments if torch.is_tensor(t))
    tolerance = max(coarsest, 1e-5) * float(expected.abs().max()) if twin.tolerance else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def solver_inputs(device, batch=2, rows=24, columns=96):
    """Normal weights, and the H of correlated inputs."""
    generator = torch.Generator().manual_seed(0)
    weight, mixing = (torch.randn(batch, size, columns, generator=generator) for size in (rows, 2 * columns))
    return weight.to(device), (mixing.mT @ mixing / columns).to(device)
