"""What a plan says of a model's towers: the projector file's size and needs, or why there is none."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from bitlathe.core.architecture.model import Architecture, Shapes
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.formats.gguf.families import metadata
from bitlathe.core.formats.gguf.families.vision import check_positions
from bitlathe.core.formats.gguf.projectors.projector import CHANNELS, Layout
from bitlathe.core.formats.gguf.projectors.table import check_source, layout_of, projector_of
from bitlathe.core.formats.tower_file import TowerFile
from bitlathe.core.system.disk import describe_bytes

TEXT_ONLY = "text-only"
SETTINGS_BYTES, ENTRY_BYTES = 4096, 64  # in the header: the keys with the processor's settings, and a tensor's line
FLOAT32 = 4
WIDTH_COPIES = 4
_GATED = ("pixtral", "gemma4v", "qwen2.5vl_merger")  # an MLP holds its gate, up and their product
# llama.cpp's own limits on a picture's tokens, for the kinds that keep its shape.
_MOST_TOKENS = {
    "lfm2": 256,
    "gemma4v": 280,
    "pixtral": 1024,
    **dict.fromkeys(("qwen2vl_merger", "qwen2.5vl_merger", "qwen3vl_merger"), 4096),
}
_SHRINKS_FROM = 1024


def text_only(reason: str = "") -> Finding:
    message = "This model also takes pictures or sound, but its GGUF export would hold the language model alone."
    advice = "Allow that if text is enough, or choose another format."
    return Finding(
        code=TEXT_ONLY, severity="error", message=f"{message} {reason}".strip(), advice=advice, setting="format"
    )


def plan_projector(model: Architecture, stored: Shapes | None, wanted: bool) -> tuple[TowerFile | None, list[Finding]]:
    """`stored` are the source's tensors beside the language model, where they are known."""
    if not model.towers:
        return None, []
    if not wanted:
        return None, [text_only()]
    try:
        projector, layout = projector_of(model.document), _layout(model)
        if stored is not None:
            towers = tuple(f"{tower}." for tower in model.towers)
            check_source(projector, layout, {name: shape for name, shape in stored.items() if name.startswith(towers)})
    except Refused as error:
        return None, [text_only(str(error))]
    rows = len(projector.token_rows)
    data = sum(tensor.padded_bytes for tensor in layout.tensors) + rows * FLOAT32 * model.config.size("hidden_size")
    header = SETTINGS_BYTES + len(json.dumps(model.document)) + ENTRY_BYTES * len(layout.tensors)
    parameters = sum(math.prod(tensor.shape) for tensor in layout.tensors)
    file = tower_file(layout.keys, data, header, parameters)
    return file, list(_findings(model, file))


def tower_file(keys: Mapping[str, Any], data_bytes: int, header_bytes: int, parameters: int) -> TowerFile:
    """By the keys of anyone's projector file, without "clip." in front."""

    def size(*names: str) -> int:
        values = (keys.get(f"vision.{name}") for name in names)
        return next((value for value in values if type(value) is int and value > 0), 1)

    kind = str(keys.get("projector_type") or keys.get("vision.projector_type"))
    patch, merged = size("patch_size"), size("projector.scale_factor", "spatial_merge_size") ** 2
    tokens = _MOST_TOKENS.get(kind) or math.ceil((size("image_size") // patch) ** 2 / merged)
    inner = (3 if kind in _GATED else 1) * size("feed_forward_length")
    values = CHANNELS * patch**2 + WIDTH_COPIES * size("embedding_length") + inner
    shrinks = _MOST_TOKENS.get(kind, 0) >= _SHRINKS_FROM
    return TowerFile(data_bytes, header_bytes, parameters, tokens, FLOAT32 * merged * values, shrinks)


@lru_cache(maxsize=4)  # the advice and the window plan one model many times
def _layout(model: Architecture) -> Layout:
    check_positions(model, metadata(model))
    return layout_of(model.document, model.config.size("hidden_size"))


def _findings(model: Architecture, file: TowerFile) -> Iterator[Finding]:
    message = (
        f"The vision tower is written unquantized as a second file of {describe_bytes(file.size_bytes)}, which the "
        "export's size includes."
    )
    advice = f"With --allow {TEXT_ONLY} it is left out."
    yield Finding(code="projector-file", severity="info", message=message, advice=advice)
    if difference := projector_of(model.document).difference:
        message = f"llama.cpp 9222 does not compute this model's pictures exactly: {difference}."
        advice = "Use a newer build, which reads the same file."
        yield Finding(code="pictures-differ", severity="warning", message=message, advice=advice, setting="format")
    if isinstance(model.document.get("audio_config"), dict):
        message = "This model also takes sound, but its GGUF export takes only text and pictures."
        advice = "Choose another format if you need sound."
        yield Finding(code="sound-left-out", severity="warning", message=message, advice=advice, setting="format")
