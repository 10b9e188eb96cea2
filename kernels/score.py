"""Quantize and score in one step: the loss of many candidate grids for each group of weights."""

import torch
from torch import Tensor

from bitlathe.kernels import examples
from bitlathe.kernels.rounding import Kind, Levels, nearest, residual
from bitlathe.kernels.twins import twinned

CPU_TILE = 1 << 19  # elements, so that the temporaries stay in the cache
GPU_TILE = 1 << 27
CPU_SMALL_TILE = 1 << 17


@twinned(examples.for_score, tolerance=0.01)  # with a 16-bit hessian, torch rounds the product to 16 bits
def score_grids(
    groups: Tensor, scales: Tensor, zeros: Tensor | None, kind: Kind, hessian: Tensor, pull: Tensor | None
) -> Tensor:
    """e M eᵀ + e · pull, with e the rounding error of a group on a candidate grid.

    groups and pull are [batch, rows, size]; scales, zeros and the result are [batch, candidates, rows];
    hessian is [batch, size, size], or its diagonal alone as [batch, size].
    """
    if isinstance(kind, int) and zeros is not None and groups.is_cpu and scales.shape[1] > 1 and pull is None:
        kind = Levels(0, 2**kind - 1)  # the same grid, which is scored faster so
    if isinstance(kind, Levels) and hessian.dim() == 2 and pull is None:
        return _score_by_columns(groups, scales, zeros, kind, hessian)
    batch, rows, size = groups.shape
    fit = max(1, (GPU_TILE if groups.is_cuda else CPU_TILE) // (scales.shape[1] * size))
    losses = torch.empty_like(scales)
    entries = max(1, fit // rows)
    for first in range(0, batch, entries):
        some = slice(first, first + entries)
        for start in range(0, rows, fit):
            tile = slice(start, start + fit)
            their_zeros = None if zeros is None else zeros[some, :, tile]
            errors = residual(groups[some, None, tile], scales[some, :, tile], their_zeros, kind)
            if hessian.dim() == 2:
                weighted = errors * hessian[some, None, None]
            else:
                weighted = errors.flatten(1, 2).to(hessian.dtype) @ hessian[some]
                weighted = weighted.view_as(errors).float()
            if pull is not None:
                weighted += pull[some, None, tile]
            losses[some, :, tile] = weighted.mul_(errors).sum(-1)
    return losses


def _score_by_columns(groups: Tensor, scales: Tensor, zeros: Tensor | None, levels: Levels, costs: Tensor) -> Tensor:
    """The same with rows innermost, as a CPU is slow along groups as short as these."""
    batch, rows, size = groups.shape
    fit = max(1, (GPU_TILE if groups.is_cuda else CPU_SMALL_TILE) // (scales.shape[1] * size))
    losses = scales.new_empty(scales.shape)
    entries = max(1, fit // rows)
    for first in range(0, batch, entries):
        some = slice(first, first + entries)
        columns = groups[some].mT.contiguous()[:, :, None]
        for start in range(0, rows, fit):
            tile = slice(start, start + fit)
            ratios = columns[..., tile] / scales[some, None, :, tile].contiguous()  # [entries, size, candidates, rows]
            if zeros is not None:
                ratios += zeros[some, None, :, tile].contiguous()
            errors = nearest(ratios, levels).sub_(ratios)
            errors *= errors
            losses[some, :, tile] = (costs[some, None] @ errors.flatten(2)).view_as(errors[:, 0])
    return losses.mul_(scales).mul_(scales)
