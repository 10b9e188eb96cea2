"""Whether a vision model's side files have what its projector file needs."""

from collections.abc import Iterator
from pathlib import Path

from bitlathe.core.checkpoint.adapters.adapter import Adapter
from bitlathe.core.checkpoint.files.documents import CONFIG, MAX_BYTES, read_if_sound
from bitlathe.core.checkpoint.files.image_settings import IMAGE_PROCESSOR, image_settings, processor_documents
from bitlathe.core.checkpoint.tokenizer.files import tokenizer_files
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.formats.gguf.projectors.planning import text_only
from bitlathe.core.formats.gguf.projectors.table import processor_keys, projector_of


def projector_findings(folder: Path, adapter: Adapter | None) -> Iterator[Finding]:
    """A folder with a config alone is only planned from, and needs no processor."""
    try:
        projector = projector_of(read_if_sound(folder / CONFIG, MAX_BYTES))
    except Refused:  # the plan says so
        return
    tokenizer = tokenizer_files(folder, adapter)
    settings = image_settings(processor_documents(folder, adapter.folder if adapter else None))
    if not settings and tokenizer:
        yield text_only(f"It has no readable {IMAGE_PROCESSOR}: copy the base model's to keep pictures.")
    try:
        processor_keys(projector, settings)
    except Refused:
        yield text_only("Its image processor's settings are not sound. Copy the base model's to keep pictures.")
    path = tokenizer.get("tokenizer.json") if projector.token_rows else None
    if added := str(read_if_sound(path).get("added_tokens", "")) if path else "":
        for token in projector.token_rows.values():
            if repr(token) not in added:
                yield text_only(f"Its tokenizer has no {token}, which llama.cpp puts between a picture's rows.")
