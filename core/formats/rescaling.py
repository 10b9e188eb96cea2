"""Multiplying stored numbers by gains, such that each can still be stored. A gain of 1 changes no bit."""

from dataclasses import replace

import torch
from torch import Tensor

from bitlathe.core.formats.gguf.weights import BlockWeight
from bitlathe.core.formats.weights import IntWeight, QuantizedWeight
from bitlathe.kernels.rounding import storable

LARGEST_SCALE = 65280.0  # that both float16 and bfloat16 hold
GOLDEN = 40503  # of 65,536: its multiples cover that range evenly from the first on


def with_row_gains(weight: QuantizedWeight, gains: Tensor) -> QuantizedWeight:
    """`gains` [rows] are positive. No code changes."""
    if isinstance(weight, BlockWeight):
        minimums = None if weight.minimums is None else rounded_to(weight.minimums * gains[:, None], torch.float16)
        return replace(weight, scales=rounded_to(weight.scales * gains[:, None], torch.float16), minimums=minimums)
    assert isinstance(weight, IntWeight)
    scales = (weight.scales * gains[:, None]).clamp_(-LARGEST_SCALE, LARGEST_SCALE)
    return replace(weight, scales=storable(_dithered(scales)))


def rounded_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest finite values."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)


def _dithered(values: Tensor) -> Tensor:
    """Each goes up or down to a bfloat16, so that a row's mean is kept. Most gains are within half of its step."""
    offsets = torch.arange(values.numel(), device=values.device).mul_(GOLDEN).bitwise_and_(0xFFFF).int()
    bits = values.contiguous().view(torch.int32) + offsets.view(values.shape)
    return bits.bitwise_and_(-0x10000).view(torch.float32)
