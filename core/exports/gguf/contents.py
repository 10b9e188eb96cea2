"""Each GGUF tensor's type and bytes, from the staged shards and from the source."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from bitlathe.core.checkpoint.files.headers import read_header
from bitlathe.core.checkpoint.files.tensors import TensorFiles
from bitlathe.core.exports.files import block_shard
from bitlathe.core.exports.gguf.file import Entry, float_bands
from bitlathe.core.formats.format import Scheme
from bitlathe.core.formats.gguf import type_of
from bitlathe.core.formats.gguf.conversion import in_row_order, to_gguf
from bitlathe.core.formats.gguf.families import GgufTensor
from bitlathe.core.network.weights import Weights
from bitlathe.core.planning.plan import Plan


class Contents:
    """It reads one linear at a time, and of a stack one expert. `tables` are the packed head and embedding."""

    def __init__(self, staged: Path, plan: Plan, source: Weights, tables: Mapping[str, Tensor]) -> None:
        self._plan, self._source, self._tables = plan, source, tables
        shards = [block_shard(staged, index) for index in range(len(plan.architecture.blocks))]
        headers = {name: info for shard in shards for name, info in read_header(shard).items()}
        self._shards = TensorFiles(staged, headers=headers)
        is_half = any(info.dtype == "F16" for info in headers.values())  # as the run rounded its norms
        self.plain_type = GGMLQuantizationType.F16 if is_half else GGMLQuantizationType.BF16

    def entry(self, tensor: GgufTensor) -> Entry:
        return Entry(tensor.name, tensor.shape, self.type_of(tensor), self.nbytes(tensor), partial(self.bands, tensor))

    def type_of(self, tensor: GgufTensor) -> GGMLQuantizationType:
        if scheme := self._scheme(tensor):
            block_type = type_of(scheme).for_row(tensor.shape[-1])  # a transposed tensor has other rows
            assert block_type
            return GGMLQuantizationType(block_type.id)
        return GGMLQuantizationType.F32 if tensor.in_float32 else self.plain_type

    def nbytes(self, tensor: GgufTensor) -> int:
        block, size = GGML_QUANT_SIZES[self.type_of(tensor)]
        return math.prod(tensor.shape) // block * size

    def bands(self, tensor: GgufTensor) -> Iterator[Tensor]:
        """Its bytes in turn, as uint8."""
        if tensor.constant:
            yield torch.tensor(tensor.constant, dtype=torch.float32, device="cpu").view(torch.uint8)
        for name in tensor.pieces:
            if self._scheme(tensor):
                yield self._packed(tensor, name).cpu().contiguous()
                continue
            values = self._source.tensor(name) if tensor.block is None else self._shards.read(name)
            yield from float_bands(to_gguf(tensor, values), self.type_of(tensor))

    def _scheme(self, tensor: GgufTensor) -> Scheme | None:
        return self._plan.stored_scheme(tensor.block, tensor.linear, tensor.sources[0]) if tensor.sources else None

    def _packed(self, tensor: GgufTensor, name: str) -> Tensor:
        """Whatever moves columns was done before the solve, and so was the split of a latent's keys from its values."""
        model, module = self._plan.architecture, name.removesuffix(".weight")
        if tensor.block is None:
            return self._tables[f"{model.head if name == model.head_weight else module}.blocks"]
        if tensor.change.transposed:
            return self._shards.read(f"{module}.key_blocks")
        blocks = self._shards.read(f"{module}.blocks")
        is_split = len(blocks) < tensor.source_shape[0]
        return blocks if is_split else in_row_order(tensor, blocks)
