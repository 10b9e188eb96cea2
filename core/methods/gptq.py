"""GPTQ: round the columns in order of importance, each making up for the error of those before it.

Groups and their grids are fixed beforehand, so the result needs no permutation at run time.
"""

from itertools import count

import torch
from torch import Tensor

from bitlathe.core.methods.grids import clipped_by_importance
from bitlathe.core.methods.hessian import Factor, pick
from bitlathe.core.methods.quantizer import Quantizer, Rounded
from bitlathe.kernels.sweep import sweep

# The columns of a run are rounded by one sweep. Earlier ones reach them through two matmuls, one for a whole band.
CPU_RUN, CPU_BAND = 32, 128
GPU_RUN, GPU_BAND = 64, 2048


def gptq(weight: Tensor, factor: Factor, quantizer: Quantizer) -> Rounded:
    """weight is float32 [batch, rows, columns]."""
    scales, zeros = clipped_by_importance(weight, factor.importance, quantizer)
    columns = pick(weight.mT.contiguous(), factor.order)
    by_group = [each.mT.contiguous() for each in (scales, zeros) if each is not None]
    groups, bits = factor.order // quantizer.span(weight.shape[-1]), quantizer.numbers.bits
    length, width = (GPU_RUN, GPU_BAND) if weight.is_cuda else (CPU_RUN, CPU_BAND)
    misses = torch.empty_like(columns)  # original minus rounded
    for first in range(0, columns.shape[1], width):
        band = slice(first, first + width)
        pulled = columns[:, band].baddbmm(factor.coupling[:, band, :first], misses[:, :first])
        runs = (each.split(length, 1) for each in (pulled, *(pick(grids, groups[:, band]) for grids in by_group)))
        for start, targets, run_scales, *run_zeros in zip(count(first, length), *runs):
            run = slice(start, start + length)
            targets = targets.baddbmm(factor.coupling[:, run, first:start], misses[:, first:start])
            grid = run_scales, run_zeros[0] if run_zeros else None, bits
            misses[:, run] = sweep(targets, columns[:, run], factor.coupling[:, run, run], *grid)
    columns -= misses
    del misses
    columns = pick(columns, factor.order.argsort())  # one step at a time, as each makes a copy
    columns = columns.mT.contiguous()
    return quantizer.rounded(columns, scales, zeros)
