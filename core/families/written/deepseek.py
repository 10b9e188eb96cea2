"""DeepSeek-V2 and V3: latent attention (MLA), dense first blocks, then routed and shared experts."""

from bitlathe.core.architecture.description import Block, Config, Family, Fold, Input, Linear, Part, Rows
from bitlathe.core.families.written.parts import ENDS_ATTENTION, INPUT_NORM, mixture, mlp, norms, shared_experts

Q, Q_A, Q_B, KV_A, KV_B, OUT = (
    f"self_attn.{name}" for name in ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
)
Q_NORM, KV_NORM = "self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"


def _latent_attention(config: Config) -> Block:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    q_rank, kv_rank = config.count("q_lora_rank"), config.size("kv_lora_rank")
    nope, rope, value = (config.size(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    config.require(num_key_value_heads=heads)
    queries = (Part(heads * (nope + rope)),)
    latent_unit = "self_attn.fused_qkv_a_proj" if q_rank else KV_A
    if q_rank:
        first = Linear(Q_A, (Part(q_rank),), hidden, "none", latent_unit, "attention")
        second = Block((Linear(Q_B, queries, q_rank, "rows", Q_B, "attention"),), (Input((Q_B,), Fold(Q_NORM)),))
        second += norms(q_rank, Q_NORM)
    else:
        first = Linear(Q, queries, hidden, "rows", Q, "attention")
        second = Block()
    kv_a = Linear(KV_A, (Part(kv_rank + rope),), hidden, "none", latent_unit, "attention")
    kv_b = Linear(KV_B, (Part(heads * (nope + value)),), kv_rank, "rows", KV_B, "attention", absorbed=True)
    out = Linear(OUT, (Part(hidden),), heads * value, "columns", OUT, "attention", residual=ENDS_ATTENTION)
    # Each head of kv_b_proj holds its key rows, then its value rows; only the latter reach o_proj.
    values = Rows(run=value, start=nope, stride=nope + value)
    may_have_bias = [first, kv_a, out] if q_rank else [kv_a, out]
    biased = may_have_bias if config.get("attention_bias") else []
    return (
        norms(hidden, INPUT_NORM)
        + Block((first, kv_a), (Input((first.name, KV_A), Fold(INPUT_NORM)),))
        + second
        + norms(kv_rank, KV_NORM)
        + Block((kv_b, out), (Input((KV_B,), Fold(KV_NORM)), Input((OUT,), Fold(KV_B, values, rotates=True))))
        + Block(plain=tuple((f"{linear.name}.bias", (linear.rows,)) for linear in biased))
    )


def deepseek_feed_forward(config: Config, index: int, *, router_bias: bool) -> Block:
    config.require(moe_layer_freq=1)
    if index < config.count("first_k_dense_replace"):
        return mlp(config)
    shared = shared_experts(config, "mlp.shared_experts", "moe_intermediate_size", config.count("n_shared_experts"))
    block = mixture(config, count_key="n_routed_experts", width_key="moe_intermediate_size", shared=shared)
    if router_bias or config.get("topk_method") == "group_limited_greedy":
        _check_groups(config, top_two=router_bias)
    if not router_bias:
        return block
    bias = "mlp.gate.e_score_correction_bias"  # it decides near ties between experts
    return block + Block(plain=((bias, (config.size("n_routed_experts"),)),), full_precision=(bias,))


def _check_groups(config: Config, *, top_two: bool) -> None:
    """`top_two`: the router scores each group by its two best experts."""
    experts, groups, chosen = (config.size(key) for key in ("n_routed_experts", "n_group", "topk_group"))
    config.check(experts % groups == 0, f"n_group ({groups}) does not divide the {experts} experts")
    config.check(not top_two or experts >= 2 * groups, f"n_group ({groups}) leaves fewer than two experts in a group")
    config.check(chosen <= groups, f"topk_group ({chosen}) exceeds n_group ({groups})")


def _v2(config: Config, index: int) -> Block:
    config.require(scoring_func="softmax", norm_topk_prob=False)
    if config.get("topk_method") != "group_limited_greedy":
        config.require(topk_method="greedy")
    return _latent_attention(config) + deepseek_feed_forward(config, index, router_bias=False)


def _v3(config: Config, index: int) -> Block:
    config.require(scoring_func="sigmoid", topk_method="noaux_tc")
    return _latent_attention(config) + deepseek_feed_forward(config, index, router_bias=True)


DEEPSEEK_V2 = Family("DeepSeek-V2", _v2, {"q_lora_rank": 1536, "n_shared_experts": 2})
DEEPSEEK_V3 = Family(
    "DeepSeek-V3",
    _v3,
    {"q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4},
)
