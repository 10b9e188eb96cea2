"""What a GGUF file and its model are called. Both are published, so they hold only what the card says."""

import re
from collections.abc import Sequence

from gguf.utility import model_weight_count_rounded_notation

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.checkpoint.credits import Credit
from bitlathe.core.checkpoint.files.gguf_files import PROJECTOR_PREFIX


def size_label(model: Architecture) -> str:
    """Such as 135M or 8.0B."""
    return model_weight_count_rounded_notation(model.parameters)


def model_name(model: Architecture, made_from: Sequence[Credit]) -> str:
    """A Hub model's own name; a local one goes by its family and size, as its folder's name is the user's."""
    source, *merged = made_from
    name = source.hub_id.rpartition("/")[2] if source.hub_id else f"{model.family.title}-{size_label(model)}"
    words = re.findall(r"[A-Za-z0-9_.]+", name) + ["merged"] * bool(merged)
    return re.sub("(?i)(mm)(proj)", r"\1-\2", "-".join(words))  # tools know a projector by that word


def file_name(name: str, quant: str) -> str:
    return f"{name}-{quant}.gguf"


def projector_name(name: str, kind: str) -> str:
    return f"{PROJECTOR_PREFIX}{file_name(name, kind)}"
