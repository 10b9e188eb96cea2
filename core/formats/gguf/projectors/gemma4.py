"""Gemma 4's vision tower. Its tower for sound is left out."""

from bitlathe.core.architecture.description import Config
from bitlathe.core.formats.gguf.families.keys import number
from bitlathe.core.formats.gguf.projectors.projector import (
    CHANNELS,
    PATCHES,
    POSITIONS,
    Layout,
    Projector,
    Sizes,
    TowerTensor,
    module,
    require,
    require_rope,
)

_PATH = "model.vision_tower"
_NORMS = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
UNUSED_SIZE = 224  # llama.cpp requires the key


def _block(vision: Config, sizes: Sizes, index: int) -> list[TowerTensor]:
    block, source = f"v.blk.{index}", f"{_PATH}.encoder.layers.{index}"
    width, inner = sizes.width, sizes.mlp_width
    linears = {
        "attn_q": ("self_attn.q_proj", width, width),
        "attn_k": ("self_attn.k_proj", width, width),
        "attn_v": ("self_attn.v_proj", width, width),
        "attn_out": ("self_attn.o_proj", width, width),
        "ffn_gate": ("mlp.gate_proj", inner, width),
        "ffn_up": ("mlp.up_proj", inner, width),
        "ffn_down": ("mlp.down_proj", width, inner),
    }
    tensors = []
    for name, ours in _NORMS.items():
        tensors += module(f"{block}.{name}", f"{source}.{ours}", width)
    for each in "qk":
        tensors += module(f"{block}.attn_{each}_norm", f"{source}.self_attn.{each}_norm", width // sizes.heads)
    for name, (ours, rows, columns) in linears.items():
        tensors += module(f"{block}.{name}", f"{source}.{ours}.linear", rows, columns)
        if vision.get("use_clipped_linears"):
            tensors += [TowerTensor(f"{block}.{name}.{bound}", f"{source}.{ours}.{bound}", ()) for bound in _BOUNDS]
    return tensors


def _layout(_config: Config, vision: Config, hidden: int) -> Layout:
    sizes = Sizes.of(vision)
    width, embedder = sizes.width, f"{_PATH}.patch_embedder"
    require(vision, num_key_value_heads=sizes.heads, head_dim=width // sizes.heads)
    require_rope(vision, 100.0)
    table = 2, vision.size("position_embedding_size"), width  # for columns, and for rows
    tensors = module(PATCHES, f"{embedder}.input_proj", width, CHANNELS * sizes.patch**2, channels_last=True)
    tensors.append(TowerTensor(POSITIONS, f"{embedder}.position_embedding_table", table))
    for index in range(sizes.blocks):
        tensors += _block(vision, sizes, index)
    if vision.get("standardize"):
        tensors += [TowerTensor(f"v.{name}", f"{_PATH}.{name}", (width,)) for name in ("std_bias", "std_scale")]
    tensors += module("mm.input_projection", "model.embed_vision.embedding_projection", hidden, width)
    keys = sizes.keys(UNUSED_SIZE, number(vision, "rms_norm_eps"), vision["hidden_activation"])
    return Layout(keys | {"vision.projector.scale_factor": vision.size("pooling_kernel_size")}, tensors)


GEMMA4 = Projector(
    "gemma4v",
    _layout,
    {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "pooling_kernel_size": 3,
        "patch_size": 16,
        "position_embedding_size": 10240,
    },
    mean=(0.0, 0.0, 0.0),
    deviation=(1.0, 1.0, 1.0),
    normalizes=False,
    unused=("audio_tower.", "embed_audio."),
    difference=(
        "it normalizes a picture's tokens after their projection, not before, and lets them attend to later ones "
        "in every block"
    ),
)
