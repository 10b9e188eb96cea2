"""The inner loop of GPTQ (arXiv:2210.17323): round a run of columns, with error feedback."""

from contextlib import nullcontext

import torch
from torch import Tensor

from bitlathe.kernels import examples
from bitlathe.kernels.rounding import Kind, Levels, to_floats_, to_steps
from bitlathe.kernels.twins import twinned


@twinned(examples.for_sweep)
def sweep(targets: Tensor, base: Tensor, coupling: Tensor, scales: Tensor, zeros: Tensor | None, kind: Kind) -> Tensor:
    """Return `base` minus the rounded values.

    Column i is rounded from targets[i] + sum over j < i of coupling[i, j] * (base[j] - rounded[j]).
    coupling is [batch, run, run]. The others are [batch, run, rows], so a column is contiguous.
    """
    # Each error is pushed into all later columns at once. A matmul for each is four times slower.
    pending = targets.transpose(0, 1).clone(memory_format=torch.contiguous_format)
    errors = torch.empty_like(base)
    # A CPU spends most of this time on making views and calls, which are cheaper in inference mode.
    with torch.inference_mode() if base.is_cpu else nullcontext():
        pushes = coupling.permute(2, 1, 0)[..., None]
        limits = [] if zeros is None else [zeros] if isinstance(kind, Levels) else [-zeros, 2**kind - 1 - zeros]
        by_column = [each.unbind(1) for each in (base, scales, errors, *limits)]
        columns = zip(pending, pushes, *by_column, strict=True)
        for done, (target, push, original, scale, error, *ends) in enumerate(columns, 1):
            level = target.div_(scale)
            if isinstance(kind, Levels):
                level = to_steps(level, ends[0] if ends else None, kind)
            elif ends:
                level.round_().clamp_min_(ends[0]).clamp_max_(ends[1])
            else:
                to_floats_(level, kind)
            torch.addcmul(original, level, scale, value=-1, out=error)
            pending[done:].addcmul_(push[done:], error)
    return errors
