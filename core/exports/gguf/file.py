"""Writing one GGUF file. The header is declared first, and then the tensors are streamed."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter
from torch import Tensor

from bitlathe.core.errors import RunFailed

BAND_BYTES = 1 << 26  # converted at once
_COUNTS_WEIGHTS = np.dtype(np.float32)  # with uint8, `gguf` would take a shape for one of bytes
_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}
_FLOATS = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    nbytes: int
    bands: Callable[[], Iterable[Tensor]]  # its bytes in turn, as uint8


def add_keys(writer: GGUFWriter, keys: Mapping[str, Any]) -> None:
    """Each follows the architecture's name."""
    for key, value in keys.items():
        writer.add_key_value(f"{writer.arch}.{key}", value, _TYPES[type(value)])


def float_bands(values: Tensor, kind: GGMLQuantizationType) -> Iterator[Tensor]:
    for band in values.reshape(-1).split(BAND_BYTES // 4):
        yield band.to(_FLOATS[kind]).contiguous().view(torch.uint8)


def header_size(writer: GGUFWriter, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """All that lies before the first tensor's data, which is the same whatever the types."""
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, _COUNTS_WEIGHTS, 0)
    with tempfile.TemporaryDirectory() as scratch:
        return _write_header(Path(scratch, "header"), writer)


def write_file(path: Path, writer: GGUFWriter, entries: Sequence[Entry]) -> None:
    for entry in entries:
        writer.add_tensor_info(entry.name, entry.shape, _COUNTS_WEIGHTS, entry.nbytes, entry.type)
    _write_header(path, writer)
    # `write_tensor_data` takes only whole tensors, and one stack of experts may be several gigabytes.
    with path.open("ab") as file:
        for entry in entries:
            written = sum(file.write(band.numpy().data) for band in entry.bands())
            if written != entry.nbytes:
                raise RunFailed(f"The saved {entry.name} is not of the planned type. Run again with --restart.")
            writer.write_padding(file, written)


def _write_header(path: Path, writer: GGUFWriter) -> int:
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        return file.tell()
