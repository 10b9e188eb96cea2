"""transformers' model for an architecture, with no memory behind its parameters."""

from copy import deepcopy
from typing import Any

import torch
import transformers

from bitlathe.core.errors import Refused
from bitlathe.core.models.architecture import Architecture
from bitlathe.core.models.attention import SDPA
from bitlathe.core.models.baichuan import llama_to_baichuan


def build_skeleton(architecture: Architecture, device: torch.device) -> Any:
    """The language model alone: parameters on the meta device, but real buffers such as rotary frequencies."""
    ignored = ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation", "return_dict")
    settings = {key: deepcopy(value) for key, value in architecture.config.items() if key not in ignored}
    # Fine-tuning leaves these switched on, and they would hook the blocks and keep their outputs.
    settings |= dict.fromkeys(("output_router_logits", "output_hidden_states", "output_attentions"), False)
    is_baichuan = architecture.model_type == "baichuan"
    try:
        config = transformers.AutoConfig.for_model(**settings | ({"model_type": "llama"} if is_baichuan else {}))
        attention = "eager" if getattr(config, "attn_logit_softcapping", None) else SDPA  # SDPA cannot cap scores
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=False, attn_implementation=attention
            )
    except Exception as error:  # transformers raises many kinds for a config that it dislikes
        raise Refused(
            f"transformers cannot build this {architecture.family.title} model from its config.json: {error}. "
            "Restore the model's original config.json, or upgrade transformers."
        ) from error
    for module in model.model.children():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                module.register_buffer(name, torch.empty_like(buffer, device=device), persistent=False)
            with torch.device("cpu"):  # transformers works the values out on the default device
                model._init_weights(module)
    if is_baichuan:
        llama_to_baichuan(model)
    return model.eval()
