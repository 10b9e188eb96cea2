"""The names by which engines know modules: in the files, and in the lists of what is left in 16 bit."""

import re
from collections.abc import Collection, Iterable

from bitlathe.core.models.architecture import Architecture
from bitlathe.core.project.settings import EngineName

FUSED = {
    "q_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "q_a_proj": "fused_qkv_a_proj",
}
_NUMBERED = {".gate_proj.": ".w1.", ".up_proj.": ".w3.", ".down_proj.": ".w2."}


def stored_name(architecture: Architecture, engine: EngineName, name: str) -> str:
    """The name under which this engine looks for a block's tensor. It drops experts of other names without a word."""
    if architecture.model_type == "granitemoe" and engine == "vllm-0.10":
        for ours, theirs in _NUMBERED.items():
            name = name.replace(ours, theirs)
    return name


def extra_block_name(architecture: Architecture, name: str) -> str:
    """A tensor's name within a block after the last, such as a multi-token-prediction layer; else ""."""
    found = re.fullmatch(rf"{re.escape(architecture.body)}\.layers\.(\d+)\.(.+)", name)
    return found[2] if found and int(found[1]) >= len(architecture.blocks) else ""


def unquantized_modules(
    engine: EngineName, architecture: Architecture, kept: Collection[tuple[int, str]], carried: Iterable[str]
) -> list[str]:
    """Every linear left in 16 bit. Full paths, of the parts and of the fused unit, as engines differ in which they ask.

    Routed experts go by the module that holds them all.
    """
    paths = []
    for index, block in enumerate(architecture.blocks):
        names = [name for feed in block.feeds for name in feed.bystanders]
        for linear in (linear for linear in block.linears if (index, linear.unit) in kept):
            names += [linear.unit] if linear.kind == "expert" else [linear.name, linear.unit]
        prefix = "" if engine == "autoawq" else f"{architecture.block_path(index)}."  # AutoAWQ asks within a block
        paths += [prefix + name for name in names]
    if engine == "autoawq" and "mlp.gate" in paths and _has_dense_mlp(architecture):
        # As a substring it would take mlp.gate_proj too. The routers of these families are not linears to AutoAWQ.
        paths = [path for path in paths if path != "mlp.gate"]
    for path in carried:
        parent, _, leaf = path.rpartition(".")
        holder, among_experts, _ = path.partition(".experts.")
        paths += (
            [f"{holder}.experts"] if among_experts else [path, *([f"{parent}.{FUSED[leaf]}"] if leaf in FUSED else [])]
        )
    return list(dict.fromkeys([*paths, architecture.head]))


def _has_dense_mlp(architecture: Architecture) -> bool:
    return any(block.experts is None for block in architecture.blocks)
