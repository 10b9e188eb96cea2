"""The towers of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import math
from dataclasses import replace

from bitlathe.core.architecture.description import Config
from bitlathe.core.formats.gguf.families.vision import DEEPSTACK
from bitlathe.core.formats.gguf.projectors.projector import (
    CHANNELS,
    CLIP_DEVIATION,
    CLIP_MEAN,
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
    require_rope,
)

EPSILON = 1e-6  # no config gives it
FRAMES, MERGED, WINDOW = 2, 2, 112
UNUSED_SIZE = 560  # llama.cpp requires the key


def _sizes(vision: Config, width: int, mlp_width: int) -> Sizes:
    require(vision, temporal_patch_size=FRAMES, spatial_merge_size=MERGED)
    require_rope(vision, 1e4)
    return Sizes(vision.size("depth"), width, mlp_width, vision.size("num_heads"), vision.size("patch_size"))


def _keys(vision: Config, sizes: Sizes, image_size: int = UNUSED_SIZE) -> Keys:
    return sizes.keys(image_size, EPSILON, vision["hidden_act"]) | {"vision.spatial_merge_size": MERGED}


def _kernels(sizes: Sizes, path: str) -> list[TowerTensor]:
    """A picture is a video of two equal frames. llama.cpp convolves it with each frame's kernel."""
    source, shape = f"{path}.patch_embed.proj.weight", (sizes.width, CHANNELS, FRAMES, sizes.patch, sizes.patch)
    names = (f"{PATCHES}.weight", f"{PATCHES}.weight.1")
    return [TowerTensor(name, source, shape, frame=frame) for frame, name in enumerate(names)]


def _qwen2_tensors(sizes: Sizes, hidden: int, *, gated: bool) -> list[TowerTensor]:
    """`gated`: Qwen2.5-VL, whose norms also have no bias."""
    width, joined = sizes.width, sizes.width * MERGED**2
    sizes.require_unequal_widths()
    inward = {"ffn_gate": "gate_proj", "ffn_up": "up_proj"} if gated else {"ffn_up": "fc1"}
    outward = "down_proj" if gated else "fc2"
    tensors = _kernels(sizes, "visual")
    for index in range(sizes.blocks):
        block, source = f"v.blk.{index}", f"visual.blocks.{index}"
        for part, name in enumerate(("attn_q", "attn_k", "attn_v")):
            rows = tuple(range(part * width, (part + 1) * width))
            tensors += module(f"{block}.{name}", f"{source}.attn.qkv", 3 * width, width, bias=True, rows=rows)
        tensors += module(f"{block}.attn_out", f"{source}.attn.proj", width, width, bias=True)
        tensors += module(f"{block}.ln1", f"{source}.norm1", width, bias=not gated)
        tensors += module(f"{block}.ln2", f"{source}.norm2", width, bias=not gated)
        for name, ours in inward.items():
            tensors += module(f"{block}.{name}", f"{source}.mlp.{ours}", sizes.mlp_width, width, bias=True)
        tensors += module(f"{block}.ffn_down", f"{source}.mlp.{outward}", width, sizes.mlp_width, bias=True)
    tensors += module("v.post_ln", "visual.merger.ln_q", width, bias=not gated)
    tensors += module("mm.0", "visual.merger.mlp.0", joined, joined, bias=True)
    return tensors + module("mm.2", "visual.merger.mlp.2", hidden, joined, bias=True)


def _qwen2(_config: Config, vision: Config, hidden: int) -> Layout:
    width = vision.size("embed_dim")
    sizes = _sizes(vision, width, width * vision.size("mlp_ratio"))
    return Layout(_keys(vision, sizes), _qwen2_tensors(sizes, hidden, gated=False))


def _qwen2_5(_config: Config, vision: Config, hidden: int) -> Layout:
    require(vision, window_size=WINDOW)
    sizes = _sizes(vision, vision.size("hidden_size"), vision.size("intermediate_size"))
    whole = _block_numbers(vision, "fullatt_block_indexes", sizes)
    period = whole[0] + 1 if whole else sizes.blocks + 1
    if period == 1 or whole != list(range(period - 1, sizes.blocks, period)):
        raise lacking("no windows, or windows in an irregular order")
    return Layout(_keys(vision, sizes) | {"vision.n_wa_pattern": period}, _qwen2_tensors(sizes, hidden, gated=True))


