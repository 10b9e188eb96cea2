"""ggml's block types (github.com/ggml-org/llama.cpp), which have no paper.

Where a type's scales have two levels, each block's float16 units are fixed first. A search then tries only such
multiples of them as the type can store, so that no grid is rounded after it has been chosen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bitlathe.core.formats.gguf.types import TYPES, BlockType
from bitlathe.core.formats.gguf.weights import NO_SCALE, TABLES, BlockWeight
from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.methods.quantizers.base import AnySolver, Rounded
from bitlathe.core.methods.quantizers.grid import GridQuantizer, Grids, Shares, Units
from bitlathe.kernels import rounding
from bitlathe.kernels.rounding import Levels

CPU_WEIGHTS = 1 << 20  # of a head at a time. Every GGUF solves one, and it must not set the run's peak memory


def _even(first: float, last: float, count: int) -> list[float]:
    return [first + (last - first) * step / (count - 1) for step in range(count)]


def _signed(same: list[float], flipped: Sequence[float] = ()) -> Shares:
    """A share of a group's peak goes to the lowest level. With a negative one, the peak lies at the other end."""
    return tuple((share, share) for share in [*same, *(-share for share in flipped)])


def _both_ends(shares: list[float]) -> Shares:
    return tuple((low, high) for low in shares for high in shares)


class Search(NamedTuple):
    shares: Shares
    codes: tuple[int, int] | None = None  # the least and greatest multiple of a block's unit
    reach: float = 1.0  # the greatest multiple covers this share of the block's widest group


# Tuned on single layers of SmolLM2 and Granite, where twice the candidates gained about 1% more.
SEARCHES = {
    "Q8_0": Search(_signed(_even(1, 1.04, 4))),
    "Q6_K": Search(_signed(_even(0.99, 1.1, 12)), (-128, 127), 1.1),
    "Q5_0": Search(_signed(_even(0.96, 1.13, 12))),
    "Q5_1": Search(_both_ends(_even(0.96, 1.035, 5))),
    "Q5_K": Search(_both_ends(_even(0.96, 1.035, 5)), (0, 63), 1.02),
    "Q4_0": Search(_signed(_even(0.9, 1.16, 12))),
    "Q4_1": Search(_both_ends(_even(0.9, 1.04, 5))),
    "Q4_K": Search(_both_ends(_even(0.9, 1.04, 5)), (0, 63), 1.03),
    "IQ4_NL": Search(_signed(_even(0.9, 1.2, 9), _even(1.0, 1.25, 5))),
    "IQ4_XS": Search(_signed(_even(0.9, 1.2, 9), _even(1.0, 1.25, 5)), (-32, 31), 1.1),
    "Q3_K": Search(_signed(_even(0.8, 1.17, 10), _even(1.1, 1.4, 5)), (-32, 31), 1.1),
    "Q2_K": Search(_both_ends(_even(0.58, 1.0, 5)), (0, 15), 0.95),
}


class BlockRounded(Rounded):
    """Its zero points are not whole, so its `levels` are the grid's own, and not counted from them."""

    def dequantize(self) -> Tensor:
        groups: Tensor = self.levels.unflatten(-1, (self.scales.shape[-1], -1)).float()
        if self.zeros is not None:
            groups.sub_(self.zeros[..., None])
        return groups.mul_(self.scales[..., None]).flatten(-2)


