"""Where a model's GGUF file is less than the model."""

from collections.abc import Iterator

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.events import Finding
from bitlathe.core.formats.gguf import families
from bitlathe.core.formats.gguf.families.keys import ignored_window


def losses(model: Architecture) -> Iterator[Finding]:
    """A model that cannot be written at all is the engine's to refuse."""
    if families.refusal(model):
        return
    family = families.family_of(model)
    if difference := family.difference and family.difference(model):
        message = f"llama.cpp does not compute this model exactly: {difference}."
        advice = "Allow that if a close result is enough, or choose another format."
        yield Finding(code="computed-otherwise", severity="error", message=message, advice=advice, setting="format")
    if window := ignored_window(family, model):
        message = (
            f"llama.cpp has no sliding window for this family, so the file declares a context of {window:,} tokens, "
            "which is the window. Up to that length no result differs."
        )
        yield Finding(code="context-shortened", severity="warning", message=message, setting="format")