def _block_numbers(vision: Config, key: str, sizes: Sizes) -> list[int]:
    listed = vision.get(key) or []
    vision.check(isinstance(listed, list | tuple), f"{key} is not a list")
    return [index for index in range(sizes.blocks) if index in listed]


def _qwen3(_config: Config, vision: Config, hidden: int) -> Layout:
    sizes, path = _sizes(vision, vision.size("hidden_size"), vision.size("intermediate_size")), "model.visual"
    width, joined, positions = sizes.width, sizes.width * MERGED**2, vision.size("num_position_embeddings")

    def merger(source: str, norm: str, first: str, second: str, norm_width: int) -> list[TowerTensor]:
        return [
            *module(norm, f"{source}.norm", norm_width, bias=True),
            *module(first, f"{source}.linear_fc1", joined, joined, bias=True),
            *module(second, f"{source}.linear_fc2", hidden, joined, bias=True),
        ]

    tensors = _kernels(sizes, path)
    tensors.append(TowerTensor(f"{PATCHES}.bias", f"{path}.patch_embed.proj.bias", (width,)))
    tensors.append(TowerTensor(POSITIONS, f"{path}.pos_embed.weight", (positions, width), multiplied=False))
    for index in range(sizes.blocks):
        block, source = f"v.blk.{index}", f"{path}.blocks.{index}"
        tensors += module(f"{block}.ln1", f"{source}.norm1", width, bias=True)
        tensors += module(f"{block}.attn_qkv", f"{source}.attn.qkv", 3 * width, width, bias=True)
        tensors += module(f"{block}.attn_out", f"{source}.attn.proj", width, width, bias=True)
        tensors += module(f"{block}.ln2", f"{source}.norm2", width, bias=True)
        tensors += module(f"{block}.ffn_up", f"{source}.mlp.linear_fc1", sizes.mlp_width, width, bias=True)
        tensors += module(f"{block}.ffn_down", f"{source}.mlp.linear_fc2", width, sizes.mlp_width, bias=True)
    tensors += merger(f"{path}.merger", "v.post_ln", "mm.0", "mm.2", width)
    # These blocks' outputs are projected too, and added to those of the language model's first blocks.
    deep = _block_numbers(vision, "deepstack_visual_indexes", sizes)
    if deep != list(vision.get("deepstack_visual_indexes") or ()):
        raise lacking("deepstack_visual_indexes that are not its blocks in order")
    for place, index in enumerate(deep):
        name = f"v.deepstack.{index}"
        tensors += merger(f"{path}.deepstack_merger_list.{place}", f"{name}.norm", f"{name}.fc1", f"{name}.fc2", joined)
    keys = _keys(vision, sizes, math.isqrt(positions) * sizes.patch)
    return Layout(keys | {"vision.is_deepstack_layers": [index in deep for index in range(sizes.blocks)]}, tensors)


def _qwen3_5(config: Config, vision: Config, hidden: int) -> Layout:
    """It has no deepstack, whatever its config says."""
    return _qwen3(config, Config({**vision, "deepstack_visual_indexes": []}), hidden)


_EARLY = {"depth": 32, "num_heads": 16, "patch_size": 14}
_LATE = {"depth": 27, "num_heads": 16, "patch_size": 16, "hidden_size": 1152, "intermediate_size": 4304}
QWEN2_VL = Projector(
    "qwen2vl_merger",
    _qwen2,
    _EARLY | {"embed_dim": 1280, "mlp_ratio": 4, "hidden_act": "quick_gelu"},
    mean=CLIP_MEAN,
    deviation=CLIP_DEVIATION,
)
QWEN2_5_VL = replace(
    QWEN2_VL,
    kind="qwen2.5vl_merger",
    layout=_qwen2_5,
    vision_defaults=_EARLY
    | {"hidden_size": 3584, "intermediate_size": 3420, "hidden_act": "silu", "fullatt_block_indexes": (7, 15, 23, 31)},
)
QWEN3_VL = replace(
    QWEN2_VL,
    kind="qwen3vl_merger",
    layout=_qwen3,
    vision_defaults=_LATE
    | {"hidden_act": "gelu_pytorch_tanh", "num_position_embeddings": 2304, "deepstack_visual_indexes": DEEPSTACK},
    difference="it resizes the tower's table of positions without aligning the corners",
)
QWEN3_5 = replace(QWEN3_VL, layout=_qwen3_5)
