"""Families in which most blocks keep a state in place of attention: Qwen3.5, Nemotron-H and LFM2."""

from dataclasses import replace
from typing import cast

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.formats.gguf.families import rope
from bitlathe.core.formats.gguf.families.dense import QWEN3, llama_keys
from bitlathe.core.formats.gguf.families.family import (
    NAMES,
    UNCHANGED,
    Change,
    GgufFamily,
    Metadata,
    mlp_names,
    not_covered,
    paired,
    regrouped,
)
from bitlathe.core.formats.gguf.families.keys import (
    SIGMOID,
    by_block,
    common,
    dense_blocks,
    experts,
    period,
    require,
    routing,
    settings,
)
from bitlathe.core.formats.gguf.families.mixtures import ROUTED
from bitlathe.core.formats.gguf.families.vision import interleaved_sections


def _has_experts(model: Architecture) -> bool:
    return any(block.experts for block in model.blocks)


def _kv_heads(family: GgufFamily, model: Architecture, keys: Metadata) -> list[int]:
    """llama.cpp knows a block without attention by its 0."""
    return [rows // cast(int, keys["attention.key_length"]) for rows in by_block(family, model, "attn_k", rows=True)]


def _qwen_keys(family: GgufFamily, model: Architecture) -> Metadata:
    config = settings(family, model)
    interval = period([bool(columns) for columns in by_block(family, model, "attn_output")])
    if interval is None:
        raise not_covered(model, "full attention in an irregular order")
    state, heads = config.size("linear_key_head_dim"), config.size("linear_num_value_heads")
    require(model, config, linear_value_head_dim=state)
    keys = llama_keys(family, model, partial=True)
    keys |= {
        **interleaved_sections(keys),
        "full_attention_interval": interval,
        "ssm.conv_kernel": config.size("linear_conv_kernel_dim"),
        "ssm.state_size": state,
        "ssm.group_count": config.size("linear_num_key_heads"),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * state,
    }
    return keys | (experts(family, model) if _has_experts(model) else {})


def _qwen_change(model: Architecture, name: str, shape: tuple[int, ...]) -> Change:
    """Value heads go from [key head, repeat] to [repeat, key head], as ggml repeats a tensor whole."""
    config = settings(QWEN3_5, model)
    key_heads, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    head = config.size("linear_value_head_dim")
    match name:
        case "attn_qkv.weight" | "attn_gate.weight":
            return Change(rows=regrouped(shape[0], key_heads, head, start=shape[0] - heads * head))
        case "ssm_conv1d.weight":
            rows = regrouped(shape[0], key_heads, head, start=shape[0] - heads * head)
            return Change(rows=rows, shape=(shape[0], shape[-1]))
        case "ssm_alpha.weight" | "ssm_beta.weight" | "ssm_dt.bias":
            return Change(rows=regrouped(heads, key_heads))
        case "ssm_a":
            return Change(rows=regrouped(heads, key_heads), values="negative exp")
        case "ssm_out.weight":
            return Change(columns=regrouped(shape[1], key_heads, head))
        case "ffn_gate_inp_shexp.weight":
            return Change(shape=shape[1:])
    return Change(values="plus one") if name.endswith("norm.weight") and name != "ssm_norm.weight" else UNCHANGED


def _nemotron_keys(family: GgufFamily, model: Architecture) -> Metadata:
    config = settings(family, model)
    require(model, config, mlp_hidden_act="relu2", mamba_hidden_act="silu")
    keys = common(family, model, "layer_norm_epsilon")
    widths, routed = by_block(family, model, "ffn_down"), by_block(family, model, "ffn_down_exps")
    if any(widths) and any(routed):
        raise not_covered(model, "both plain MLPs and experts")
    if any(routed):
        keys |= experts(family, model) | routing(config, SIGMOID) | {"expert_shared_count": 1}
        if latent := max(by_block(family, model, "ffn_latent_up")):
            keys["moe_latent_size"] = latent
    return keys | {
        "feed_forward_length": routed if any(routed) else widths,  # with the KV heads, it tells each block's kind
        "attention.head_count_kv": _kv_heads(family, model, keys),
        "attention.layer_norm_epsilon": keys["attention.layer_norm_rms_epsilon"],
        "rope.dimension_count": keys["attention.key_length"],
        "rope.scaling.finetuned": False,  # there is no rope
        "ssm.conv_kernel": config.size("mamba_d_conv", config.size("conv_kernel")),
        "ssm.state_size": config.size("ssm_state_size"),
        "ssm.group_count": _mamba_groups(model),
        "ssm.time_step_rank": config.size("mamba_num_heads"),
        "ssm.inner_size": max(by_block(family, model, "ssm_out")),
    }


def _mamba_groups(model: Architecture) -> int:
    return model.config.size("mamba_n_groups", model.config.size("n_groups", 8))


def _nemotron_change(model: Architecture, name: str, shape: tuple[int, ...]) -> Change:
    match name:
        case "ssm_a":
            return Change(values="negative exp", shape=(*shape, 1))
        case "ssm_d":
            return Change(shape=(*shape, 1))
        case "ssm_norm.weight":
            return Change(shape=(_mamba_groups(model), shape[0] // _mamba_groups(model)))
        case "ssm_conv1d.weight":
            return Change(shape=(shape[0], shape[-1]))
    return paired(model, name, shape)


def _lfm_keys(family: GgufFamily, model: Architecture) -> Metadata:
    config = settings(family, model)
    keys = common(family, model, "norm_eps")
    keys |= rope.rope_keys(family, model, cast(int, keys["attention.key_length"]))
    if _has_experts(model):
        require(model, config, use_expert_bias=True, norm_topk_prob=True, routed_scaling_factor=1.0)
        keys |= experts(family, model)
        keys |= {"leading_dense_block_count": dense_blocks(model), "expert_gating_func": SIGMOID}
    return keys | {
        "attention.head_count_kv": _kv_heads(family, model, keys),
        "shortconv.l_cache": config.size("conv_L_cache", 3),
    }


def _lfm_change(_model: Architecture, name: str, shape: tuple[int, ...]) -> Change:
    return Change(shape=(shape[0], shape[-1])) if name == "shortconv.conv.weight" else UNCHANGED


_QWEN_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_QWEN_SIZES = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
QWEN3_5 = GgufFamily(
    "qwen35",
    _qwen_keys,
    ROUTED | _QWEN_NAMES | mlp_names("mlp.shared_expert", "_shexp"),
    change=_qwen_change,
    defaults={**QWEN3.defaults, **_QWEN_SIZES, "partial_rotary_factor": 0.25},
)
QWEN3_5_MOE = replace(QWEN3_5, architecture="qwen35moe")

_NEMOTRON_NAMES = {
    "norm": "attn_norm",
    "mixer.in_proj": "ssm_in",
    "mixer.conv1d": "ssm_conv1d",
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.A_log": "ssm_a",
    "mixer.D": "ssm_d",
    "mixer.norm": "ssm_norm",
    "mixer.out_proj": "ssm_out",
    "mixer.q_proj": "attn_q",
    "mixer.k_proj": "attn_k",
    "mixer.v_proj": "attn_v",
    "mixer.o_proj": "attn_output",
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    **mlp_names("mixer"),
    **mlp_names("mixer.experts.{e}", "_exps"),
    **mlp_names("mixer.shared_experts", "_shexp"),
}
_NEMOTRON_SIZES = {"conv_kernel": 4, "ssm_state_size": 128, "mamba_num_heads": 128, "max_position_embeddings": 4096}
NEMOTRON_H = GgufFamily(
    "nemotron_h",
    _nemotron_keys,
    _NEMOTRON_NAMES,
    change=_nemotron_change,
    outer_names={"norm_f": "output_norm"},
    biased=("ssm_conv1d",),
    defaults={**_NEMOTRON_SIZES, "layer_norm_epsilon": 1e-5, "norm_topk_prob": True},
    with_experts="nemotron_h_moe",
)

_LFM_MLP = {"w1": "ffn_gate", "w3": "ffn_up", "w2": "ffn_down"}
_LFM_NAMES = {
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    **{f"conv.{each}": f"shortconv.{each}" for each in ("in_proj", "conv", "out_proj")},
    **{f"feed_forward.{ours}": name for ours, name in _LFM_MLP.items()},
    **{f"feed_forward.experts.{{e}}.{ours}": f"{name}_exps" for ours, name in _LFM_MLP.items()},
}
LFM2 = GgufFamily(
    "lfm2",
    _lfm_keys,
    NAMES | _LFM_NAMES,
    change=_lfm_change,
    outer_names={"embedding_norm": "token_embd_norm"},  # the final norm, in spite of both names
    defaults={"norm_eps": 1e-5, "max_position_embeddings": 128000, "rope_theta": 1e6},
)
LFM2_MOE = replace(LFM2, architecture="lfm2moe")
