"""A quantized linear in memory, between the solver and a format's packing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from bitlathe.core.formats.scheme import FP8_BLOCK, WHOLE_ROW, Grid


@dataclass(frozen=True)
class IntWeight:
    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # float32 [rows, groups]; the solver's are exact in both float16 and the serving dtype
    zeros: Tensor  # uint8 [rows, groups]
    bits: int

    def dequantize(self) -> Tensor:
        """float32 [rows, columns]."""
        grouped: Tensor = self.codes.unflatten(-1, (self.scales.shape[-1], -1)).float()
        return grouped.sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(-2)

    @staticmethod
    def from_groups(
        codes: Tensor, scales: Tensor, zeros: Tensor | None, grid: Grid, table: Tensor | None
    ) -> "IntWeight":
        """From stored groups. `table` gives each column's group; with no `zeros` they are the grid's middle.

        A partial last group, or groups out of order, come back as smaller groups with their scales repeated.
        """
        columns = codes.shape[1]
        size = columns if grid.group_size == WHOLE_ROW else grid.group_size
        if zeros is None:
            zeros = codes.new_full(scales.shape, 1 << grid.bits - 1)
        in_order = torch.arange(columns, device=codes.device) // size
        if table is not None and not torch.equal(table.long(), in_order):
            scales, zeros = scales[:, table.long()], zeros[:, table.long()]
        elif columns % size:
            finer = in_order[:: math.gcd(columns, size)]
            scales, zeros = scales[:, finer], zeros[:, finer]
        return IntWeight(codes, scales.float(), zeros, grid.bits)


@dataclass(frozen=True)
class Fp8Weight:
    values: Tensor  # float8_e4m3fn [rows, columns]
    scales: Tensor  # float32: one element, [rows, 1], or one for each block of 128 x 128 (the last may be ragged)
    input_scale: Tensor | None = None

    def dequantize(self) -> Tensor:
        """float32 [rows, columns]."""
        return self.values.float() * spread_blocks(self.scales.float(), *self.values.shape)


def spread_blocks(scales: Tensor, rows: int, columns: int) -> Tensor:
    """FP8 scales of any of the three kinds, made to broadcast over [rows, columns]."""
    if scales.numel() == 1 or scales.shape == (rows, 1):
        return scales
    return scales.repeat_interleave(FP8_BLOCK, 1)[:, :columns].repeat_interleave(FP8_BLOCK, 0)[:rows]


@dataclass(frozen=True)
class MixedWeight:
    """EXL2's: columns in another order, and in groups of one length whose widths fall."""

    codes: Tensor  # uint8 [rows, columns], in the stored order
    scale_codes: Tensor  # uint8 [rows, groups], 0 to 15
    units: Tensor  # float32 [groups], exact in float16
    widths: tuple[int, ...]  # for each group
    order: Tensor  # int64 [columns]: which input each stored column is

    @property
    def scales(self) -> Tensor:
        return coded_scales(self.scale_codes, self.units)

    def bands(self) -> Iterator[tuple[int, slice]]:
        """Each width, with the stored columns that have it."""
        size, end = len(self.order) // len(self.widths), 0
        for bits, groups in groupby(self.widths):
            start, end = end, end + size * len([*groups])
            yield bits, slice(start, end)

    def dequantize(self) -> Tensor:
        """float32 [rows, columns], in the original order."""
        zeros = self.codes.new_tensor([[1 << bits - 1 for bits in self.widths]])
        return IntWeight(self.codes, self.scales, zeros, 0).dequantize().index_select(1, self.order.argsort())

    def split(self, rows: list[int]) -> list["MixedWeight"]:
        parts = zip(self.codes.split(rows), self.scale_codes.split(rows), strict=True)
        return [MixedWeight(codes, scales, self.units, self.widths, self.order) for codes, scales in parts]


def coded_scales(codes: Tensor, units: Tensor) -> Tensor:
    """EXL2's scales, rounded to float16 as its kernels do."""
    return ((codes.float() + 1).square() * units).half().float()


QuantizedWeight = IntWeight | Fp8Weight | MixedWeight
