"""Arguments for `round_groups`, in any shape.

Its sums are not exact, so twins could part at a near tie. A test holds the self-check's examples well away from any.
"""

from collections.abc import Iterator

import torch

from bitlathe.kernels.examples import Arguments


def rounding_groups(
    groups: int, size: int, rows: int, codewords: int, width: int, even: bool, search: bool = True
) -> Arguments:
    """IQ2_S is (groups, 16, rows, 1024, 8, False), and IQ3_XXS (groups, 32, rows, 256, 4, True)."""
    generator = torch.Generator().manual_seed(0)

    def uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        return torch.empty(shape, device="cpu").uniform_(low, high, generator=generator)

    table = uniform(1, 9, codewords, width)
    values = uniform(-1, 1, groups, size, rows) * uniform(0, 1, groups, size, rows)
    units = uniform(1, 4, groups, rows) / (256 if search else 32)
    return values, uniform(0.3, 3, groups, size), units, table[table.norm(dim=1).argsort()], even, search


def for_round_groups() -> Iterator[Arguments]:
    yield rounding_groups(1, 8, 40, 1024, 8, even=False)
    yield rounding_groups(1, 16, 40, 32, 4, even=True)
