"""XᵀX from tokens that are rounded to int8, for a CPU with AVX-512 VNNI, which multiplies them four times as fast.

Integer products are exact, so the result is the Gram matrix of slightly noisy tokens. That noise acts as damping: it
adds at most about 1% to a channel's diagonal entry, and mostly under 0.1%, where the solvers add 3% of their own.
"""

import math

import torch
from torch import Tensor

from bitlathe.kernels.gram import CPU_TILE, CPU_TOKENS

FEWEST_TOKENS, FEWEST_COLUMNS = 1024, 512  # with fewer, rounding costs what it saves
TILE = 2 * CPU_TILE


def suits_int8(rows: Tensor) -> bool:
    """Without oneDNN's VNNI kernel, torch's integer matmul is a plain loop."""
    is_large = len(rows) >= FEWEST_TOKENS and rows.shape[1] >= FEWEST_COLUMNS
    has_kernel = torch._C._has_mkldnn and torch._C._get_mkldnn_enabled() and torch.cpu._is_vnni_supported()
    return rows.is_cpu and rows.dtype == torch.float32 and is_large and has_kernel


def add_gram_int8(total: Tensor, rows: Tensor) -> Tensor:
    """As `add_gram`, and fills at least the same tiles. Returns each column's largest magnitude."""
    peaks = []
    for some in rows.tensor_split(math.ceil(len(rows) / CPU_TOKENS)):
        large, peak = _large_tokens(some)
        steps = peak.clamp(min=1e-30) / 127
        codes = _rounded(some, 1 / steps).index_fill_(0, large, 0)
        exact = some[large]
        for start in range(0, rows.shape[1], TILE):
            here = slice(start, start + TILE)
            sums = torch._int_mm(codes[:, start:].T, codes[:, here])
            tile = total[start:, here].addcmul_(sums.float().mul_(steps[here]), steps[start:, None])
            tile.addmm_(exact[:, start:].T, exact[:, here])
        peaks += [peak, exact.abs().amax(0)]
    return torch.stack(peaks).amax(0)


def _piece(rows: Tensor) -> int:
    """How many tokens are taken at once, so that they stay in the cache."""
    return 256 if rows.shape[1] < 1024 else 128


def _large_tokens(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The largest token of each piece, and the others' peaks [columns].

    Those tokens stay in float32. A sample's first can be so large that it would leave the others no levels.
    """
    large, peaks, piece = [], [], _piece(rows)
    for start in range(0, len(rows), piece):
        magnitudes = rows[start : start + piece].abs()
        largest = int(magnitudes.sum(1).argmax())
        magnitudes[largest] = 0
        large.append(start + largest)
        peaks.append(magnitudes.amax(0))
    return torch.tensor(large, device="cpu"), torch.stack(peaks).amax(0)


def _rounded(rows: Tensor, factors: Tensor) -> Tensor:
    codes = torch.empty_like(rows, dtype=torch.int8)
    for piece, its_codes in zip(rows.split(_piece(rows)), codes.split(_piece(rows)), strict=True):
        its_codes.copy_((piece * factors).round_())
    return codes
