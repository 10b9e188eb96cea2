"""One kind of numbers as the solver sees it: the grids that a group may have, and the weight that they make.

Weights are float32 [batch, rows, columns] throughout.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.core.formats.fp4.weights import Fp4Weight
from bitlathe.core.formats.fp8.weights import Fp8Weight
from bitlathe.core.formats.numbers import WHOLE, Numbers
from bitlathe.core.formats.weights import IntWeight, QuantizedWeight
from bitlathe.kernels import rounding
from bitlathe.kernels.rounding import FLOATS, SMALLEST_SCALE

# Shares of a group's (lowest, highest) weight that a candidate grid covers. The first is plain rounding.
ASYMMETRIC = tuple((low, high) for low, high in product((1.0, 0.96, 0.91, 0.84), repeat=2))
SYMMETRIC = (1.0, 1.04, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81, 0.77, 0.72)
FP4 = (1.0, 1.5, 1.36, 1.25, 1.13, 1.06, 0.94, 0.87)  # above 1, the peak lands near 4, and the gap up to 6 goes unused
E2M1, E4M3 = FLOATS[4], FLOATS[8]


@dataclass(frozen=True)
class Rounded:
    """A batch of weights on their grids."""

    levels: Tensor  # counted from zero, in bfloat16, which holds every level of 8 bits
    scales: Tensor  # [batch, rows, groups]
    zeros: Tensor | None  # the same; floats have none

    def dequantize(self) -> Tensor:
        groups: Tensor = self.levels.unflatten(-1, (self.scales.shape[-1], -1)).float()
        return groups.mul_(self.scales[..., None]).flatten(-2)

    def rows(self, chosen: Tensor | slice) -> "Rounded":
        zeros = None if self.zeros is None else self.zeros[:, chosen]
        return Rounded(self.levels[:, chosen], self.scales[:, chosen], zeros)

    @staticmethod
    def joined(parts: Sequence["Rounded"]) -> "Rounded":
        """One below the other."""
        if len(parts) == 1:
            return parts[0]
        zeros = [each.zeros for each in parts if each.zeros is not None]
        levels, scales = torch.cat([each.levels for each in parts], 1), torch.cat([each.scales for each in parts], 1)
        return Rounded(levels, scales, torch.cat(zeros, 1) if zeros else None)


@dataclass(frozen=True)
class Quantizer:
    numbers: Numbers
    # What floats fix for a whole matrix, by rows: FP4's unit of block scales, or FP8's scales [batch, rows, groups].
    fixed: Tensor | None = None

    @staticmethod
    def of(numbers: Numbers, units: Sequence[Sequence[Tensor]]) -> "Quantizer":
        """For these weights, one below the other. The parts of a unit share whatever a server keeps only one of."""
        if numbers.integer:
            return Quantizer(numbers)
        peaks = torch.cat([each for parts in units for each in _peaks(numbers, parts)], 1).float()
        if numbers.bits == 4:
            return Quantizer(numbers, _power_above((peaks * max(FP4) / (E2M1.top * E4M3.top)).clamp_(min=2.0**-60)))
        scales = (peaks / E4M3.top).clamp_(min=SMALLEST_SCALE)  # Marlin holds them in 16 bits
        # DeepGEMM would round a block again, unless its scale is a power of two.
        return Quantizer(numbers, scales if numbers.group_size == WHOLE else _power_above(scales))

    def rows(self, chosen: Tensor | slice) -> "Quantizer":
        return self if self.fixed is None else replace(self, fixed=self.fixed[:, chosen])

    def span(self, columns: int) -> int:
        """How many columns the solver gives one scale: a group, or less where the last one is partial."""
        return _span(self.numbers, columns)

    def grouped(self, weight: Tensor) -> Tensor:
        return torch.unflatten(weight, -1, (-1, self.span(weight.shape[-1])))

    @property
    def shares(self) -> tuple[tuple[float, float], ...]:
        """The candidates for a group's grid. Clipping gains nothing in FP8, whose steps shrink with its values."""
        if self.numbers.integer:
            return tuple(zip(SYMMETRIC, SYMMETRIC, strict=True)) if self.numbers.symmetric else ASYMMETRIC
        return tuple(zip(FP4, FP4, strict=True)) if self.numbers.bits == 4 else ((1.0, 1.0),)

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        """Scales and zeros for groups that span `low` to `high`, which are [..., batch, rows, groups]."""
        numbers = self.numbers
        if self.fixed is None and numbers.group_size == WHOLE:  # W8A8, whose kernels expect positive scales
            low = low.minimum(-high)
        if self.fixed is None:
            return rounding.fit(low, high, numbers.bits, numbers.symmetric)
        if numbers.bits == 8:
            return self.fixed.expand_as(low), None
        # Marlin takes a block scale below the smallest normal one for zero.
        in_units = (high.maximum(-low) / (E2M1.top * self.fixed)).clamp_min_(E4M3.smallest_normal)
        return rounding.to_floats_(in_units, 8).mul_(self.fixed), None

    def rounded(self, weight: Tensor, scales: Tensor, zeros: Tensor | None) -> Rounded:
        levels = rounding.steps(self.grouped(weight), scales, zeros, self.numbers.bits)
        return Rounded(levels.flatten(-2).bfloat16(), scales, zeros)

    def stack(self, solved: Rounded) -> QuantizedWeight:
        """The batch as one weight, whose `entry` gives each of them. Their rows must be one linear's."""
        numbers, levels, scales = self.numbers, solved.levels, solved.scales
        if solved.zeros is not None:
            codes = (self.grouped(levels) + solved.zeros[..., None].to(levels.dtype)).flatten(-2).to(torch.uint8)
            return IntWeight(codes, scales, solved.zeros.to(torch.uint8), numbers.bits)
        assert self.fixed is not None
        if numbers.bits == 4:
            unit = self.fixed[:, 0]
            return Fp4Weight.from_values(levels, (scales / unit[:, None]).to(torch.float8_e4m3fn), numbers, unit)
        down = levels.shape[1] if numbers.group_rows == WHOLE else numbers.group_rows
        across = 1 if numbers.group_size == WHOLE else numbers.group_size // self.span(levels.shape[2])
        return Fp8Weight(levels.to(torch.float8_e4m3fn), scales[:, ::down, ::across])


