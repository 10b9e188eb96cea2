"""Qwen's language models for pictures, which rotate some pairs by a token's row and some by its column."""

from dataclasses import replace
from typing import Any, cast

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.formats.gguf.families import dense, mixtures
from bitlathe.core.formats.gguf.families.family import GgufFamily, Metadata, not_covered

DEEPSTACK = (8, 16, 24)  # transformers' default
SLOWEST_PAIRS = 4  # they turn too little within a picture for their axis to matter
_INTERLEAVED = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), (24, 20, 20)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), (11, 11, 10)),
}


def interleaved_sections(keys: Metadata) -> Metadata:
    """Time, row and column take the pairs in turn. llama.cpp would not rotate a pair that its sections leave over."""
    pairs = cast(int, keys["rope.dimension_count"]) // 2
    return {"rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]}


def check_positions(model: Architecture, keys: Metadata) -> None:
    """Refuse sections that `interleaved_sections` follows only in text, where all three axes hold one position."""
    if usual := _INTERLEAVED.get(str(model.document.get("model_type"))):
        _, rows, columns = _stated_sections(model, usual)
        if 3 * min(rows, columns) < cast(int, keys["rope.dimension_count"]) // 2 - SLOWEST_PAIRS:
            raise not_covered(model, "an uneven mrope_section")


def _stated_sections(model: Architecture, usual: tuple[int, ...]) -> list[int]:
    """`model.config` describes text alone, and may have lost them."""
    text: Any = model.document.get("text_config") or model.document
    stated = text.get("rope_scaling") or text.get("rope_parameters") or {}
    sections = stated.get("mrope_section", usual)
    is_sound = isinstance(sections, list | tuple) and [type(each) for each in sections] == [int] * 3
    model.config.check(is_sound and min(sections) >= 0, "mrope_section is not three counts")
    return list(sections)


def _qwen2_keys(family: GgufFamily, model: Architecture) -> Metadata:
    keys, sections = dense.llama_keys(family, model), _stated_sections(model, (16, 24, 24))
    model.config.check(2 * sum(sections) == keys["rope.dimension_count"], "mrope_section does not cover half a head")
    return keys | {"rope.dimension_sections": [*sections, 0]}


def _with_pictures(text: GgufFamily, architecture: str, **defaults: Any) -> GgufFamily:
    def keys(family: GgufFamily, model: Architecture) -> Metadata:
        found, vision = text.keys(family, model), model.document.get("vision_config")
        deep = vision.get("deepstack_visual_indexes", DEEPSTACK) if isinstance(vision, dict) else DEEPSTACK
        model.config.check(isinstance(deep, list | tuple), "deepstack_visual_indexes is not a list")
        found |= interleaved_sections(found) | {"n_deepstack_layers": len(deep)}
        # Ollama's own engine reads these. Without the second it looks for a tower in this file, and crashes.
        return found | {"mrope_sections": found["rope.dimension_sections"], "vision.block_count": 0}

    return replace(text, architecture=architecture, keys=keys, defaults={**text.defaults, **defaults})


QWEN2_VL = replace(dense.QWEN2, architecture="qwen2vl", keys=_qwen2_keys)
QWEN3_VL = _with_pictures(dense.QWEN3, "qwen3vl")
QWEN3_VL_MOE = _with_pictures(
    mixtures.QWEN3_MOE, "qwen3vlmoe", norm_topk_prob=True, rope_theta=5e5, max_position_embeddings=128000
)
