"""Round groups of weights to an integer grid and measure what is lost."""

import torch
from torch import Tensor

SMALLEST_SCALE = 2.0**-24  # float16's least positive number


def storable(scales: Tensor) -> Tensor:
    """The nearest scales that survive both a float16 file and a bfloat16 server, and are never zero."""
    return scales.abs().clamp_(min=SMALLEST_SCALE).bfloat16().half().float().copysign_(scales)


def fit(low: Tensor, high: Tensor, bits: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """Scales and zero points for groups that span `low` <= 0 <= `high`."""
    top = 2**bits - 1
    if symmetric:
        # There is one more level below zero than above; the scale's sign gives it to the longer side.
        zero = 2 ** (bits - 1)
        scales = storable(torch.where(high > -low, high, low) / -zero)
        return scales, torch.full_like(scales, zero)
    scales = storable((high - low) / top)
    return scales, (-low / scales).round_().clamp_(0, top)


def extremes(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The span of the last dimension, widened to hold zero so that zero is always on the grid."""
    return groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)


def steps(groups: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    """Each weight's nearest level, counted from zero. groups [..., size]; scales and zeros [...]."""
    zeros = zeros[..., None]
    # On a CPU, two one-sided clamps are eight times as fast as one with tensors on both sides.
    return (groups / scales[..., None]).round_().clamp_min_(-zeros).clamp_max_(2**bits - 1 - zeros)


def residual(groups: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    """Rounded minus original. The arguments broadcast, so one call can try many grids."""
    return steps(groups, scales, zeros, bits).mul_(scales[..., None]).sub_(groups)
