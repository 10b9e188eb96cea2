"""The inner loop of GPTQ and of coordinate descent: round a run of columns, each making up for those before it."""

import torch
from torch import Tensor

from bitlathe.kernels import examples
from bitlathe.kernels.twins import twinned


@twinned(examples.for_sweep)
def sweep(targets: Tensor, base: Tensor, coupling: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    """Return `base` minus the rounded values.

    Column i is rounded from targets[i] + sum over j < i of coupling[i, j] * (base[j] - rounded[j]).
    coupling is [batch, run, run]; the others are [batch, run, rows], columns first so that each is contiguous.
    """
    misses = torch.empty_like(base)
    columns = (each.split(1, 1) for each in (targets, base, coupling, scales, -zeros, 2**bits - 1 - zeros, misses))
    for done, (target, start, pull, scale, lowest, highest, miss) in enumerate(zip(*columns, strict=True)):
        level = torch.baddbmm(target, pull[..., :done], misses[:, :done]).div_(scale).round_()
        level.clamp_min_(lowest).clamp_max_(highest)
        torch.addcmul(start, level, scale, value=-1, out=miss)
    return misses
