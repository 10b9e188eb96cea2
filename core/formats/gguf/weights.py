"""A weight of one of ggml's block types, in memory."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from bitlathe.core.formats.gguf import codebooks
from bitlathe.core.formats.gguf.types import BlockType
from bitlathe.core.formats.weights import Band, QuantizedWeight
from bitlathe.core.system.transfers import upload
from bitlathe.kernels.matmul import Coded

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
TABLES = {"IQ4_NL": IQ4_LEVELS, "IQ4_XS": IQ4_LEVELS}  # the types whose levels are not evenly spaced
# Kernels divide by a scale, or carry an offset as zero * scale. For them, this stands in for a scale of 0.
NO_SCALE = 2.0**-60


@dataclass(frozen=True)
class BlockWeight(QuantizedWeight):
    """A weight is its code's level, times its group's scale, less its group's offset.

    The codes are uint8, and count from the lowest level. codebooks.py says what those of a codebook type are.
    """

    block_type: BlockType
    scales: Tensor  # float16 [rows, blocks]
    scale_codes: Tensor | None = None  # int8 [rows, groups]: what each group multiplies its block's scale by
    minimums: Tensor | None = None  # float16 [rows, blocks]: added as they are, or subtracted times a code
    minimum_codes: Tensor | None = None  # int8 [rows, groups]

    def dequantize(self) -> Tensor:
        codes = self.codes.unflatten(-1, (-1, self.block_type.group))
        if table := self._table:
            levels = upload(torch.tensor(table, dtype=torch.float32, device="cpu"), codes.device)
            groups = levels.index_select(0, codes.flatten().int()).view(codes.shape)
        else:
            groups = codes.float().sub_(self._middle)
        groups.mul_(self._steps()[..., None])
        if (offsets := self._offsets()) is not None:
            groups.sub_(offsets[..., None])
        return groups.flatten(-2)

    def bands(self) -> list[Band]:
        scales, offsets = self._steps(), self._offsets()
        table, zeros = self._table, None
        if offsets is not None:
            scales = scales.where(scales != 0, NO_SCALE)
            zeros = offsets / scales
        elif not table:
            zeros = self.codes.new_full(scales.shape, self._middle)
        return [Band(Coded(self.codes, scales, zeros, self.block_type.bits, self.block_type.group, table))]

    def rows(self, start: int, stop: int) -> Self:
        return self.with_tensors(each[start:stop] for each in self.tensors)

    @property
    def _middle(self) -> int:
        """The code of level 0, where levels are evenly spaced."""
        return 1 << self.block_type.bits - 1 if self.block_type.symmetric else 0

    @property
    def _table(self) -> tuple[int, ...]:
        name = self.block_type.name
        return codebooks.levels(name) if self.block_type.codebook else TABLES.get(name, ())

    def _steps(self) -> Tensor:
        steps, codebook = _by_group(self.scales, self.scale_codes), self.block_type.codebook
        return steps / codebook.divisor if codebook else steps

    def _offsets(self) -> Tensor | None:
        if self.minimums is None:
            return None
        return -self.minimums.float() if self.minimum_codes is None else _by_group(self.minimums, self.minimum_codes)


def _by_group(of_blocks: Tensor, codes: Tensor | None) -> Tensor:
    """float32 [rows, groups]."""
    if codes is None:
        return of_blocks.float()
    by_block = torch.unflatten(codes, -1, (of_blocks.shape[-1], -1))
    return (by_block * of_blocks.float()[..., None]).flatten(-2)
