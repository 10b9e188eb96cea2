"""The towers that can be written, by the checkpoint's own `model_type`."""

from collections.abc import Mapping
from typing import Any

from bitlathe.core.architecture.description import Config
from bitlathe.core.architecture.model import Shapes
from bitlathe.core.formats.gguf.families.family import NotCovered
from bitlathe.core.formats.gguf.families.keys import number
from bitlathe.core.formats.gguf.projectors import gemma4, pixtral, qwen, siglip
from bitlathe.core.formats.gguf.projectors.projector import CHANNELS, Keys, Layout, Projector, plain_name, require

PROJECTORS: dict[str, Projector] = {
    "idefics3": siglip.SMOLVLM,
    "smolvlm": siglip.SMOLVLM,
    "gemma3": siglip.GEMMA3,
    "lfm2_vl": siglip.LFM2_VL,
    "mistral3": pixtral.MISTRAL3,
    "gemma4": gemma4.GEMMA4,
    "qwen2_vl": qwen.QWEN2_VL,
    "qwen2_5_vl": qwen.QWEN2_5_VL,
    "qwen3_vl": qwen.QWEN3_VL,
    "qwen3_vl_moe": qwen.QWEN3_VL,
    "qwen3_5": qwen.QWEN3_5,
    "qwen3_5_moe": qwen.QWEN3_5,
}
WHITE = 255


def projector_of(document: Mapping[str, Any]) -> Projector:
    """`document` is the whole config.json."""
    projector = PROJECTORS.get(str(document.get("model_type")))
    if projector is None or not isinstance(document.get("vision_config"), dict):
        raise NotCovered("bitlathe writes no projector file for its kind of tower.")
    return projector


def layout_of(document: Mapping[str, Any], hidden: int) -> Layout:
    """For a language model of this width. The keys lack those of `processor_keys`."""
    projector = projector_of(document)
    vision = Config({**projector.vision_defaults, **document["vision_config"]})
    require(vision, num_channels=CHANNELS, in_channels=CHANNELS)
    layout = projector.layout(Config({**projector.defaults, **document}), vision, hidden)
    keys: Keys = {"has_vision_encoder": True, "projector_type": projector.kind, "vision.projection_dim": hidden}
    return Layout(keys | layout.keys, layout.tensors)


def check_source(projector: Projector, layout: Layout, stored: Shapes) -> None:
    """Refuse a source whose towers' tensors, `stored`, are not just those of the layout."""
    found = {plain_name(name): shape for name, shape in stored.items()}
    wanted = {plain_name(tensor.source): tensor.source_shape for tensor in layout.tensors}
    for name, shape in wanted.items():
        if name not in found:
            raise NotCovered(f"The weights lack {name}.")
        if found[name] != shape:
            raise NotCovered(f"{name} is {list(found[name])}, but config.json implies {list(shape)}.")
    for name in found:
        if name not in wanted and not name.startswith(projector.unused):
            raise NotCovered(f"llama.cpp has no place for {name}.")


def processor_keys(projector: Projector, settings: Mapping[str, Any]) -> Keys:
    """From an image processor's settings. llama.cpp always divides a pixel by 255 first."""
    scale = WHITE * number(settings, "rescale_factor", 1 / WHITE) if settings.get("do_rescale", True) else WHITE
    mean, deviation = [0.0] * CHANNELS, [1.0] * CHANNELS
    if settings.get("do_normalize", projector.normalizes):
        mean = _by_channel(settings, "image_mean", projector.mean)
        deviation = _by_channel(settings, "image_std", projector.deviation)
    if not scale or not all(deviation):
        raise NotCovered("Its image processor has a rescale_factor or an image_std of 0.")
    keys: Keys = {
        "vision.image_mean": [each / scale for each in mean],
        "vision.image_std": [each / scale for each in deviation],
    }
    return keys | (projector.processor_keys(Config(settings)) if projector.processor_keys else {})


def _by_channel(settings: Mapping[str, Any], key: str, default: tuple[float, ...]) -> list[float]:
    values = default if settings.get(key) is None else settings[key]
    listed = values if isinstance(values, list | tuple) else [values] * CHANNELS
    if len(listed) != CHANNELS or not all(type(each) in (int, float) and abs(each) <= WHITE for each in listed):
        raise NotCovered(f"Its image processor's {key} is not {CHANNELS} numbers.")
    return [float(each) for each in listed]
