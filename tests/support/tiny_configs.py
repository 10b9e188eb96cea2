"""The config.json of each tiny model, with the keys that its publisher writes. Widths suit group 32 or 64 at TP 2."""

BASE = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GEMMA = {
    "head_dim": 64,
    "query_pre_attn_scalar": 48,
    "sliding_window": 8,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
DEEPSEEK = ROUTED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
    "moe_layer_freq": 1,
    "topk_method": "greedy",
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 512,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
    },
}
TOWER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
QWEN_TOWER = {"depth": 1, "num_heads": 2, "patch_size": 4}
QWEN_WIDE_TOWER = QWEN_TOWER | {"hidden_size": 64, "intermediate_size": 128, "out_hidden_size": 256}
MROPE = {"type": "mrope", "mrope_section": [8, 12, 12]}


def _text(model_type, prefix, *parts, without=(), **more):
    config = {"architectures": [f"{prefix}ForCausalLM"], "model_type": model_type, **BASE}
    for part in (*parts, more):
        config |= part
    return {key: value for key, value in config.items() if key not in without}


def _vision(model_type, prefix, text, tower, *, flat=False, **more):
    text = {key: value for key, value in text.items() if key not in ("architectures", "torch_dtype")}
    outer = {"architectures": [f"{prefix}ForConditionalGeneration"], "model_type": model_type, "vision_config": tower}
    return (text if flat else {"text_config": text}) | outer | {"torch_dtype": "bfloat16"} | more


def _baichuan(*without):
    code = {"AutoConfig": "configuration_baichuan.BaichuanConfig"}
    code["AutoModelForCausalLM"] = "modeling_baichuan.BaichuanForCausalLM"
    without = ("num_key_value_heads", "rope_theta", *without)
    return _text("baichuan", "Baichuan", auto_map=code, model_max_length=2048, without=without)


CONFIGS = {
    "llama": _text("llama", "Llama"),
    "mistral": _text("mistral", "Mistral", sliding_window=8),
    "qwen2": _text("qwen2", "Qwen2", tie_word_embeddings=True),
    "qwen3": _text("qwen3", "Qwen3", head_dim=64),
    "phi3": _text("phi3", "Phi3", original_max_position_embeddings=2048),
    "gemma2": _text(
        "gemma2", "Gemma2", GEMMA, attn_logit_softcapping=5.0, final_logit_softcapping=30.0, without=["hidden_act"]
    ),
    "gemma3_text": _text(
        "gemma3_text", "Gemma3", GEMMA, sliding_window_pattern=2, rope_local_base_freq=100.0, without=["hidden_act"]
    ),
    "granitemoe": _text(
        "granitemoe",
        "GraniteMoe",
        LOCAL_EXPERTS,
        tie_word_embeddings=True,
        embedding_multiplier=3.0,
        residual_multiplier=0.8,
        attention_multiplier=0.1,
        logits_scaling=1.5,
    ),
    "mixtral": _text("mixtral", "Mixtral", LOCAL_EXPERTS),
    "qwen2_moe": _text("qwen2_moe", "Qwen2Moe", QWEN_EXPERTS, shared_expert_intermediate_size=256),
    "qwen3_moe": _text("qwen3_moe", "Qwen3Moe", QWEN_EXPERTS, head_dim=64, norm_topk_prob=True),
    "glm4_moe": _text(
        "glm4_moe",
        "Glm4Moe",
        ROUTED,
        head_dim=64,
        attention_bias=True,
        use_qk_norm=True,
        partial_rotary_factor=0.5,
        norm_topk_prob=True,
    ),
    "deepseek_v2": _text(
        "deepseek_v2", "DeepseekV2", DEEPSEEK, topk_method="group_limited_greedy", n_group=2, topk_group=2
    ),
    "deepseek_v2_lite": _text("deepseek_v2", "DeepseekV2", DEEPSEEK, q_lora_rank=None),
    "deepseek_v3": _text(
        "deepseek_v3",
        "DeepseekV3",
        DEEPSEEK,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        norm_topk_prob=True,
        routed_scaling_factor=1.5,
    ),
    "qwen": {
        "architectures": ["QWenLMHeadModel"],
        "model_type": "qwen",
        "auto_map": {
            "AutoConfig": "configuration_qwen.QWenConfig",
            "AutoModelForCausalLM": "modeling_qwen.QWenLMHeadModel",
        },
        **{key: BASE[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")},
        "intermediate_size": 1024,  # twice the real width
        "kv_channels": 64,
        "seq_length": 2048,
        "max_position_embeddings": 8192,
        "layer_norm_epsilon": 1e-6,
        "no_bias": True,
        "rotary_emb_base": 5000,
        "rotary_pct": 1.0,
        "use_dynamic_ntk": True,
        "use_logn_attn": True,
        "tie_word_embeddings": False,
    },
    "baichuan_7b": _baichuan(),
    "baichuan": _baichuan("max_position_embeddings"),
}
CONFIGS |= {
    "llava": _vision(
        "llava",
        "Llava",
        CONFIGS["llama"],
        TOWER | {"model_type": "clip_vision_model"},
        vision_feature_layer=-1,
        image_token_index=511,
    ),
    "gemma3": _vision(
        "gemma3",
        "Gemma3",
        CONFIGS["gemma3_text"],
        TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        mm_tokens_per_image=4,
    ),
    "mistral3": _vision(
        "mistral3",
        "Mistral3",
        CONFIGS["mistral"],
        TOWER | {"model_type": "pixtral", "head_dim": 32},
        image_token_index=511,
        tie_word_embeddings=False,
    ),
    "qwen2_vl": _vision(
        "qwen2_vl",
        "Qwen2VL",
        CONFIGS["qwen2"],
        QWEN_TOWER | {"embed_dim": 64, "hidden_size": 256},
        flat=True,
        rope_scaling=MROPE,
    ),
    "qwen2_5_vl": _vision(
        "qwen2_5_vl",
        "Qwen2_5_VL",
        CONFIGS["qwen2"],
        QWEN_WIDE_TOWER | {"fullatt_block_indexes": [0]},
        flat=True,
        rope_scaling=MROPE,
    ),
    "qwen3_vl": _vision(
        "qwen3_vl",
        "Qwen3VL",
        CONFIGS["qwen3"]
        | {
            "model_type": "qwen3_vl_text",
            "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [12, 10, 10]},
        },
        QWEN_WIDE_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    ),
}
