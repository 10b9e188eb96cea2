"""The rotations of one block's values: learned a few heads at a time, and folded into its weights."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from bitlathe.core.architecture.description import Input, Rows
from bitlathe.core.formats.format import Scheme
from bitlathe.core.methods.hessian import DOUBT, damped
from bitlathe.core.methods.quantizers.registry import grouped_quantizer
from bitlathe.core.methods.rotated import head_columns, head_rows
from bitlathe.core.methods.rotations import Grouped, learn_rotations
from bitlathe.core.methods.scaled import ScaledBlock
from bitlathe.core.methods.statistics import Statistics
from bitlathe.core.system.ranks import Ranks
from bitlathe.core.system.transfers import upload

CPU_WEIGHTS, GPU_WEIGHTS = 1 << 19, 1 << 25  # that learn at once
FEWEST_ACTIVATION_BITS = 8  # with 4, the rotated values lose more in their own rounding than the weights gain


class RotationSearch:
    def __init__(self, steps: int, scaled: ScaledBlock, schemes: Mapping[str, Scheme], ranks: Ranks) -> None:
        """`schemes` are of the linears that get quantized, by name."""
        self._steps, self._scaled, self._schemes, self._ranks = steps, scaled, schemes, ranks

    def search(self, input_: Input, statistics: Statistics) -> None:
        """Learn and fold an input's rotation, if it can have one. All workers call this, after the scales."""
        fold = input_.fold
        if not (self._steps and fold and fold.rotates and fold.rows):
            return
        source, reader = (grouped_quantizer(self._schemes.get(name)) for name in (fold.source, *input_.linears))
        if not (source and reader):
            return
        rounded = self._schemes[input_.linears[0]].activations
        if rounded and rounded.bits < FEWEST_ACTIVATION_BITS:
            return
        size, repeat = fold.rows.run, fold.rows.repeat
        hessians = self._hessians(input_.linears[0], statistics, fold.rows)
        values = head_rows(self._weight(fold.source), fold.rows, len(hessians))
        outputs = head_columns(self._weight(input_.linears[0]), fold.rows)
        spans = source.span(values.shape[-1]), math.gcd(reader.span(statistics.moments.shape[-1]), repeat * size)

        at_once = max(1, (GPU_WEIGHTS if values.is_cuda else CPU_WEIGHTS) // (values[0].numel() + outputs[0].numel()))
        mine = {}
        for first in self._ranks.mine(range(0, len(hessians), at_once)):
            heads = slice(first, first + at_once)
            some_values = Grouped(values[heads].contiguous(), spans[0], source.numbers.symmetric)
            some_outputs = Grouped(outputs[heads], spans[1], reader.numbers.symmetric)
            mine[first] = learn_rotations(some_values, some_outputs, hessians[heads], self._steps)
        self._scaled.rotate(input_, self._joined(mine, values.device))

    def _weight(self, name: str) -> Tensor:
        return self._scaled.folded([name]).scaled(self._scaled.stack([name]))[0]

    def _hessians(self, reader: str, statistics: Statistics, places: Rows) -> Tensor:
        """Each head's own part of H [heads, size, size], averaged over the query heads that read it."""
        hessian = damped(statistics, self._scaled.folded([reader]).columns, DOUBT)[0]
        queries = len(hessian) // places.run
        blocks = hessian.view(queries, places.run, queries, places.run).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        means: Tensor = blocks.unflatten(0, (-1, places.repeat)).mean(1)
        return means

    def _joined(self, mine: dict[int, Tensor], device: torch.device) -> Tensor:
        """All the workers' matrices, which each has by their first head."""
        if self._ranks.size > 1:
            everyones = self._ranks.collect({first: each.cpu() for first, each in mine.items()})
            mine = {first: upload(each, device) for theirs in everyones for first, each in theirs.items()}
        return torch.cat([mine[first] for first in sorted(mine)])
