"""transformers' model for an architecture, with no memory behind its parameters."""

from copy import deepcopy
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.errors import Refused
from bitlathe.core.network.attention import SDPA
from bitlathe.core.network.baichuan import llama_to_baichuan


def build_skeleton(architecture: Architecture, device: torch.device) -> Any:
    """The language model alone: parameters on the meta device, but real buffers such as rotary frequencies."""
    ignored = ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation", "return_dict")
    settings = {key: deepcopy(value) for key, value in architecture.config.items() if key not in ignored}
    # Fine-tuning leaves these switched on, and they would hook the blocks and keep their outputs.
    settings |= dict.fromkeys(("output_router_logits", "output_hidden_states", "output_attentions"), False)
    is_baichuan = architecture.model_type == "baichuan"
    try:
        config = transformers.AutoConfig.for_model(**settings | ({"model_type": "llama"} if is_baichuan else {}))
        with torch.device("meta"):
            model = _build(config)
        # accelerate keeps buffers real, but allocates each parameter before it moves it to the meta device. One
        # block's stacked experts can be larger than the machine's memory, so it builds only what is outside the blocks.
        blockless = deepcopy(config)
        blockless.num_hidden_layers = 0
        with torch.device("cpu"), init_empty_weights(include_buffers=False):
            buffers = dict(_build(blockless).named_buffers())
    except Exception as error:  # transformers raises many kinds for a config that it dislikes
        raise Refused(
            f"transformers cannot build this {architecture.family.title} model from its config.json: {error}. "
            "Restore the model's original config.json, or upgrade transformers."
        ) from error
    for name, buffer in buffers.items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, buffer.to(device))
    if is_baichuan:
        llama_to_baichuan(model)
    return model.eval()


def put_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    """In the place of a parameter or a buffer."""
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    is_parameter = isinstance(getattr(owner, leaf), nn.Parameter)
    setattr(owner, leaf, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def _build(config: Any) -> Any:
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else SDPA  # SDPA cannot cap scores
    return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False, attn_implementation=attention)
