"""ggml's codebook types, in which 4 or 8 neighbouring weights are a step times a signed row of a table.

The idea of such a table is from Tseng et al., "QuIP#: Even Better LLM Quantization with Hadamard Incoherence and
Lattice Codebooks", arXiv:2402.04396. A step is an odd multiple of its block's unit, which is fixed first.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from bitlathe.core.formats.gguf import codebooks
from bitlathe.core.formats.gguf.types import Codebook
from bitlathe.core.formats.gguf.weights import NO_SCALE, BlockWeight
from bitlathe.core.methods.hessian import transposed
from bitlathe.core.methods.quantizers.base import Rounded
from bitlathe.core.methods.quantizers.gguf import BlockQuantizer, Search
from bitlathe.core.methods.quantizers.grid import Grids
from bitlathe.kernels.codewords import STEPS, round_groups
from bitlathe.kernels.rounding import Levels

# On single layers of Granite, any reach from 1 to 1.2 did as well. Less clips the weights that matter most.
SEARCH = Search(((1.0, 1.0),), (1, 2 * STEPS - 1), 1.1)
LEAST_COST = 1e-6  # of a group's greatest
BANDS, FEWEST_WEIGHTS = 8, 1 << 18  # rounding without feedback takes several copies, so it goes in bands of columns


@dataclass(frozen=True)
class CodebookQuantizer(BlockQuantizer):
    """Its `kind` and `fit` describe each weight's own nearest entry, which is all that AWQ's search needs."""

    @property
    def codebook(self) -> Codebook:
        assert self.block_type.codebook
        return self.block_type.codebook

    @property
    def kind(self) -> Levels:
        table = tuple(sorted(level for level in codebooks.levels(self.block_type.name) if level))
        return Levels(table[0], table[-1], table)

    @property
    def least_steps(self) -> Tensor:
        """[batch, rows, groups]"""
        assert self.units is not None
        units = self.units[..., 0]
        return units.where(units != 0, NO_SCALE) / self.codebook.divisor

    def round_groups(self, values: Tensor, costs: Tensor, units: Tensor, search: bool = True) -> Tensor:
        """The kernel of that name, with this type's table."""
        table = _shortest_first(self.block_type.name, values.device)
        return round_groups(values, costs, units, table, self.codebook.even, search)

    def rounded(self, weight: Tensor, scales: Tensor, zeros: Tensor | None) -> Rounded:
        return self._in_bands(weight, torch.ones_like(weight[:, 0]), scales, search=False)

    def searched(self, weight: Tensor, importance: Tensor) -> Rounded:
        """Each group on its best step and codewords, where a squared error costs its `importance` [batch, columns]."""
        return self._in_bands(weight, importance, self.least_steps, search=True)

    def stack(self, solved: Rounded) -> BlockWeight:
        return super().stack(replace(solved, scales=solved.scales * self.codebook.divisor))

    def _in_bands(self, weight: Tensor, importance: Tensor, units: Tensor, search: bool) -> Rounded:
        (batch, rows, _), size, groups = weight.shape, self.block_type.group, units.shape[-1]
        costs = relative(importance.reshape(batch, groups, size))
        levels, steps = torch.empty_like(weight, dtype=torch.bfloat16), torch.empty_like(units)
        at_once = max(math.ceil(groups / BANDS), FEWEST_WEIGHTS // (batch * rows * size))
        for first in range(0, groups, at_once):
            some, band = slice(first, first + at_once), slice(first * size, (first + at_once) * size)
            values = transposed(weight[..., band]).view(-1, size, rows)
            found = self.round_groups(values, costs[:, some].flatten(0, 1), units[..., some].mT.flatten(0, 1), search)
            by_row = found.view(batch, -1, size + 1, rows).permute(0, 3, 1, 2)
            self.grouped(levels)[:, :, some], steps[..., some] = by_row[..., :size], by_row[..., size]
        return Rounded(levels, steps, None)

    @property
    def _search(self) -> Search:
        return SEARCH

    def _exact(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        return high.maximum(-low) * (self.codebook.divisor / self.kind.high), None

    def _storable(self, scales: Tensor, offsets: Tensor | None) -> Grids:
        return self._multiples(scales, 0) * self.least_steps, None

    def _multiples(self, values: Tensor, which: int) -> Tensor:
        units = self.least_steps * self.codebook.divisor
        return (values / units).div_(2).floor_().clamp_(0, STEPS - 1).mul_(2).add_(1)

    def _codes(self, levels: Tensor) -> Tensor:
        places = levels.flatten().to(torch.int8).view(torch.uint8).int()
        return _codes_by_byte(self.block_type.name, levels.device).index_select(0, places).view(levels.shape)


def relative(costs: Tensor) -> Tensor:
    """Costs [..., size] as shares of their group's greatest, and never zero."""
    return (costs / costs.amax(-1, keepdim=True).clamp(min=1e-30)).clamp_(min=LEAST_COST)


@cache  # copying it to a GPU makes the host wait
def _shortest_first(name: str, device: torch.device) -> Tensor:
    table = codebooks.codewords(name)
    return table[table.square().sum(1).argsort(stable=True)].to(device)


@cache
def _codes_by_byte(name: str, device: torch.device) -> Tensor:
    """Each level's code, at the level as an unsigned byte."""
    codes = {level % 256: code for code, level in enumerate(codebooks.levels(name)) if level}
    return torch.tensor([codes.get(byte, 0) for byte in range(256)], dtype=torch.uint8, device=device)
