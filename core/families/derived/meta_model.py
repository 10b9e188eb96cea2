"""transformers' model of any family at its true sizes, with real buffers but no memory behind its parameters."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

from bitlathe.core.errors import Refused
from bitlathe.core.families import overrides

LARGE = 1 << 25  # elements; no buffer is this large
SCAN_CHUNK = 64  # a state-space scan gives the same in any chunks, and its memory goes with their square
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn)
_UNREAD = ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation", "return_dict")


class UnknownFamily(Refused):
    """transformers has no language model of that type."""


class Joined(nn.ModuleList):
    """Stands for a linear that the publisher stores as several."""

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([part(tokens) for part in self], -1)


class _LargeOnMeta(TorchFunctionMode):
    """accelerate allocates a parameter before it moves it, and stacked experts can exceed the machine's memory."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and args and math.prod(args[0] if isinstance(args[0], Sequence) else args) >= LARGE:
            kwargs["device"] = "meta"
        return func(*args, **kwargs)


def read_config(document: Mapping[str, Any], scan_chunk: int = SCAN_CHUNK) -> Any:
    model_type = overrides.CLASS_OF.get(str(document.get("model_type")), str(document.get("model_type")))
    if model_type not in _classes():
        raise UnknownFamily(
            f"The model family {model_type!r} (model_type in config.json) is not supported: transformers "
            f"{transformers.__version__} has no language model of that type. Upgrade transformers, or choose another."
        )
    config = transformers.AutoConfig.for_model(**_cleaned(document) | {"model_type": model_type})
    text = config.get_text_config(decoder=True)
    for key in vars(text).keys() & {"chunk_size", "mamba_chunk_size"}:
        setattr(text, key, min(getattr(text, key), scan_chunk))
    for key in vars(text).keys() & {"output_router_logits", "output_hidden_states", "output_attentions"}:
        setattr(text, key, False)  # fine-tuning leaves them on
    if model_type in overrides.UNMASKED_BOTH_WAYS:
        text.use_bidirectional_attention = False  # a prompt with pictures brings its own mask
    return config


def meta_model(config: Any) -> Any:
    text = config.get_text_config(decoder=True)
    name = _classes()[config.model_type]
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or transformers may download code and run it
    capped = getattr(text, "attn_logit_softcapping", None)  # which SDPA would pass over
    with torch.device("cpu"), _LargeOnMeta(), init_empty_weights(include_buffers=False), no_init_weights():
        model = getattr(transformers, name)._from_config(
            config, dtype=torch.float32, attn_implementation="eager" if capped else None, experts_implementation="eager"
        )
    for module in model.modules():
        if forward := overrides.FORWARDS.get(type(module).__name__):
            module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})
    return model.eval().requires_grad_(False)


def float32_names(model: Any) -> re.Pattern[str]:
    """Matches the tensors that transformers holds in float32, whatever the model's dtype."""
    return re.compile("|".join(sorted(model._keep_in_fp32_modules_strict or ())) or "$^")


def join(block: nn.Module, path: str, rows: Sequence[int]) -> None:
    """Put a linear for each run of `rows` in the place of one."""
    whole: Any = block.get_submodule(path)
    parts = (nn.Linear(whole.in_features, count, whole.bias is not None, device="meta") for count in rows)
    block.set_submodule(path, Joined(parts))


def _classes() -> dict[str, str]:
    return {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }


def _cleaned(value: Any) -> Any:
    """A copy without the keys that choose code, and with transformers' spelling of infinity read."""
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if not isinstance(value, Mapping):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _cleaned(each) for key, each in value.items() if key not in _UNREAD}
