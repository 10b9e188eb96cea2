"""The config.json that makes transformers compute what llama.cpp computes from a GGUF's keys.

This is the inverse of `formats.gguf.families.metadata`, and also reads the files of llama.cpp's own converter.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from bitlathe.core.architecture.description import MAX_SIZE
from bitlathe.core.checkpoint.gguf.keys import Keys
from bitlathe.core.checkpoint.gguf.rope import (
    context_length,
    original_length,
    plain_rope,
    proportional_rope,
    rope_parameters,
)
from bitlathe.core.formats.gguf.families.gemma import USUAL_PERIOD, inferred_query_scalar
from bitlathe.core.formats.gguf.families.keys import SIGMOID
from bitlathe.core.formats.gguf.families.rope import ORIGINAL
from bitlathe.core.formats.gguf.families.tensors import EMBEDDING, HEAD

Document = dict[str, Any]
_EPSILON = "attention.layer_norm_rms_epsilon"


def _base(keys: Keys, model_type: str) -> Document:
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": keys.shape(EMBEDDING)[0],
        "hidden_size": keys.size("embedding_length"),
        "num_hidden_layers": keys.blocks,
        "num_attention_heads": keys.size("attention.head_count"),
        "num_key_value_heads": keys.size("attention.head_count_kv", keys.size("attention.head_count")),
        "max_position_embeddings": context_length(keys),
        "tie_word_embeddings": HEAD not in keys.header.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # defaults may lie beyond the vocabulary
    }


def _head(keys: Keys, key: str = "attention.key_length") -> int:
    heads = keys.size("attention.head_count")
    size = keys.size(key, keys.size("embedding_length") // heads)
    keys.check(heads * size <= keys.largest, "its heads are more than its tensors can hold")
    return size


def _dense(keys: Keys, model_type: str) -> Document:
    return _base(keys, model_type) | {
        "head_dim": _head(keys),
        "intermediate_size": _width(keys),
        "rms_norm_eps": keys.positive(_EPSILON),
        "rope_parameters": rope_parameters(keys, _head(keys)),
        "attention_bias": keys.has("attn_q.bias"),
    }


def _width(keys: Keys) -> int:
    """The tensors say it best: converters write the config's, which some families adjust or do not use."""
    return keys.shape("ffn_down.weight")[1] if keys.has("ffn_down.weight") else _expert_width(keys)


def _expert_width(keys: Keys) -> int:
    return keys.shape("ffn_down_exps.weight", 3)[2]


def _experts(keys: Keys, count_key: str, used_key: str = "num_experts_per_tok") -> Document:
    count = keys.size("expert_count")
    used = keys.size("expert_used_count", most=count)
    return {count_key: count, used_key: used, "moe_intermediate_size": _expert_width(keys)}


def _routing(keys: Keys) -> Document:
    return _experts(keys, "n_routed_experts") | {
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0) or 1.0,
        "norm_topk_prob": bool(keys.get("expert_weights_norm")),
        "n_group": keys.count("expert_group_count") or 1,
        "topk_group": keys.count("expert_group_used_count") or 1,
    }


def _with_shared_experts(keys: Keys) -> Document:
    counts = {"n_shared_experts": "expert_shared_count", "first_k_dense_replace": "leading_dense_block_count"}
    return _routing(keys) | {ours: keys.count(key) for ours, key in counts.items()}


def _llama(keys: Keys) -> Document:
    return _dense(keys, "llama") | {"mlp_bias": keys.has("ffn_down.bias")}


def _mistral3(keys: Keys) -> Document:
    config = _dense(keys, "ministral3")
    temperature = keys.number("attention.temperature_scale", 0.0)
    config["rope_parameters"] |= {"llama_4_scaling_beta": temperature, ORIGINAL: original_length(keys)}
    return config


def _phi3(keys: Keys) -> Document:
    return _dense(keys, "phi3") | {ORIGINAL: original_length(keys)}


