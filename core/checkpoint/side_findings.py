"""What the files beside a model's weights mean for its export: `check`, Review and runs ask here."""

from collections.abc import Collection, Iterator
from pathlib import Path

from bitlathe.core.architecture.heads import takes_input
from bitlathe.core.checkpoint.adapters.adapter import Adapter
from bitlathe.core.checkpoint.credits import licence_findings
from bitlathe.core.checkpoint.files.documents import CONFIG, MAX_BYTES, read_if_sound
from bitlathe.core.checkpoint.files.image_settings import (
    IMAGE_PROCESSOR,
    PROCESSOR,
    image_settings,
    processor_documents,
)
from bitlathe.core.checkpoint.files.listing import lists_weights, matches_any
from bitlathe.core.checkpoint.files.locating import config_folder, file_names
from bitlathe.core.checkpoint.files.side_files import side_files
from bitlathe.core.checkpoint.origin import Origin
from bitlathe.core.checkpoint.projector_findings import projector_findings
from bitlathe.core.checkpoint.tokenizer.files import tokenizer_files
from bitlathe.core.checkpoint.tokenizer.gguf_rules import RULE_FILES, rule_findings
from bitlathe.core.engines.engine import Engine
from bitlathe.core.events import Finding
from bitlathe.core.system.locations import is_local
from bitlathe.core.system.text import printable

# What an export has anew, or what only describes the source's weights or its download.
REPLACED = (
    *("config.json", "README.md", "model*.safetensors", "pytorch_model*.bin", "*.index.json", "*quant*config.json"),
    *("bitlathe-*", ".git*", ".cache", "__pycache__", ".DS_Store"),
)
MOST_NAMED = 40


def side_file_findings(folder: Path | None, adapter: Adapter | None, engine: Engine) -> Iterator[Finding]:
    """With no `folder` the files are not here yet. A run asks again before it fetches weights."""
    if folder:
        if engine.own_tokenizer:
            yield from rule_findings(folder, adapter)
            yield from projector_findings(folder, adapter)
        else:
            yield from missing_processor(folder, adapter)
        yield from too_new_for(engine, folder, adapter)
        yield from licence_findings(folder, adapter.folder if adapter else None)


def rules_before_download(origin: Origin, engine: Engine) -> Iterator[Finding]:
    """Judge the tokenizer of a Hub model whose weights are not here, by fetching its rules alone."""
    if engine.own_tokenizer and not origin.folder and not is_local(origin.model):
        folder = config_folder(origin.model, RULE_FILES, origin.fetched_at)
        yield from rule_findings(folder, origin.adapter) if folder else ()


def missing_processor(folder: Path, adapter: Adapter | None) -> Iterator[Finding]:
    """A folder with a config and no weights is only planned from, and needs none."""
    if not lists_weights(file_names(folder)):
        return
    if not takes_input(read_if_sound(folder / CONFIG, MAX_BYTES), "vision_config"):
        return
    if image_settings(processor_documents(folder, adapter.folder if adapter else None)):
        return
    message = (
        f"This model takes images, but has no image processor: neither a readable {IMAGE_PROCESSOR} nor an "
        f"image_processor in {PROCESSOR}. A server would not start."
    )
    advice = "Copy the base model's processor files into the model's folder."
    yield Finding(code="no-processor", severity="error", message=message, advice=advice, setting="model")


def too_new_for(engine: Engine, folder: Path, adapter: Adapter | None) -> Iterator[Finding]:
    """Find what transformers before 4.45 cannot read, and `legacy_settings` does not mend."""
    if not engine.older_tokenizers:
        return
    found = tokenizer_files(folder, adapter)
    unread = []
    if "tokenizer.json" in found:
        match read_if_sound(found["tokenizer.json"]):
            case {"model": {"merges": [list(), *_]}}:
                unread.append("merges stored as pairs in tokenizer.json")
    if "chat_template.jinja" in found:
        unread.append("chat_template.jinja")
    if unread:
        message = f"The transformers that came with {engine.title} cannot read {' or '.join(unread)}."
        advice = "Upgrade transformers there, or give the server an older copy of the tokenizer with --tokenizer."
        yield Finding(code="tokenizer-too-new", severity="error", message=message, advice=advice, setting="engine")


def left_out(source: Path, also: Collection[str] = ()) -> Iterator[Finding]:
    """Name the files that are not copied. `also` are named though an export has its own."""
    copied = {path.relative_to(source).parts[0] for path in side_files(source)}
    others = sorted({path.name for path in source.iterdir()} - copied)
    names = [name for name in others if name in also or not matches_any(name, REPLACED)]
    if names:
        listed = printable(", ".join(names[:MOST_NAMED]))
        if len(names) > MOST_NAMED:
            listed += f" and {len(names) - MOST_NAMED:,} more"
        message = f"Not copied, as no loader needs them: {listed}."
        advice = "Copy any that you mean to publish into the export yourself."
        yield Finding(code="files-left-out", severity="info", message=message, advice=advice)
