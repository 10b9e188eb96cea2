"""Small random checkpoints of any model type, in their publishers' layouts. Needs tests/support on the path."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from small_configs import small_config
from small_layouts import ARCHITECTURES, as_published
from small_storage import block_fp8, mxfp4_experts
from tiny import write_processor
from tiny_tokenizers import write_tokenizer
from transformers.models.auto import modeling_auto

CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
ALIASES = {"kimi_k2": "deepseek_v3"}  # published types that transformers knows by another's class
CLASSES |= {alias: CLASSES[model_type] for alias, model_type in ALIASES.items()}
# The twenty most wanted families, in order. The first two have two types each.
TWENTY = (
    *("qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_unified", "glm_moe_dsa", "qwen3_vl_moe", "qwen4_exp", "deepseek_v4"),
    *("kimi_k25", "qwen3_next", "nemotron_h", "llama4", "glm5_next", "minimax_m2", "glm4_moe_lite", "muse_glimmer"),
    *("deepseek_v32", "mistral3", "gpt_oss", "hy_v3", "granitemoehybrid", "minimax_m3_vl"),
)
TODAY = {
    "qwen3.5": "qwen3_5",
    "qwen3.5-moe": "qwen3_5_moe",
    "gemma4-moe": "gemma4",
    "gemma4-edge": "gemma4",
    "glm-5": "glm_moe_dsa",
    "deepseek-v4": "deepseek_v4",
    "kimi-k2.5": "kimi_k25",
    "minimax-m2": "minimax_m2",
    "nemotron-h": "nemotron_h",
    "qwen3-next": "qwen3_next",
    "gpt-oss": "gpt_oss",
    "qwen3-vl-moe": "qwen3_vl_moe",
    "glm-4.7-flash": "glm4_moe_lite",
    "muse-glimmer": "muse_glimmer",
    "llama4": "llama4",
    "ministral3": "mistral3",
    "granite4": "granitemoehybrid",
}
VARIANTS = {
    "granite4": {"mamba_n_groups": 1},
    "gemma4-moe": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
    "gemma4-edge": {
        "enable_moe_block": False,
        "num_experts": None,
        "top_k_experts": None,
        "moe_intermediate_size": None,
        "attention_k_eq_v": False,
        "num_global_key_value_heads": None,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}
STORAGE = {"gpt-oss": mxfp4_experts, "minimax-m2": block_fp8}


def small_model(model_type, folder):
    """The folder, holding a bfloat16 checkpoint with every kind of block that the type has."""
    return write_model(model_type, folder, {}, None)


def today(name, folder):
    """The folder, holding one of TODAY as it is published: two of them are stored quantized."""
    return write_model(TODAY[name], folder, VARIANTS.get(name, {}), STORAGE.get(name))


def model_class(model_type):
    return getattr(transformers, CLASSES[model_type])


def architecture(model_type):
    """The name by which vLLM finds its class."""
    return ARCHITECTURES.get(model_type, CLASSES[model_type])


def write_model(model_type, folder, changes, store, outer=None):
    """`changes` are to the language model's config, and `outer` to a vision-language model's own."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        config = small_config(ALIASES.get(model_type, model_type), **changes)
        outer = dict(outer or {})
        if tower := outer.pop("vision_config", None):
            config.vision_config.update(tower)
        config.update(outer)
        model = model_class(model_type)._from_config(config)
        _roughen(model)
        model.save_pretrained(folder)
        weights, settings = folder / "model.safetensors", folder / "config.json"
        tensors, config = load_file(weights), json.loads(settings.read_text())
        config |= {"model_type": model_type} if model_type in ALIASES else {}
        as_published(model, tensors, config)
        if store:
            store(tensors, config)
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(tensors, weights, {"format": "pt"})
    settings.write_text(json.dumps(config, indent=2))
    write_tokenizer(folder, model_type)
    write_processor(folder, config)
    return folder


def _roughen(model):
    """Fresh weights are too regular: a scale folded wrongly, or a tensor misplaced, would not show."""
    stored = model.state_dict(keep_vars=True)  # not the rotary frequencies, which must stay in float32
    for name, weight in stored.items():
        owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
        if name.endswith("tid2eid"):  # DeepSeek-V4 routes its first blocks by token id
            weight.copy_(torch.rand(len(weight), model.config.n_routed_experts).argsort()[:, : weight.shape[1]])
        elif not weight.is_floating_point():
            continue
        elif "Norm" in owner and name.endswith("weight"):  # one that starts at zero multiplies by 1 + weight
            weight.copy_((torch.randn_like(weight) * 0.6).exp() - float(not weight.any()))
        elif re.search(r"(?<!dt_)bias$|\.(gate|router)\.weight$|sinks$", name):
            weight.normal_(std=0.1)
        elif weight.ndim > 1 and not weight.any():
            weight.normal_(std=0.04)
    for weight in stored.values():
        if weight.is_floating_point():
            weight.data = weight.data.bfloat16()