@dataclass(frozen=True)
class BlockQuantizer(GridQuantizer):
    # From `for_weights`, where scales have two levels: [batch, rows, groups, 1 or 2].
    # Each group has its block's unit for scales, and then any for offsets.
    units: Tensor | None = field(default=None, compare=False)

    rounds_alone = True  # no scale is shared with another row
    searches_closely = True

    @property
    def block_type(self) -> BlockType:
        return TYPES[self.numbers.block_type]

    @property
    def shares(self) -> Shares:
        return self._search.shares

    @property
    def kind(self) -> Levels:
        count = 1 << self.numbers.bits
        if table := TABLES.get(self.block_type.name):
            return Levels(table[0], table[-1], table)
        if not self.numbers.symmetric:
            return Levels(0, count - 1)
        return Levels(max(-count // 2, -127), count // 2 - 1)  # ggml's own Q8_0 never holds -128

    def for_weights(self, units: Units) -> Self:
        if not self._search.codes:
            return self
        per_block, found = self.block_type.block // self.block_type.group, []
        for part in (part for unit in units for part in unit):
            low, high = rounding.extremes(self.grouped(part))
            wanted = [each for each in self._exact(low.float(), high.float()) if each is not None]
            found.append(torch.stack([each.abs().unflatten(-1, (-1, per_block)).amax(-1) for each in wanted], -1))
        of_blocks = torch.cat(found, 1) * (self._search.reach / self._search.codes[1])
        return replace(self, units=of_blocks.half().float().repeat_interleave(per_block, 2))

    def rows(self, chosen: Tensor | slice) -> Self:
        return self if self.units is None else replace(self, units=self.units[:, chosen])

    def groups(self, chosen: Tensor | slice) -> Self:
        if self.units is None:
            return self
        if isinstance(chosen, slice):
            return replace(self, units=self.units[:, :, chosen])
        _, rows, _, count = self.units.shape
        return replace(self, units=self.units.gather(2, chosen[:, None, :, None].expand(-1, rows, -1, count)))

    def fit(self, low: Tensor, high: Tensor) -> Grids:
        return self._storable(*self._exact(low, high))

    def candidates(self, low: Tensor, high: Tensor) -> Grids:
        of_low, of_high = _uploaded(self.shares, low.device)
        if self.numbers.symmetric:
            return self._storable(self._exact(low, high)[0] * of_low, None)
        return self.fit(low * of_low, high * of_high)

    def rounded(self, weight: Tensor, scales: Tensor, zeros: Tensor | None) -> Rounded:
        groups = self.grouped(weight)
        levels = groups.new_empty(groups.shape, dtype=torch.bfloat16)
        step = math.ceil(weight.shape[1] / 4)  # rounding takes up to four copies
        for start in range(0, weight.shape[1], step):
            rows = slice(start, start + step)
            ratios = groups[:, rows] / scales[:, rows, :, None]
            if zeros is not None:
                ratios += zeros[:, rows, :, None]
            levels[:, rows] = rounding.nearest(ratios, self.kind)
        return BlockRounded(levels.flatten(-2), scales, zeros)

    def stack(self, solved: Rounded) -> BlockWeight:
        block_type, scales = self.block_type, solved.scales
        offsets = None if solved.zeros is None else solved.zeros * scales
        codes = self._codes(solved.levels)
        if self.units is None:
            minimums = None if offsets is None else offsets.neg().half()
            return BlockWeight(codes, block_type, scales.half(), None, minimums)
        of_blocks = self.units[:, :, :: block_type.block // block_type.group].half()
        weight = BlockWeight(codes, block_type, of_blocks[..., 0], self._multiples(scales, 0).to(torch.int8))
        if offsets is None:
            return weight
        return replace(weight, minimums=of_blocks[..., 1], minimum_codes=self._multiples(offsets, 1).to(torch.int8))

    def solve_bands(self, bands: Sequence[Tensor], peaks: Tensor, solver: AnySolver) -> list[QuantizedWeight]:
        parts: list[QuantizedWeight] = []
        if not peaks.is_cuda:
            bands = [some for band in bands for some in band.split(math.ceil(CPU_WEIGHTS / len(peaks)))]
        for band in bands:
            weight = band.to(peaks.device).float()[None]
            quantizer = self.for_weights([[weight]])
            parts.append(quantizer.stack(solver.solve(weight, quantizer)).entry(0).to("cpu"))
        return parts

    @property
    def _search(self) -> Search:
        return SEARCHES[self.block_type.name]

    def _exact(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scales, and any offsets, whose grids just reach from `low` to `high`."""
        if self.numbers.symmetric:  # the levels reach further below zero; the sign gives those to the longer side
            return high.where(high > -low, low) / self.kind.low, None
        return (high - low) / self.kind.high, -low

    def _storable(self, scales: Tensor, offsets: Tensor | None) -> Grids:
        scales = self._nearest(scales, 0)
        scales = scales.where(scales != 0, NO_SCALE)
        return scales, None if offsets is None else self._nearest(offsets, 1).div_(scales)

    def _nearest(self, values: Tensor, which: int) -> Tensor:
        """What the type can store of these scales (0) or offsets (1)."""
        if not self._search.codes:
            return values.half().float()
        assert self.units is not None
        return self._multiples(values, which).mul_(self.units[..., which])

    def _multiples(self, values: Tensor, which: int) -> Tensor:
        assert self.units is not None
        assert self._search.codes
        units = self.units[..., which]
        return (values / units.where(units != 0, 1.0)).round_().clamp_(*self._search.codes)

    def _codes(self, levels: Tensor) -> Tensor:
        if not self.kind.table:
            return (levels + (1 << self.numbers.bits - 1 if self.numbers.symmetric else 0)).to(torch.uint8)
        places = (levels.flatten() - self.kind.low).int().bitwise_and_(255)
        return _places(self.kind.table, levels.device).index_select(0, places).view(levels.shape)


@cache  # copying them to a GPU makes the host wait
def _uploaded(shares: Shares, device: torch.device) -> Tensor:
    return torch.tensor(shares, device=device).T[..., None, None, None]


@cache
def _places(table: tuple[int, ...], device: torch.device) -> Tensor:
    """Each level's code, at the level's distance from the lowest."""
    codes = [sum(level < table[0] + distance for level in table) for distance in range(256)]
    return torch.tensor(codes, dtype=torch.uint8, device=device)
