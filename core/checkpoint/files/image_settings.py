"""The settings of a vision model's image processor, which lie in one of two files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitlathe.core.checkpoint.files.documents import MAX_BYTES, read_if_sound

IMAGE_PROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"


def processor_documents(folder: Path, adapter_folder: Path | None = None) -> dict[str, dict[str, Any]]:
    """The sound ones, by name. An adapter's take the place of the base's."""
    found: dict[str, dict[str, Any]] = {}
    for each in filter(None, (folder, adapter_folder)):
        read = {name: read_if_sound(each / name, MAX_BYTES) for name in (PROCESSOR, IMAGE_PROCESSOR)}
        found |= {name: document for name, document in read.items() if document}
    return found


def image_settings(documents: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Any]:
    """As transformers chooses them. They are empty if there are none."""
    nested = documents.get(PROCESSOR, {}).get("image_processor")
    return nested if nested and isinstance(nested, dict) else documents.get(IMAGE_PROCESSOR, {})
