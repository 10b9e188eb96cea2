"""`check` for a GGUF that exists: what it holds, whether it is whole, and whether it fits. Only its header is read."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf import LlamaFileType

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.checkpoint.files.gguf_files import PROJECTOR_PREFIX
from bitlathe.core.checkpoint.files.gguf_header import AGAIN, GgufHeader, read_gguf
from bitlathe.core.checkpoint.gguf.model import GgufModel, UnreadModel, describe_gguf
from bitlathe.core.checkpoint.gguf.projector import is_for, needs_of, read_projector
from bitlathe.core.checkpoint.tokenizer.splitting import KNOWN_SPLITTINGS
from bitlathe.core.engines.engine import Engine
from bitlathe.core.engines.registry import ENGINES, engine_for
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.findings import apply_allow, errors_among, loading_verdict
from bitlathe.core.formats.gguf.families.tensors import EMBEDDING, HEAD
from bitlathe.core.planning.fit import Fit, find_fit
from bitlathe.core.planning.footprint import Held
from bitlathe.core.planning.verification import doubts
from bitlathe.core.project.contents import read_list
from bitlathe.core.settings import Target
from bitlathe.core.system.text import printable

FORMAT = "gguf"


@dataclass(frozen=True)
class TypeShare:
    name: str
    tensors: int
    size_bytes: int


@dataclass(frozen=True)
class GgufReport:
    header: GgufHeader
    engine: Engine
    architecture: Architecture | None  # None: the model is not one that is read, and nor is its fit known
    fit: Fit | None
    findings: list[Finding]
    projector: GgufHeader | None = None  # the one that it is served with

    @property
    def projector_bytes(self) -> int:
        return self.projector.size_bytes if self.projector else 0

    @property
    def loads(self) -> bool | None:
        return loading_verdict(self.findings)

    @property
    def is_refused(self) -> bool:
        return bool(errors_among(self.findings))

    @property
    def quant(self) -> str | None:
        """The name of its mix, which is only a label."""
        stated = self.header.metadata.get("general.file_type")
        names = (kind.name for kind in LlamaFileType if kind == stated)
        return next((name.partition("_")[2] for name in names), None)

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.header.tensors.values())

    @property
    def types(self) -> list[TypeShare]:
        """The one with most bytes first."""
        counts: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for tensor in self.header.tensors.values():
            counts[tensor.type.name] += 1
            sizes[tensor.type.name] += tensor.nbytes
        return [TypeShare(name, counts[name], size) for name, size in sizes.most_common()]

    @property
    def bits_per_weight(self) -> float:
        return 8 * sum(share.size_bytes for share in self.types) / max(self.parameters, 1)

    @property
    def has_chat_template(self) -> bool:
        return "tokenizer.chat_template" in self.header.metadata

    def figures(self) -> dict[str, Any]:
        """For `check --json`: the keys of any audit, and a GGUF's own."""
        fit, name = self.fit, self.header.metadata.get("general.architecture")
        return {
            "loads": self.loads,
            "refused": self.is_refused,
            "fits": fit.fits if fit else None,
            "gpu_bytes": fit.weight_bytes if fit else None,
            "kv_bytes_per_token": fit.kv_bytes_per_token if fit else None,
            "max_tokens": fit.max_tokens if fit else None,
            "audited": True,
            "engine": self.engine.name,
            "format": FORMAT,
            "tp": 1,
            "tp_sizes": [] if self.loads is False else [1],
            "tensors_checked": self.architecture is not None,
            "group_size": None,
            "config_changes": {},
            "size_bytes": self.header.size_bytes + self.projector_bytes,
            "projector": str(self.projector.path) if self.projector else None,
            "projector_bytes": self.projector_bytes,
            "layers": [],
            "quantization_config": {},
            "quant": self.quant,
            "architecture": name if isinstance(name, str) else None,
            "parameters": self.parameters,
            "bits_per_weight": round(self.bits_per_weight, 3),
            "types": {share.name: share.size_bytes for share in self.types},
        }