def _qwen3_moe(keys: Keys) -> Document:
    return _dense(keys, "qwen3_moe") | _experts(keys, "num_experts") | {"norm_topk_prob": True}


def _granite_moe(keys: Keys) -> Document:
    config = _dense(keys, "granitemoe") | _experts(keys, "num_local_experts")
    return config | {
        "attention_multiplier": keys.number("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0.0) or 1.0,
        "logits_scaling": keys.positive("logit_scale"),
    }


def _glm4_moe(keys: Keys) -> Document:
    config = _dense(keys, "glm4_moe") | _with_shared_experts(keys)
    share = config["rope_parameters"].get("partial_rotary_factor", 1.0)
    return config | {"use_qk_norm": keys.has("attn_q_norm.weight"), "partial_rotary_factor": share}


def _deepseek(keys: Keys) -> Document:
    """GLM-4.7-Flash is DeepSeek-V3 by another name. Its first files lack the key for its gating."""
    is_v3 = keys.get("expert_gating_func") == SIGMOID or keys.has("exp_probs_b.bias")
    config = _base(keys, "deepseek_v3" if is_v3 else "deepseek_v2") | _with_shared_experts(keys)
    suffix = "_mla" if keys.get("attention.key_length_mla") else ""  # older files keep attn_kv_b whole
    rotated = keys.size("rope.dimension_count")
    if not is_v3:
        config["topk_method"] = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
    return config | {
        "num_key_value_heads": config["num_attention_heads"],
        "intermediate_size": _width(keys),
        "rms_norm_eps": keys.positive(_EPSILON),
        "rope_parameters": rope_parameters(keys, rotated),
        "q_lora_rank": keys.count("attention.q_lora_rank") or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": _head(keys, f"attention.key_length{suffix}") - rotated,
        "v_head_dim": _head(keys, f"attention.value_length{suffix}"),
    }


def _gemma(keys: Keys, model_type: str) -> Document:
    window = keys.count("attention.sliding_window", most=MAX_SIZE)
    if isinstance(keys.get("attention.sliding_window_pattern"), list):
        sliding = keys.by_block("attention.sliding_window_pattern")
    else:
        period = keys.size("attention.sliding_window_pattern", USUAL_PERIOD)
        sliding = [(index + 1) % period for index in range(keys.blocks)]
    return _base(keys, model_type) | {
        "intermediate_size": _width(keys),
        "rms_norm_eps": keys.positive(_EPSILON),
        "sliding_window": window or context_length(keys),
        "layer_types": ["sliding_attention" if slides and window else "full_attention" for slides in sliding],
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
        "rope_parameters": {"sliding_attention": plain_rope(keys, "rope.freq_base_swa")},
    }


def _gemma3(keys: Keys) -> Document:
    config, head = _gemma(keys, "gemma3_text"), _head(keys)
    config["rope_parameters"]["full_attention"] = rope_parameters(keys, head)
    scalar = inferred_query_scalar(keys.blocks, config["hidden_size"], config["num_attention_heads"], head)
    return config | {"head_dim": head, "query_pre_attn_scalar": scalar}


def _gemma4(keys: Keys) -> Document:
    config = _gemma(keys, "gemma4_text")
    config["rope_parameters"]["full_attention"] = proportional_rope(keys)
    kv_heads = dict(zip(config["layer_types"], keys.by_block("attention.head_count_kv"), strict=True))
    keys.check(len(kv_heads) == 2, "its blocks are not of both kinds of attention")
    first_full = config["layer_types"].index("full_attention")
    overrides = {"head_dim": _head(keys)}
    if kv_heads["full_attention"] != kv_heads["sliding_attention"]:
        overrides["num_key_value_heads"] = kv_heads["full_attention"]
    full = [index for index, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    if keys.count("expert_count"):
        config |= _experts(keys, "num_experts", "top_k_experts") | {"enable_moe_block": True}
    return config | {
        "head_dim": _head(keys, "attention.key_length_swa"),
        "num_key_value_heads": kv_heads["sliding_attention"],
        "per_layer_config": dict.fromkeys(map(str, full), overrides),
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in keys.header.tensors,
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", most=keys.blocks),
        "use_double_wide_mlp": len(set(keys.by_block("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": config["vocab_size"],
    }


def _qwen35(keys: Keys, model_type: str = "qwen3_5_text") -> Document:
    config = _dense(keys, model_type)
    pairs = keys.size("rope.dimension_count", config["head_dim"]) // 2
    # In text all three axes hold the same position, so any sections will do.
    sections = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3]
    config["rope_parameters"] = {"partial_rotary_factor": 1.0, "mrope_section": sections} | config["rope_parameters"]
    interval, heads = keys.size("full_attention_interval", 4), keys.size("ssm.time_step_rank")
    return config | {
        "layer_types": ["linear_attention" if (n + 1) % interval else "full_attention" for n in range(keys.blocks)],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count", most=heads),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
    }


def _qwen35_moe(keys: Keys) -> Document:
    shared = {"shared_expert_intermediate_size": keys.shape("ffn_down_shexp.weight")[1]}
    return _qwen35(keys, "qwen3_5_moe_text") | _experts(keys, "num_experts") | shared


def _nemotron(keys: Keys) -> Document:
    config = _base(keys, "nemotron_h")
    has_experts = keys.has("ffn_down_exps.weight")
    if has_experts:
        config |= _routing(keys) | {
            "moe_shared_expert_intermediate_size": keys.shape("ffn_down_shexp.weight")[1],
            "moe_latent_size": keys.count("moe_latent_size") or None,
        }
    kinds = []
    for kv_heads, width in zip(*map(keys.by_block, ("attention.head_count_kv", "feed_forward_length")), strict=True):
        mlp = "moe" if has_experts else "mlp"
        kinds.append(mlp if width else "full_attention" if kv_heads else "linear_attention")
    heads = keys.size("ssm.time_step_rank")
    return config | {
        "layers_block_type": kinds,
        "head_dim": _head(keys),
        "intermediate_size": _width(keys),
        "layer_norm_epsilon": keys.positive(_EPSILON),
        "conv_kernel": keys.size("ssm.conv_kernel"),
        "use_conv_bias": keys.has("ssm_conv1d.bias"),
        "ssm_state_size": keys.size("ssm.state_size"),
        "n_groups": keys.size("ssm.group_count"),
        "mamba_num_heads": heads,
        "mamba_head_dim": keys.size("ssm.inner_size") // heads,
    }


def _lfm2(keys: Keys, model_type: str = "lfm2") -> Document:
    return _base(keys, model_type) | {
        "layer_types": ["full_attention" if heads else "conv" for heads in keys.by_block("attention.head_count_kv")],
        "intermediate_size": _width(keys),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": keys.positive(_EPSILON),
        "rope_parameters": rope_parameters(keys, _head(keys)),
        "conv_L_cache": keys.size("shortconv.l_cache"),
    }


def _lfm2_moe(keys: Keys) -> Document:
    dense = {"num_dense_layers": keys.count("leading_dense_block_count")}
    return _lfm2(keys, "lfm2_moe") | _experts(keys, "num_experts") | dense


# By `general.architecture`.
CONFIGS: dict[str, Callable[[Keys], Document]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    **{name: partial(_dense, model_type=name) for name in ("qwen2", "qwen3", "olmo2")},
    "qwen2vl": partial(_dense, model_type="qwen2"),  # on text these three are their families
    "qwen3vl": partial(_dense, model_type="qwen3"),
    "qwen3vlmoe": _qwen3_moe,
    "phi3": _phi3,
    "qwen3moe": _qwen3_moe,
    "granitemoe": _granite_moe,
    "glm4moe": _glm4_moe,
    "deepseek2": _deepseek,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "nemotron_h": _nemotron,
    "nemotron_h_moe": _nemotron,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
}
