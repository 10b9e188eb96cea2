"""SigLIP towers: those of SmolVLM, Gemma 3 and LFM2-VL."""

import math

from bitlathe.core.architecture.description import Config
from bitlathe.core.formats.gguf.families.keys import number
from bitlathe.core.formats.gguf.projectors.projector import (
    CHANNELS,
    PATCHES,
    POSITIONS,
    Keys,
    Layout,
    Projector,
    Sizes,
    TowerTensor,
    lacking,
    module,
    require,
)

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_ATTENTION = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_out": "out_proj"}


def _tower(vision: Config, path: str, merged: int, *, any_shape: bool = False) -> Layout:
    """`merged`: the patches along each side of a token. `any_shape`: SigLIP 2, which resizes its positions."""
    sizes = Sizes.of(vision)
    width, patch = sizes.width, sizes.patch
    side = math.isqrt(vision.size("num_patches", 256)) if any_shape else vision.size("image_size") // patch
    kernel = (CHANNELS * patch**2,) if any_shape else (CHANNELS, patch, patch)
    tensors = [
        *module(PATCHES, f"{path}.embeddings.patch_embedding", width, *kernel, bias=True, channels_last=any_shape),
        TowerTensor(POSITIONS, f"{path}.embeddings.position_embedding.weight", (side**2, width), multiplied=False),
    ]
    for index in range(sizes.blocks):
        block, source = f"v.blk.{index}", f"{path}.encoder.layers.{index}"
        for name, ours in _ATTENTION.items():
            tensors += module(f"{block}.{name}", f"{source}.self_attn.{ours}", width, width, bias=True)
        tensors += module(f"{block}.ln1", f"{source}.layer_norm1", width, bias=True)
        tensors += module(f"{block}.ln2", f"{source}.layer_norm2", width, bias=True)
        tensors += module(f"{block}.ffn_up", f"{source}.mlp.fc1", sizes.mlp_width, width, bias=True)
        tensors += module(f"{block}.ffn_down", f"{source}.mlp.fc2", width, sizes.mlp_width, bias=True)
    tensors += module("v.post_ln", f"{path}.post_layernorm", width, bias=True)
    image_size = side * patch if any_shape else vision.size("image_size")
    keys = sizes.keys(image_size, number(vision, "layer_norm_eps"), vision["hidden_act"])
    return Layout(keys | {"vision.projector.scale_factor": merged}, tensors)


def _merged(config: Config, key: str) -> int:
    if config.size(key) == 1:
        raise lacking(f"{key} set to 1")
    return config.size(key)


def _smolvlm(config: Config, vision: Config, hidden: int) -> Layout:
    sizes, merged = Sizes.of(vision), _merged(config, "scale_factor")
    sizes.require_unequal_widths()
    tower = _tower(vision, "model.vision_model", merged)
    connector = module("mm.model.fc", "model.connector.modality_projection.proj", hidden, sizes.width * merged**2)
    return Layout(tower.keys, [*tower.tensors, *connector])


def _tiling(processor: Config) -> Keys:
    """Without this key llama.cpp makes no tiles."""

    def longest_edge(key: str, default: int) -> int:
        section = processor.get(key)
        return Config(section if isinstance(section, dict) else {}).size("longest_edge", default)

    whole, tile = longest_edge("size", 4 * 364), longest_edge("max_image_size", 364)
    return {"vision.preproc_image_size": whole} if processor.get("do_image_splitting", True) and whole > tile else {}


def _gemma3(config: Config, vision: Config, hidden: int) -> Layout:
    sizes, path = Sizes.of(vision), "multi_modal_projector"
    sizes.require_unequal_widths()
    pooled = vision.size("image_size") // sizes.patch // math.isqrt(config.size("mm_tokens_per_image"))
    if not pooled:
        raise lacking("more tokens than patches")
    tower = _tower(vision, "vision_tower.vision_model", pooled)
    norm = module("mm.soft_emb_norm", f"{path}.mm_soft_emb_norm", sizes.width, plus_one=True)
    shape = sizes.width, hidden
    linear = TowerTensor("mm.input_projection.weight", f"{path}.mm_input_projection_weight", shape, multiplied=False)
    return Layout(tower.keys, [*tower.tensors, *norm, linear])


def _lfm2(config: Config, vision: Config, hidden: int) -> Layout:
    require(config, projector_bias=True, projector_hidden_act="gelu")
    merged, inner = _merged(config, "downsample_factor"), config.size("projector_hidden_size")
    joined, path = vision.size("hidden_size") * merged**2, "model.multi_modal_projector"
    tower = _tower(vision, "model.vision_tower.vision_model", merged, any_shape=True)
    tensors = list(tower.tensors)
    if config.get("projector_use_layernorm", True):
        tensors += module("mm.input_norm", f"{path}.layer_norm", joined, bias=True)
    tensors += module("mm.1", f"{path}.linear_1", inner, joined, bias=True)
    tensors += module("mm.2", f"{path}.linear_2", hidden, inner, bias=True)
    return Layout(tower.keys, tensors)


_POOLING_HEAD = "vision_tower.head."  # SigLIP's own, which no language model reads
SMOLVLM = Projector(
    "idefics3",
    _smolvlm,
    _DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    defaults={"scale_factor": 2},
    processor_keys=_tiling,
    in_ollama=True,
)
GEMMA3 = Projector("gemma3", _gemma3, _DEFAULTS, defaults={"mm_tokens_per_image": 256}, unused=(_POOLING_HEAD,))
LFM2_VL = Projector(
    "lfm2",
    _lfm2,
    _DEFAULTS,
    defaults={"downsample_factor": 2, "projector_hidden_size": 2560},
    unused=(_POOLING_HEAD, "multi_modal_projector.layer_norm."),  # some that switch the norm off store it still
)
