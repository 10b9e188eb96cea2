"""The covered families, by the language model's `model_type`."""

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.formats.gguf.families import dense, gemma, hybrids, mixtures, vision
from bitlathe.core.formats.gguf.families.family import GgufFamily, Metadata, NotCovered

FAMILIES: dict[str, GgufFamily] = {
    "llama": dense.LLAMA,
    "mistral": dense.MISTRAL,
    "ministral3": dense.MINISTRAL,
    "qwen2": dense.QWEN2,
    "qwen3": dense.QWEN3,
    "olmo2": dense.OLMO2,
    "phi3": dense.PHI3,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma.GEMMA4,
    "gemma4_unified_text": gemma.GEMMA4,
    "qwen3_moe": mixtures.QWEN3_MOE,
    "qwen3_vl_moe_text": vision.QWEN3_VL_MOE,
    "granitemoe": mixtures.GRANITE_MOE,
    "glm4_moe": mixtures.GLM4_MOE,
    "deepseek_v2": mixtures.DEEPSEEK_V2,
    "deepseek_v3": mixtures.DEEPSEEK_V3,
    "glm4_moe_lite": mixtures.GLM4_MOE_LITE,
    "qwen3_5_text": hybrids.QWEN3_5,
    "qwen3_5_moe_text": hybrids.QWEN3_5_MOE,
    "nemotron_h": hybrids.NEMOTRON_H,
    "lfm2": hybrids.LFM2,
    "lfm2_moe": hybrids.LFM2_MOE,
}
# By the checkpoint's own type: language models that differ from their family only where there are pictures.
WITH_PICTURES = {"qwen2_vl": vision.QWEN2_VL, "qwen2_5_vl": vision.QWEN2_VL, "qwen3_vl": vision.QWEN3_VL}


def family_of(model: Architecture) -> GgufFamily:
    if model.model_type not in FAMILIES:
        raise NotCovered(f"bitlathe does not write {model.family.title} models as GGUF.")
    if model.task != "generate":
        raise NotCovered("bitlathe writes only models that predict the next token as GGUF.")
    return WITH_PICTURES.get(str(model.document.get("model_type")), FAMILIES[model.model_type])


def architecture_name(model: Architecture) -> str:
    """The file's `general.architecture`."""
    family = family_of(model)
    has_experts = any(block.experts for block in model.blocks)
    return family.with_experts if family.with_experts and has_experts else family.architecture


def metadata(model: Architecture) -> Metadata:
    """The model's settings. In a file, each key follows the architecture's name."""
    family = family_of(model)
    return family.keys(family, model)