def _span(numbers: Numbers, columns: int) -> int:
    return columns if numbers.group_size == WHOLE else math.gcd(numbers.group_size, columns)


def _peaks(numbers: Numbers, parts: Sequence[Tensor]) -> list[Tensor]:
    """For each row of each part, the largest magnitudes among all the weights that share its fixed scales."""
    if numbers.bits == 8 and numbers.group_size != WHOLE:
        return [_block_peaks(numbers, part) for part in parts]
    by_row = torch.cat([part.amax(-1).maximum(-part.amin(-1)) for part in parts], 1)[..., None]
    is_shared = numbers.bits == 4 or numbers.group_rows == WHOLE
    return [by_row.amax(1, keepdim=True).expand_as(by_row) if is_shared else by_row]


def _block_peaks(numbers: Numbers, weight: Tensor) -> Tensor:
    (_, rows, columns), down, across = weight.shape, numbers.group_rows, numbers.group_size
    whole = pad(weight.abs(), (0, -columns % across, 0, -rows % down))
    peaks: Tensor = whole.unflatten(2, (-1, across)).unflatten(1, (-1, down)).amax((2, 4))
    span = _span(numbers, columns)
    return peaks.repeat_interleave(down, 1).repeat_interleave(across // span, 2)[:, :rows, : columns // span]


def _power_above(values: Tensor) -> Tensor:
    """The least powers of two that are not below these positive values."""
    return ((values.contiguous().view(torch.int32) + 0x7FFFFF) & rounding.EXPONENT_BITS).view(torch.float32)
