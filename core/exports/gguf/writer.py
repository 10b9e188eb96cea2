"""Joining the staged shards into a GGUF export."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType
from torch import Tensor

from bitlathe.core.checkpoint.credits import Credit, credits_of
from bitlathe.core.checkpoint.files.side_files import licences
from bitlathe.core.checkpoint.sources.padding import Padded
from bitlathe.core.events import Finding
from bitlathe.core.exports import files
from bitlathe.core.exports.gguf.contents import Contents
from bitlathe.core.exports.gguf.file import add_keys, header_size, write_file
from bitlathe.core.exports.gguf.modelfile import TowerLine, modelfile
from bitlathe.core.exports.gguf.naming import file_name, model_name, projector_name, size_label
from bitlathe.core.exports.gguf.projector import ProjectorFile
from bitlathe.core.exports.gguf.sampling import add_sampling, parameter_lines, source_sampling
from bitlathe.core.exports.gguf.tokenizer import Vocabulary, add_tokenizer, source_vocabulary, tokenizer_safe_name
from bitlathe.core.formats.gguf import families
from bitlathe.core.formats.gguf.mixes import MIXES
from bitlathe.core.planning.plan import Plan
from bitlathe.core.system.disk import write_atomically

MODELFILE = "Modelfile"


def write_export(
    folder: Path,
    staged: Path,
    plan: Plan,
    source: Padded,
    tables: Mapping[str, Tensor],
    trust_code: bool = False,
) -> Iterator[Finding]:
    """Fill `folder` with all but the card. The shards in `staged` stay, so this is safe to repeat."""
    model, contents = plan.architecture, Contents(staged, plan, source, tables)
    vocabulary, made_from = _vocabulary(source, trust_code), _credits(source)
    quant, file_type = _label(plan, contents)
    writer = _with_keys(plan, source, vocabulary, file_type)
    name, entries = model_name(plan.source, made_from), list(map(contents.entry, families.tensors(model)))
    path = folder / file_name(name, quant)
    write_atomically(path, partial(write_file, writer=writer, entries=entries))
    tower = None
    if plan.tower_file:
        projector = ProjectorFile(source, vocabulary)
        tower = TowerLine(projector_name(name, projector.type.name), projector.in_ollama)
        write = partial(write_file, writer=projector.with_keys(name), entries=projector.entries())
        write_atomically(folder / tower.file, write)

    for licence in licences(source.folder):
        files.copy_file(licence, folder / licence.relative_to(source.folder))
    if source.adapter and source.adapter.folder != source.folder:
        files.copy_adapter_licences(source.adapter.folder, folder)
    for_ollama = modelfile(path.name, vocabulary, plan.target.context, tower, parameter_lines(source_sampling(source)))
    write_atomically(folder / MODELFILE, for_ollama.text)
    yield from for_ollama.findings


def header_bytes(plan: Plan, source: Padded, trust_code: bool = False) -> int:
    """Of all the export's files."""
    vocabulary, made_from = _vocabulary(source, trust_code), _credits(source)
    writer = _with_keys(plan, source, vocabulary, LlamaFileType.ALL_F32)
    size = header_size(writer, {tensor.name: tensor.shape for tensor in families.tensors(plan.architecture)})
    if plan.tower_file:
        projector = ProjectorFile(source, vocabulary)
        shapes = {entry.name: entry.shape for entry in projector.entries()}
        size += header_size(projector.with_keys(model_name(plan.source, made_from)), shapes)
    return size


def _vocabulary(source: Padded, trust_code: bool) -> Vocabulary:
    model = source.architecture
    return source_vocabulary(source, model.outer_shapes()[model.embedding][0], trust_code)


def _credits(source: Padded) -> list[Credit]:
    return credits_of(source.folder, source.adapter.folder if source.adapter else None)


def _label(plan: Plan, contents: Contents) -> tuple[str, int]:
    """A float16 source stays so, as bfloat16 would round it."""
    assert plan.quant
    mix = MIXES[plan.quant]
    if mix.base is None and contents.plain_type == GGMLQuantizationType.F16:
        return "F16", LlamaFileType.MOSTLY_F16
    return mix.name, mix.file_type


def _with_keys(plan: Plan, source: Padded, vocabulary: Vocabulary, file_type: int) -> GGUFWriter:
    made_from = _credits(source)
    writer = GGUFWriter(None, families.architecture_name(plan.architecture))
    writer.add_type("model")
    writer.add_name(tokenizer_safe_name(model_name(plan.source, made_from), vocabulary))
    writer.add_size_label(size_label(plan.source))
    writer.add_license(", ".join(made_from[0].licence_names("license")))
    writer.add_file_type(file_type)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    add_sampling(writer, source_sampling(source))
    add_keys(writer, families.metadata(plan.architecture))
    add_tokenizer(writer, vocabulary)
    return writer
