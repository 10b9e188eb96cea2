"""A projector file's header: what it holds and needs, and the settings from which we can run its tower."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from bitlathe.core.checkpoint.files.gguf_files import find_projector
from bitlathe.core.checkpoint.files.gguf_header import AGAIN, GgufHeader, read_gguf
from bitlathe.core.errors import Refused
from bitlathe.core.formats.gguf.projectors.planning import tower_file
from bitlathe.core.formats.tower_file import TowerFile

ARCHITECTURE = "clip"
# llama.cpp's keys leave out what its code assumes, so a projector of ours also holds transformers' settings.
SETTINGS_KEY = "bitlathe.settings"
MAX_SETTINGS_BYTES = 1 << 20


class Settings(NamedTuple):
    config: dict[str, Any]  # the whole model's config.json
    processor: dict[str, Any]  # the processor's files by name, and of the tokenizer's the special tokens


def read_projector(model: GgufHeader) -> GgufHeader | None:
    """The projector that lies beside a model, if there is one."""
    path = find_projector(model.path)
    return read_gguf(path) if path else None


def is_for(projector: GgufHeader, model: GgufHeader) -> bool:
    """As far as the headers tell. llama.cpp does not start with a projector of another width."""
    width = model.metadata.get(f"{model.metadata.get('general.architecture')}.embedding_length")
    keys = projector.metadata
    widths = [keys.get(f"{ARCHITECTURE}.{kind}.projection_dim") for kind in ("vision", "audio")]
    return keys.get("general.architecture") == ARCHITECTURE and width is not None and width in widths


def needs_of(projector: GgufHeader) -> TowerFile:
    keys = {key.removeprefix(f"{ARCHITECTURE}."): value for key, value in projector.metadata.items()}
    data = sum(tensor.nbytes for tensor in projector.tensors.values())
    parameters = sum(math.prod(tensor.shape) for tensor in projector.tensors.values())
    return tower_file(keys, data, projector.size_bytes - data, parameters)


def settings_of(projector: GgufHeader) -> Settings:
    text = projector.metadata.get(SETTINGS_KEY)
    if text is None:
        raise Refused(
            f"{projector.path} is another tool's, and lacks the settings that bitlathe needs to run its tower. "
            "Show the pictures to llama.cpp, which `bitlathe serve` starts."
        )
    try:
        match json.loads(text) if isinstance(text, str) and len(text) <= MAX_SETTINGS_BYTES else None:
            case {"version": 1, "config": dict(config), "processor": dict(files)} if all(
                isinstance(each, dict) for each in files.values()
            ):
                return Settings(config, files)
    except (ValueError, RecursionError):
        pass
    raise damaged(projector.path, f"{SETTINGS_KEY} is not readable, or is of a newer bitlathe")


def settings_text(settings: Settings) -> str:
    return json.dumps({"version": 1, **settings._asdict()}, separators=(",", ":"))


def damaged(path: Path, how: str) -> Refused:
    return Refused(f"{path} is damaged: {how}. {AGAIN}")
