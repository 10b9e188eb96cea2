"""A small model for each kind of projector file, and a picture that neither side resizes. Needs tests/families too."""

import json
import math
import zlib
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np
import torch
from gguf_models import GEMMA4, QWEN3_5
from PIL import Image
from small import VARIANTS, write_model
from small_overrides import OVERRIDES

# llama.cpp looks these up by their text. Other marks may be spelt out in bytes.
TOKENS = {"<fake_token_around_image>": 480, "<global-img>": 481, "[IMG_BREAK]": 482, "ĊĊ": 483}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
_TWO_BLOCKS = {"num_hidden_layers": 2}
_SIGLIP = _TWO_BLOCKS | {"image_size": 64, "patch_size": 16}
_QWEN = {"depth": 2}
_WINDOW = {"sliding_window": 512}  # longer than any picture, as in real models


@dataclass(frozen=True)
class Seeing:
    model_type: str
    picture: tuple[int, int]  # its width and height
    processor: str
    images: dict  # that processor's settings
    vision: dict
    text: dict = field(default_factory=dict)


def _smolvlm(model_type, picture, **images):
    images |= {"size": {"longest_edge": max(picture)}, "max_image_size": {"longest_edge": 64}}
    return Seeing(model_type, picture, "Idefics3", COLOURS | images, _SIGLIP)


def _qwen(model_type, picture, patch_size, text=None, **vision):
    rope = OVERRIDES[f"{model_type}_text"]["rope_parameters"] | {"rope_theta": 100.0}  # so that every axis turns
    text = {"rope_parameters": rope} | (text or {})
    return Seeing(model_type, picture, "Qwen2VL", COLOURS | {"patch_size": patch_size}, _QWEN | vision, text)


def _gemma4(variant, **vision):
    text = VARIANTS[variant] | GEMMA4 | _WINDOW
    return Seeing("gemma4", (480, 336), "Gemma4", {"max_soft_tokens": 70}, _TWO_BLOCKS | vision, text)


# A table of 8 by 8 positions fits a picture of 128 by 128. llama.cpp 9222 would resize it in its own way.
_WHOLE_TABLE = 128, 128
MODELS = {
    "smolvlm": _smolvlm("smolvlm", (64, 64), do_image_splitting=False),
    "idefics3-tiled": _smolvlm("idefics3", (128, 128)),
    "gemma3": Seeing("gemma3", (64, 64), "Gemma3", COLOURS | {"size": {"height": 64, "width": 64}}, _SIGLIP, _WINDOW),
    # LFM2-VL's own processor needs torchvision. For one tile, SigLIP 2's does the same.
    "lfm2-vl": Seeing("lfm2_vl", (320, 256), "Siglip2", COLOURS | {"max_num_patches": 320}, _TWO_BLOCKS),
    "mistral3": Seeing(
        "mistral3",
        (112, 84),
        "Pixtral",
        COLOURS | {"patch_size": 14},
        _TWO_BLOCKS | {"patch_size": 14, "hidden_act": "silu"},
    ),
    "gemma4-moe": _gemma4("gemma4-moe", standardize=True),
    "gemma4-edge": _gemma4("gemma4-edge", use_clipped_linears=True),
    "qwen2-vl": _qwen("qwen2_vl", (112, 84), 14, hidden_size=256),
    "qwen2.5-vl": _qwen("qwen2_5_vl", (168, 140), 14, fullatt_block_indexes=[1]),  # larger than a window
    "qwen3-vl": _qwen("qwen3_vl", _WHOLE_TABLE, 16, depth=3, deepstack_visual_indexes=[1]),
    "qwen3-vl-moe": _qwen("qwen3_vl_moe", _WHOLE_TABLE, 16, {"moe_intermediate_size": 256}),
    "qwen3.5": _qwen("qwen3_5", _WHOLE_TABLE, 16, QWEN3_5),
    "qwen3.5-moe": _qwen("qwen3_5_moe", _WHOLE_TABLE, 16, QWEN3_5),
}


def projector_model(name, folder):
    model = MODELS[name]
    usual = OVERRIDES.get(model.model_type, {})
    outer = usual | {"vision_config": usual.get("vision_config", {}) | model.vision}
    outer |= {"mm_tokens_per_image": 4} if model.model_type == "gemma3" else {}
    with patch.dict(OVERRIDES, {model.model_type: outer}):
        write_model(model.model_type, folder, model.text, _sharpen)
    settings = {"image_processor_type": f"{model.processor}ImageProcessor"} | model.images
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    _add_tokens(folder / "tokenizer.json")
    colours = np.random.default_rng(0).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    picture = Image.fromarray(colours).resize(model.picture)
    if "tiled" not in name:  # whose overview is resized, which only a smooth picture bears
        noise = np.random.default_rng(1).integers(0, 256, (*model.picture[::-1], 3), dtype=np.uint8)
        picture = Image.blend(picture, Image.fromarray(noise), 0.5)
    picture.save(folder.with_suffix(".png"))
    return folder


def _sharpen(tensors, config):
    """With fresh weights attention is nearly even, so a wrong position would not show."""
    for name, tensor in tensors.items():
        noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        is_tower = any(part in name for part in ("vis", "projector", "connector"))
        if name.endswith(("_min", "_max")):
            # Linears with one input have the same bounds on it. llama.cpp relies on that, as it clamps in place.
            noise = (1.5 + noise.abs() * ("output" in name)) * (1 if name.endswith("max") else -1)
        elif name.endswith(("std_bias", "std_scale")) or (is_tower and "pos" in name and tensor.ndim > 1):
            noise = noise * 0.5
        elif tensor.ndim > 1 and (is_tower or name.endswith(("q_proj.weight", "k_proj.weight"))):
            noise = noise / math.sqrt(tensor[0].numel())
        elif config["model_type"] == "gemma4" and name.endswith(("q_norm.weight", "k_norm.weight")):
            noise = 0.4 + 0.1 * noise  # it does not scale their product
        else:
            continue
        tensors[name] = noise.to(tensor.dtype)


def _add_tokens(path):
    """Each takes the place of a word."""
    document = json.loads(path.read_text(encoding="utf-8"))
    words = {word: number for word, number in document["model"]["vocab"].items() if number not in TOKENS.values()}
    document["model"]["vocab"] = words | TOKENS
    like = document["added_tokens"][0]
    marks = {token: number for token, number in TOKENS.items() if token.isascii()}
    document["added_tokens"] += [like | {"id": number, "content": token} for token, number in marks.items()]
    path.write_text(json.dumps(document), encoding="utf-8")
