"""A small model for each GGUF family, and for each kind of rope scaling and of routing. Needs tests/families too.

Windows and original contexts are short, so that a text of LENGTH tokens goes well beyond both.
"""

import json
from functools import partial

from small import TODAY, VARIANTS, write_model
from tiny import tiny_model

LENGTH = 160
ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + pair / 24 for pair in range(24)],
    "long_factor": [1.0 + pair for pair in range(24)],
}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5}
GEMMA4 = {"head_dim": 64, "global_head_dim": 128, "sliding_window": 16}
QWEN3_5 = {"head_dim": 128, "linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 8}
MAMBA = {"mamba_num_heads": 8, "ssm_state_size": 32, "head_dim": 64}


def _written(family, **changes):
    return lambda folder: tiny_model(folder, family, **changes)


def _derived(name, **changes):
    return partial(write_model, TODAY.get(name, name), changes=VARIANTS.get(name, {}) | changes, store=None)


def _nemotron(pattern, **changes):
    def write(folder):
        _derived("nemotron-h", hybrid_override_pattern=pattern, **MAMBA, **changes)(folder)
        config = json.loads((folder / "config.json").read_text())  # which has the usual small model's pattern
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write


def _deepseek_yarn(multiplier):
    return YARN | {"mscale": multiplier, "mscale_all_dim": multiplier}


MODELS = {
    "llama": _written("llama", rope_scaling=LLAMA3, rope_theta=5e4, attention_bias=True, mlp_bias=True),
    "mistral": _written("mistral", sliding_window=None, rope_scaling={"type": "linear", "factor": 2.0}),
    "ministral3": _derived(
        "ministral3", rope_parameters=_deepseek_yarn(1.0) | {"rope_theta": 1e5, "llama_4_scaling_beta": 0.5}
    ),
    "qwen2": _written("qwen2", rope_scaling=YARN, torch_dtype="float16"),
    "qwen3": _written("qwen3", head_dim=128, rope_scaling=YARN | {"attention_factor": 1.4}),
    "olmo2": _derived("olmo2"),
    "phi3": _written("phi3", rope_scaling=LONGROPE, partial_rotary_factor=0.75, **ORIGINAL),
    "phi3-short": _written(
        "phi3", rope_scaling=LONGROPE, partial_rotary_factor=0.75, original_max_position_embeddings=256
    ),
    "gemma3": _written("gemma3", rope_scaling={"rope_type": "linear", "factor": 8.0}),
    "gemma4-moe": _derived("gemma4-moe", **GEMMA4),
    "gemma4-edge": _derived("gemma4-edge", **GEMMA4),
    "gemma4-unified": _derived("gemma4_unified", **GEMMA4),
    "qwen3-moe": _written("qwen3_moe", moe_intermediate_size=256),
    "qwen3-vl-moe": _derived("qwen3-vl-moe", moe_intermediate_size=256),
    "granite-moe": _written("granitemoe"),
    "glm4-moe": _written("glm4_moe", **GROUPS),
    "deepseek-v2": _written("deepseek_v2_lite", rope_scaling=_deepseek_yarn(0.707), num_nextn_predict_layers=0),
    "deepseek-v3": _written("deepseek_v3", rope_scaling=_deepseek_yarn(1.0), num_nextn_predict_layers=1, **GROUPS),
    "glm-4.7-flash": _derived("glm-4.7-flash", kv_lora_rank=256, qk_nope_head_dim=96, v_head_dim=64),
    "qwen3.5": _derived("qwen3.5", **QWEN3_5),
    "qwen3.5-moe": _derived("qwen3.5-moe", **QWEN3_5),
    "nemotron-h": _nemotron("M-*"),
    "nemotron-h-moe": _nemotron("ME*", routed_scaling_factor=2.5),
    "lfm2": _derived("lfm2"),
    "lfm2-moe": _derived("lfm2_moe"),
}


def gguf_model(name, folder):
    return MODELS[name](folder)
