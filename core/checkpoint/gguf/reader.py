"""A GGUF's weights under our names, a block at a time."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.architecture.tensor_info import TensorInfo
from bitlathe.core.checkpoint.base import Checkpoint
from bitlathe.core.checkpoint.files.gguf_header import AGAIN, read_gguf
from bitlathe.core.checkpoint.files.tensors import TensorFiles, is_finite
from bitlathe.core.checkpoint.gguf.model import describe_gguf
from bitlathe.core.checkpoint.gguf.tower import gguf_vision
from bitlathe.core.checkpoint.tokenizer.from_gguf import gguf_stops
from bitlathe.core.errors import Refused
from bitlathe.core.families.describe import with_vocabulary
from bitlathe.core.formats.gguf.conversion import from_gguf
from bitlathe.core.formats.gguf.families import FAMILIES, GgufTensor, architecture_name
from bitlathe.core.formats.gguf.packing import from_blocks
from bitlathe.core.formats.gguf.types import TYPES
from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.network.weights import Vision, Weights

DECODED_AT_ONCE = 1 << 22  # values
# A table of more values is decoded to float16, whose rounding is far below that of any block type.
LARGE_TABLE = 1 << 27
MOST_CUT_ROWS = 128
_FLOATS = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}


class GgufFile(Checkpoint):
    """A GGUF, ours or another tool's: a file, any part of a split one, or a folder with one."""

    def __init__(self, model: str | Path) -> None:
        self.header = read_gguf(model)
        described = describe_gguf(self.header)
        self.architecture = described.architecture
        self._reference: Weights | None = None
        # By our name: the tensors that hold it, and which of their pieces it is.
        self._places: dict[str, list[tuple[GgufTensor, int]]] = defaultdict(list)
        headers = {}
        for tensor in described.tensors:
            stored, pieces = self.header.tensors[tensor.name], tensor.pieces
            shape = len(pieces), math.prod(stored.shape[:-1]) // len(pieces), stored.row_bytes
            headers[tensor.name] = TensorInfo(stored.file, "U8", shape, stored.nbytes, stored.offset)
            for number, name in enumerate(pieces):
                self._places[name].append((tensor, number))
        super().__init__(TensorFiles(self.header.path.parent, headers=headers))
        self.path = self.header.path
        self.size_bytes = self.header.size_bytes

    @property
    def input_block(self) -> int:
        """llama.cpp rounds inputs in blocks as long as the weights' own."""
        sizes = (gguf.GGML_QUANT_SIZES[tensor.type][0] for tensor in self.header.tensors.values())
        return max(super().input_block, *sizes)

    def tensor(self, name: str) -> Tensor:
        """Floats stay as they are stored, and blocks are decoded to float32."""
        values = None
        for tensor, number in self._places[name]:
            values = from_gguf(tensor, self._decoded(tensor, number), into=values)
        assert values is not None, name
        self._check_finite(tensor, values)
        model = self.architecture
        if self._reference and name in (model.embedding, model.head_weight):
            rest = self._reference.embedding() if name == model.embedding else self._reference.head()
            return torch.cat([values, rest[len(values) :].to(values.dtype)])
        return values

    def packed(self, index: int) -> dict[str, Callable[[], list[QuantizedWeight]]]:
        """The block's linears that can be run without decoding them, by module name."""
        path = self.architecture.block_path(index)
        found: dict[str, Callable[[], list[QuantizedWeight]]] = {}
        for linear in self.architecture.blocks[index].linears:
            for name in linear.names:
                (tensor, number), *others = self._places[f"{path}.{name}.weight"]
                if not others and not tensor.change.columns and self._type(tensor).name in TYPES:
                    found[name] = partial(self._still_packed, tensor, number)
        return found

    def plain(self, index: int) -> dict[str, Tensor]:
        """All else in the block, by its name there."""
        path, packed = self.architecture.block_path(index), {f"{name}.weight" for name in self.packed(index)}
        names = (name for name in self.architecture.block_shapes(index) if name not in packed)
        return {name: self.tensor(f"{path}.{name}") for name in names}

    def vision(self) -> Vision | None:
        return gguf_vision(self.header, self.architecture)

    def stop_tokens(self) -> list[int]:
        return gguf_stops(self.header)

    def is_of_family(self, source: Architecture) -> bool:
        """Several families may be one to llama.cpp, such as Llama and Mistral."""
        if source.model_type not in FAMILIES:
            return False
        names = {architecture_name(source), self.header.metadata["general.architecture"]}
        return len(names) == 1 or names == {"llama", "mistral3"}

    def take_unused_rows(self, reference: Weights) -> None:
        """llama.cpp's converter cuts Gemma 3's embedding to its tokens. To compare the two, the rest is put back."""
        ours, theirs = (model.config.size("vocab_size") for model in (self.architecture, reference.architecture))
        same_width = self.architecture.config["hidden_size"] == reference.architecture.config["hidden_size"]
        if self.architecture.model_type == "gemma3_text" and same_width and 0 < theirs - ours <= MOST_CUT_ROWS:
            self.architecture, self._reference = with_vocabulary(self.architecture, theirs), reference

    def _type(self, tensor: GgufTensor) -> GGMLQuantizationType:
        return self.header.tensors[tensor.name].type

    def _decoded(self, tensor: GgufTensor, number: int) -> Tensor:
        """One piece, as [rows, columns] in the file's order."""
        data, kind = self.files.read(tensor.name, number), self._type(tensor)
        if kind in _FLOATS:
            return data.view(_FLOATS[kind])
        columns = self.header.tensors[tensor.name].shape[-1]
        is_large = tensor.block is None and len(data) * columns > LARGE_TABLE
        values = torch.empty(len(data), columns, dtype=torch.float16 if is_large else torch.float32, device="cpu")
        step = max(1, DECODED_AT_ONCE // columns)
        for rows, blocks in zip(values.split(step), data.split(step), strict=True):
            if kind.name in TYPES:
                rows.copy_(from_blocks(blocks, TYPES[kind.name]).dequantize())
            else:
                with np.errstate(all="ignore"):  # a damaged scale is reported by the caller
                    rows.copy_(torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)))
        return values

    def _still_packed(self, tensor: GgufTensor, number: int) -> list[QuantizedWeight]:
        blocks = self.files.read(tensor.name, number)
        if tensor.change.rows:
            blocks = blocks[torch.tensor(tensor.change.rows, device="cpu").argsort()]
        weight = from_blocks(blocks, TYPES[self._type(tensor).name])
        for values in weight.tensors:
            self._check_finite(tensor, values)
        return [weight]

    def _check_finite(self, tensor: GgufTensor, values: Tensor) -> None:
        if not is_finite(values):
            file = self.header.tensors[tensor.name].file
            raise Refused(f"{file} is damaged: {tensor.name} holds NaN or infinite values. {AGAIN}")
