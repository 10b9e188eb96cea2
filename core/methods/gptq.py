"""GPTQ: round the columns in order of importance, each making up for the error of those before it.

Groups and their grids are fixed beforehand, so the result needs no permutation at run time.
"""

import torch
from torch import Tensor

from bitlathe.core.formats.scheme import Grid
from bitlathe.core.formats.weights import IntWeight
from bitlathe.core.methods.grids import clipped_by_importance, rounded
from bitlathe.core.methods.metric import Factor
from bitlathe.kernels.sweep import sweep

RUN = 32  # columns that one sweep rounds; earlier ones reach them through a matmul


def gptq(weight: Tensor, factor: Factor, grid: Grid) -> IntWeight:
    """weight is float32 [batch, rows, columns]."""
    scales, zeros = clipped_by_importance(weight, factor.importance, grid)
    columns = _pick(weight.mT.contiguous(), factor.order)
    grids = scales.mT.contiguous(), zeros.mT.contiguous()
    misses = torch.empty_like(columns)
    for start in range(0, columns.shape[1], RUN):
        run = slice(start, start + RUN)
        targets = columns[:, run].baddbmm(factor.coupling[:, run, :start], misses[:, :start])
        run_scales, run_zeros = (_pick(each, factor.order[:, run] // grid.group_size) for each in grids)
        misses[:, run] = sweep(targets, columns[:, run], factor.coupling[:, run, run], run_scales, run_zeros, grid.bits)
    on_grid = _pick(columns.sub_(misses), factor.order.argsort()).mT.contiguous()
    return rounded(on_grid, scales, zeros, grid)


def _pick(matrices: Tensor, rows: Tensor) -> Tensor:
    """Of each matrix [batch, n, m], that entry's `rows` [batch, k]."""
    batch, count, _ = matrices.shape
    flat = rows + count * torch.arange(batch, device=rows.device)[:, None]
    return matrices.flatten(0, 1).index_select(0, flat.flatten()).unflatten(0, rows.shape)
