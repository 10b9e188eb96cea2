"""The vision tower in a projector file of ours, under transformers' names."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.architecture.tensor_info import TensorInfo
from bitlathe.core.checkpoint.files.gguf_header import GgufHeader
from bitlathe.core.checkpoint.files.tensors import TensorFiles, is_finite
from bitlathe.core.checkpoint.gguf.projector import damaged, is_for, read_projector, settings_of
from bitlathe.core.errors import Refused
from bitlathe.core.families.describe import describe
from bitlathe.core.formats.gguf.projectors.conversion import from_projector
from bitlathe.core.formats.gguf.projectors.projector import Layout, TowerTensor
from bitlathe.core.formats.gguf.projectors.table import layout_of
from bitlathe.core.network.weights import Vision


class _Tensors(Mapping[str, Tensor]):
    def __init__(self, header: GgufHeader, layout: Layout) -> None:
        self._path = header.path
        self._parts: dict[str, list[TowerTensor]] = {}
        infos = {}
        for tensor in layout.tensors:
            stored = header.tensors.get(tensor.name)
            if not stored or stored.shape != tensor.shape:
                raise damaged(header.path, f"{tensor.name} is missing, or is not {list(tensor.shape)}")
            if stored.type.name not in ("F32", "F16", "BF16"):
                raise Refused(f"{header.path} is quantized, and such a tower is not read. Try it in llama.cpp.")
            infos[tensor.name] = TensorInfo(stored.file, stored.type.name, stored.shape, stored.nbytes, stored.offset)
            self._parts.setdefault(tensor.source, []).append(tensor)
        self._files = TensorFiles(header.path.parent, headers=infos)

    def __getitem__(self, name: str) -> Tensor:
        values = from_projector((tensor, self._files.read(tensor.name)) for tensor in self._parts[name])
        if not is_finite(values) and values.ndim:  # a bound may be infinite
            raise damaged(self._path, f"{self._parts[name][0].name} holds NaN or infinite values")
        return values

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def gguf_vision(header: GgufHeader, model: Architecture) -> Vision | None:
    """`header` and `model` are the language model's. None: no projector lies beside it."""
    projector = read_projector(header)
    if projector is None:
        return None
    config, processor_files = settings_of(projector)
    try:
        whole = describe(config)  # which holds its sizes to the limits
        layout = layout_of(config, whole.config.size("hidden_size"))
    except Refused:
        raise damaged(projector.path, "its settings make no model") from None
    if not is_for(projector, header) or len(whole.blocks) != len(model.blocks):
        raise Refused(f"{projector.path} is another model's. Put that of {header.path.name} in its place.")
    return Vision(_as_stored(config, model), _Tensors(projector, layout), processor_files)


def _as_stored(config: dict[str, Any], model: Architecture) -> dict[str, Any]:
    """SigLIP's pooling head is left out, and Gemma 3's scale of queries has gone into their norm."""
    config = config | {"vision_config": config["vision_config"] | {"vision_use_head": False}}
    if scalar := model.config.get("query_pre_attn_scalar"):
        config["text_config"] = (config.get("text_config") or {}) | {"query_pre_attn_scalar": scalar}
    return config
