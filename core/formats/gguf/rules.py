"""Which type llama-quantize gives each tensor, when it has an importance matrix.

tests/llama_cpp/test_mixes.py holds these rules to its dry runs.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bitlathe.core.formats.gguf.mixes import Mix

VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
HEAD_TYPES = {2: "Q2_K", 3: "Q3_K", 4: "Q4_K", 5: "Q5_K", 6: "Q6_K", 8: "Q8_0"}  # by --head-bits
# Mixes that raise attn_output in a model of 8 experts.
_WIDE_OUTPUT = ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ3_XXS", "IQ3_M", "IQ4_NL", "IQ4_XS", "Q4_K_S", "Q4_K_M")
# Mixes with rules of their own, each with the type to which they raise a tensor.
_TWO_BITS = {"IQ2_M": "IQ3_S", "IQ2_XS": "Q2_K", "IQ2_XXS": "Q2_K"}
# Mixes whose embedding is not in the base type. Their head is in Q5_K.
_EMBEDDINGS = _TWO_BITS | {"IQ3_XXS": "IQ3_S"}


@dataclass(frozen=True)
class Traits:
    """All that the rules know of a model."""

    blocks: int
    experts: int
    grouped_queries: bool  # at least 4 heads for each KV head, in the first block
    is_70b: bool  # by llama.cpp's guess from the number of blocks


def head_type(mix: Mix, allowed: Collection[str | None]) -> str | None:
    """Also that of a tied embedding. `allowed` are the types that suit its rows."""
    if mix.base in (None, "Q8_0"):
        return mix.base
    name = "Q5_K" if mix.name in _EMBEDDINGS else "Q6_K"
    return name if name in allowed else "Q8_0"


def wanted_types(mix: Mix, model: Traits, tensors: Sequence[tuple[int | None, str]]) -> list[str | None]:
    """The type of each (block, name), if its rows allow it. They are in the order of the blocks."""
    values = [each for each in tensors if each[1] in VALUES]
    places = {each: place for place, each in enumerate(values)}
    downs = sorted((block, name) for block, name in tensors if block is not None and name.startswith("ffn_down"))
    found = []
    for block, name in tensors:
        if mix.base is None or block is None:
            special = _EMBEDDINGS.get(mix.name) if name.endswith("token_embd") else None
        elif mix.name in _TWO_BITS:
            is_early = (block, name) in downs[: model.blocks // 8]
            special = _at_two_bits(mix.name, model, name, is_early)
        elif name in VALUES:
            special = _values(mix, model, places[block, name], len(values))
        elif name.startswith("ffn_down"):
            special = _down(mix.name, block, model)
        elif name == "attn_output":
            special = _output(mix.name, model)
        elif name == "attn_k" and model.experts == 8:
            special = "Q8_0"
        else:
            special = "IQ2_S" if mix.name == "IQ3_XXS" and name in ("attn_q", "attn_k") else None
        found.append(special or mix.base)
    return found


def _at_two_bits(mix: str, model: Traits, name: str, is_early: bool) -> str | None:
    """Here the early down projections are counted by tensors, so a shared expert's takes one of the places."""
    if name in VALUES:
        return "Q4_K" if model.grouped_queries or model.experts >= 4 else _TWO_BITS[mix]
    if model.experts == 8 and name in ("attn_k", "attn_output"):
        return "Q4_K" if name == "attn_k" else "Q5_K"
    return _TWO_BITS[mix] if is_early or (name, mix) == ("attn_output", "IQ2_M") else None


def _gets_more(place: int, count: int) -> bool:
    """The first and the last eighth, and every third between them."""
    return place < count // 8 or place >= 7 * count // 8 or (place - count // 8) % 3 == 2


def _values(mix: Mix, model: Traits, place: int, count: int) -> str | None:
    """`place` counts the blocks that have values, which in a hybrid are not all."""
    if model.experts == 8:
        return "Q8_0"
    name = mix.base
    match mix.name:
        case "Q2_K":
            name = "Q4_K" if model.grouped_queries else "Q3_K"
        case "IQ3_XXS" if model.grouped_queries:
            name = "Q4_K"
        case "IQ3_M":
            name = "Q4_K"
        case "Q3_K_M":
            name = "Q5_K" if place < 2 else "Q4_K"
        case "Q3_K_L":
            name = "Q5_K"
        case "IQ4_NL" | "IQ4_XS" if model.grouped_queries:
            name = "Q5_K"
        case "Q4_K_S" if place < 4:
            name = "Q5_K"
        case "Q4_K_M" | "Q5_K_M" if _gets_more(place, count):
            name = "Q6_K"
    return "Q5_K" if model.is_70b and name in ("Q3_K", "Q4_K") else name


def _down(mix: str, block: int, model: Traits) -> str | None:
    blocks = model.blocks
    match mix:
        case "IQ3_M" if block < blocks // 8 or (model.experts == 8 and _gets_more(block, blocks)):
            return "Q4_K"
        case "Q2_K":
            return "Q3_K"
        case "Q3_K_M":
            return "Q5_K" if block < blocks // 16 else "Q4_K"
        case "Q3_K_L":
            return "Q5_K"
        case "Q4_0" if block < blocks // 8:
            return "Q4_1"
        case "Q4_K_S" if block < blocks // 8:
            return "Q5_K"
        case "Q4_K_M" | "Q5_K_M" if _gets_more(block, blocks):
            return "Q6_K"
    return None


def _output(mix: str, model: Traits) -> str | None:
    if model.experts == 8:
        return "Q5_K" if mix in _WIDE_OUTPUT else None
    return {"Q2_K": "Q3_K", "IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(mix)
