"""Mistral 3's tower, which is Pixtral's."""

from bitlathe.core.architecture.description import Config
from bitlathe.core.formats.gguf.families.family import regrouped
from bitlathe.core.formats.gguf.projectors.projector import (
    CHANNELS,
    CLIP_DEVIATION,
    CLIP_MEAN,
    PATCHES,
    Layout,
    Projector,
    Sizes,
    module,
    require,
    require_rope,
)

EPSILON = 1e-5  # no config gives it


def _layout(config: Config, vision: Config, hidden: int) -> Layout:
    require(config, vision_feature_layer=-1, projector_hidden_act="gelu")
    require_rope(vision, 1e4)
    sizes, merged = Sizes.of(vision), config.size("spatial_merge_size")
    width, inner = sizes.width, sizes.mlp_width
    paired = regrouped(width, ways=2, groups=sizes.heads)  # llama.cpp rotates neighbours
    tensors = module(PATCHES, "vision_tower.patch_conv", width, CHANNELS, sizes.patch, sizes.patch)
    tensors += module("v.pre_ln", "vision_tower.ln_pre", width)
    for index in range(sizes.blocks):
        block, source = f"v.blk.{index}", f"vision_tower.transformer.layers.{index}"
        tensors += module(f"{block}.ln1", f"{source}.attention_norm", width)
        tensors += module(f"{block}.attn_q", f"{source}.attention.q_proj", width, width, rows=paired)
        tensors += module(f"{block}.attn_k", f"{source}.attention.k_proj", width, width, rows=paired)
        tensors += module(f"{block}.attn_v", f"{source}.attention.v_proj", width, width)
        tensors += module(f"{block}.attn_out", f"{source}.attention.o_proj", width, width)
        tensors += module(f"{block}.ln2", f"{source}.ffn_norm", width)
        tensors += module(f"{block}.ffn_gate", f"{source}.feed_forward.gate_proj", inner, width)
        tensors += module(f"{block}.ffn_up", f"{source}.feed_forward.up_proj", inner, width)
        tensors += module(f"{block}.ffn_down", f"{source}.feed_forward.down_proj", width, inner)
    path, bias = "multi_modal_projector", bool(config.get("multimodal_projector_bias"))
    tensors += module("mm.input_norm", f"{path}.norm", width)
    tensors += module("mm.patch_merger", f"{path}.patch_merger.merging_layer", width, width * merged**2)
    tensors += module("mm.1", f"{path}.linear_1", hidden, width, bias=bias)
    tensors += module("mm.2", f"{path}.linear_2", hidden, hidden, bias=bias)
    keys = sizes.keys(vision.size("image_size"), EPSILON, vision["hidden_act"])
    return Layout(keys | {"vision.spatial_merge_size": merged}, tensors)


MISTRAL3 = Projector(
    "pixtral",
    _layout,
    {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 1024,
        "patch_size": 16,
        "hidden_act": "gelu",
    },
    defaults={"spatial_merge_size": 2},
    mean=CLIP_MEAN,
    deviation=CLIP_DEVIATION,
    token_rows={"v.token_embd.img_break": "[IMG_BREAK]"},
    in_ollama=True,
)
