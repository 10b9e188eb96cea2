"""The tensors of a model's GGUF file, and which of ours each is made from."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

from bitlathe.core.architecture.description import EXPERT, Linear, numbered
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.formats.gguf.families.family import UNCHANGED, Change, GgufFamily, not_covered
from bitlathe.core.formats.gguf.families.rope import divisors
from bitlathe.core.formats.gguf.families.table import family_of, metadata

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
FUSED_EXPERTS, LATENT = "ffn_gate_up_exps", "attn_kv_b"
ALIGNMENT = 32  # bytes, of each tensor's data
# Matrices that llama.cpp's kernels take only in float32, or whose rounding would decide ties between experts.
_IN_FLOAT32 = ("ffn_gate_inp", "ssm_conv1d", "shortconv.conv")


@dataclass(frozen=True)
class GgufTensor:
    """Its rows are those of its `sources` in turn, after the `change`, and so again for each of its `experts`."""

    name: str
    sources: tuple[str, ...]  # our tensors' full names, with EXPERT for an expert's number; none for a constant
    source_shape: tuple[int, ...]  # of each
    change: Change = UNCHANGED
    experts: int = 0
    block: int | None = None
    linear: Linear | None = None  # the last source's, where a plan may quantize it
    constant: tuple[float, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """Outermost first, which is the reverse of the file's order."""
        if self.experts:
            return self.experts, len(self.sources) * self.source_shape[0], self.source_shape[1]
        return self.change.shape or self.source_shape

    @property
    def pieces(self) -> list[str]:
        """The names of all that it is made from, in the order of its rows."""
        return [numbered(source, expert) for expert in range(self.experts or 1) for source in self.sources]

    @property
    def in_float32(self) -> bool:
        """All others have a block type, or 16 bits."""
        return len(self.source_shape) == 1 or any(part in self.name for part in _IN_FLOAT32)

    @property
    def unquantized_bytes(self) -> int:
        return -(-math.prod(self.shape) * (4 if self.in_float32 else 2) // ALIGNMENT) * ALIGNMENT


def tensors(model: Architecture, stored: Collection[str] = ()) -> list[GgufTensor]:
    """All of a file. Given the names that some file has `stored`, they follow its choice among llama.cpp's layouts."""
    blocks = [tensor for index in range(len(model.blocks)) for tensor in block_tensors(model, index, stored)]
    return [*outer_tensors(model), *rope_tensors(model), *blocks]


def outer_tensors(model: Architecture) -> list[GgufTensor]:
    """A tied model has no head. Draft layers are left out, and a tower has a file of its own."""
    family = family_of(model)
    names = {f"{model.body}.{ours}.weight": f"{name}.weight" for ours, name in family.outer_names.items()}
    names |= {model.embedding: EMBEDDING, f"{model.head}.weight": HEAD}
    found = []
    for source, shape in model.outer_shapes().items():
        if source not in names:
            raise not_covered(model, f"the tensor {source}")
        found.append(GgufTensor(names[source], (source,), shape, family.change(model, names[source], shape)))
    return found


def rope_tensors(model: Architecture) -> list[GgufTensor]:
    tables = divisors(family_of(model), model, cast(int, metadata(model)["rope.dimension_count"]))
    return [GgufTensor(name, (), (len(values),), constant=values) for name, values in tables.items()]


def block_tensors(model: Architecture, index: int, stored: Collection[str] = ()) -> list[GgufTensor]:
    family, block, path = family_of(model), model.blocks[index], model.block_path(index)
    found: dict[str, GgufTensor] = {}

    def add(name: str, source: str, shape: tuple[int, ...], linear: Linear | None = None) -> None:
        earlier = found.get(name)  # the gate, of a fused gate and up
        sources = (*(earlier.sources if earlier else ()), f"{path}.{source}")
        experts = linear.count if linear and EXPERT in linear.name else 0
        change = family.change(model, name, shape)
        found[name] = GgufTensor(f"blk.{index}.{name}", sources, shape, change, experts, index, linear)

    for source, shape in block.plain:
        add(_plain_name(family, model, source), source, shape)
    for linear in sorted(block.linears, key=lambda each: family.names.get(each.name) == "ffn_up_exps"):
        for name in linear_names(model, index, linear, stored):
            add(f"{name}.weight", f"{linear.name}.weight", (linear.rows, linear.columns), linear)
    return list(found.values())


def linear_names(model: Architecture, index: int, linear: Linear, stored: Collection[str] = ()) -> list[str]:
    """The tensors that hold a linear, such as ["attn_v"]. Two linears that share one must have one type."""
    family = family_of(model)
    if linear.name not in family.names:
        raise not_covered(model, f"the linear {linear.name}")
    name = family.names[linear.name]
    if name in ("ffn_gate_exps", "ffn_up_exps"):
        fused = f"blk.{index}.{FUSED_EXPERTS}.weight" in stored if stored else family.fuses_experts
        return [FUSED_EXPERTS if fused else name]
    if name == LATENT and f"blk.{index}.{LATENT}.weight" not in stored:
        return ["attn_k_b", "attn_v_b"]
    return [name]


def _plain_name(family: GgufFamily, model: Architecture, source: str) -> str:
    if source in family.names:
        return family.names[source]
    module, _, leaf = source.rpartition(".")
    name = family.names.get(module)
    if name is None or (leaf != "weight" and (leaf != "bias" or name not in family.biased)):
        raise not_covered(model, f"the tensor {source}")
    return f"{name}.{leaf}"