def check_gguf(model: str, target: Target) -> GgufReport:
    """A damaged file raises Refused."""
    readers = [name for name, engine in ENGINES.items() if FORMAT in engine.formats]
    if target.engine and target.engine not in readers:
        raise Refused(f"{model} is a GGUF, which is for {' and '.join(readers)}. Leave out --engine.", "engine")
    engine = engine_for(FORMAT, target.engine)
    if target.tp != 1:
        raise Refused(f"{engine.title} {engine.without_tp}. Leave out --tp.", "tp")
    header = read_gguf(model)
    projector, of_projector = _projector(header)
    try:
        described = describe_gguf(header)
    except UnreadModel as error:
        unread = Finding(code="gguf-unchecked", severity="warning", message=str(error))
        return GgufReport(header, engine, None, None, apply_allow([unread, *of_projector], target.allow), projector)
    architecture = described.architecture
    held = replace(_held(header, described), tower=needs_of(projector) if projector else None)
    fit = find_fit(architecture, held, engine, target.model_copy(update={"format": FORMAT}))
    findings = [*_tokenizer_findings(header, architecture), *of_projector, *doubts(architecture, engine), *fit.findings]
    return GgufReport(header, engine, architecture, fit, apply_allow(findings, target.allow), projector)


def _projector(model: GgufHeader) -> tuple[GgufHeader | None, list[Finding]]:
    try:
        projector = read_projector(model)
    except Refused as error:
        return None, [Finding(code="projector-damaged", severity="error", message=str(error))]
    if projector and is_for(projector, model):
        return projector, []
    if projector:
        message = f"{projector.path} is not for a model of this width, so it is not used."
    elif missing := _listed_projector(model.path):
        message = f"The export was made with {printable(missing)}, which is missing. Without it, it takes only text."
    else:
        return None, []
    advice = "Put the model's own projector file beside it."
    return None, [Finding(code="projector-unused", severity="warning", message=message, advice=advice)]


def _listed_projector(model: Path) -> str:
    with suppress(Refused, OSError):
        if model.name in (listed := read_list(model.parent).files):
            return next((name for name in listed if name.startswith(PROJECTOR_PREFIX) and name != model.name), "")
    return ""


def _held(header: GgufHeader, model: GgufModel) -> Held:
    sizes: Counter[int | None] = Counter()
    for tensor in model.tensors:
        if tensor.name != HEAD:
            sizes[tensor.block] += header.tensors[tensor.name].nbytes
    blocks = tuple(sizes[index] for index in range(len(model.architecture.blocks)))
    head = header.tensors.get(HEAD, header.tensors[EMBEDDING])
    return Held(blocks, sizes[None], head.nbytes, tied=HEAD not in header.tensors)


def _tokenizer_findings(header: GgufHeader, model: Architecture) -> Iterator[Finding]:
    kind, pre, tokens = (header.metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre", "tokens"))
    rows = model.config.size("vocab_size")
    count = len(tokens) if isinstance(tokens, list) else 0
    if count != rows or len(set(tokens or ())) != rows:
        message = f"The file does not have a token of its own for each of its embedding's {rows:,} rows."
        yield Finding(code="no-tokenizer", severity="error", message=message, advice=AGAIN)
    elif kind == "gpt2" and pre in (None, "default"):
        message = "The file does not name its tokenizer's rules, so llama.cpp will split some texts wrongly."
        yield Finding(code="tokenizer-differs", severity="warning", message=message, advice="Get a newer file.")
    elif kind not in ("llama", "gemma4") and (kind != "gpt2" or str(pre) not in KNOWN_SPLITTINGS):
        message = f"Its tokenizer is not one that is known here ({kind!r:.40}, {pre!r:.40}). Try it in llama.cpp."
        yield Finding(code="gguf-unchecked", severity="warning", message=message)
