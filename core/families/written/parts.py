"""Parts of a block that many families share."""

from collections.abc import Sequence
from dataclasses import replace

from bitlathe.core.architecture.description import (
    EXPERT,
    Block,
    Config,
    Experts,
    Fold,
    Input,
    Kind,
    Linear,
    Part,
    Residual,
    Rows,
)

MAX_EXPERTS = 4096
INPUT_NORM = "input_layernorm"
MLP_NORM = "post_attention_layernorm"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
ENDS_ATTENTION = Residual(reader=MLP_NORM, attention="self_attn")


def norms(width: int, *names: str) -> Block:
    return Block(plain=tuple((f"{name}.weight", (width,)) for name in names))


def head_size(config: Config) -> int:
    if config.get("head_dim") is not None:
        return config.size("head_dim")
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    config.check(hidden % heads == 0, f"num_attention_heads ({heads}) does not divide hidden_size ({hidden})")
    return hidden // heads


def attention(config: Config, *, qkv_bias: bool = False, o_bias: bool = False, fused_as: str | None = None) -> Block:
    """Multi-head or grouped-query attention. `fused_as` names q, k and v where they are stored as one weight."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head = head_size(config)
    kv_heads = config.size("num_key_value_heads", heads)
    config.check(heads % kv_heads == 0, f"num_key_value_heads ({kv_heads}) does not divide the {heads} attention heads")
    q, kv = Part(heads * head), Part(kv_heads * head, kv_heads)
    stored = {fused_as: (q, kv, kv)} if fused_as else {"q_proj": (q,), "k_proj": (kv,), "v_proj": (kv,)}
    unit = f"self_attn.{fused_as or 'qkv_proj'}"
    qkv = [Linear(f"self_attn.{name}", parts, hidden, "rows", unit, "attention") for name, parts in stored.items()]
    out = Linear(
        "self_attn.o_proj", (Part(hidden),), q.rows, "columns", "self_attn.o_proj", "attention", residual=ENDS_ATTENTION
    )
    values = Rows(run=head, start=qkv[-1].rows - kv.rows, stride=head, repeat=heads // kv_heads)
    biased = [*(qkv if qkv_bias else []), *([out] if o_bias else [])]
    return norms(hidden, INPUT_NORM) + Block(
        linears=(*qkv, out),
        inputs=(Input(_names(qkv), Fold(INPUT_NORM)), Input((out.name,), Fold(qkv[-1].name, values, rotates=True))),
        plain=tuple((f"{linear.name}.bias", (linear.rows,)) for linear in biased),
    )


def mlp(config: Config, *, norm: str = MLP_NORM, bias: bool = False, fused: bool = False) -> Block:
    """A dense gated MLP. `fused`: gate and up are stored as one weight."""
    hidden = config.size("hidden_size")
    linears = _gated(config, "mlp", "mlp", "intermediate_size", names=_FUSED if fused else PROJECTIONS)
    return norms(hidden, norm) + Block(
        linears=linears,
        inputs=(Input(_names(linears[:-1]), Fold(norm)), _into_down(linears)),
        plain=tuple((f"{linear.name}.bias", (linear.rows,)) for linear in linears if bias),
    )


def mixture(
    config: Config,
    *,
    count_key: str,
    width_key: str,
    module: str = "mlp",
    router: str = "gate",
    projections: tuple[str, str, str] = PROJECTIONS,
    shared: tuple[Linear, ...] = (),
    shared_gate: str | None = None,
) -> Block:
    """Routed experts, with the `shared_experts` that every token passes."""
    hidden, count = config.size("hidden_size"), config.size(count_key)
    experts = Experts(f"{module}.experts", count, config.size("num_experts_per_tok"), projections, f"{module}.{router}")
    config.check(count <= MAX_EXPERTS, f"{count_key} ({count}) is above the limit of {MAX_EXPERTS}")
    config.check(experts.per_token <= count, f"num_experts_per_tok ({experts.per_token}) exceeds the {count} experts")
    routed = _gated(config, f"{experts.module}.{EXPERT}", "expert", width_key, names=projections, experts=experts)
    gates = {experts.router: count}
    if shared_gate:
        gates[f"{module}.{shared_gate}"] = 1
        shared = tuple(replace(linear, residual=None) for linear in shared)
    normed = Input(_names(shared[:-1]), Fold(MLP_NORM), _names(routed[:-1]), bystanders=tuple(gates))
    into_down = tuple(_into_down(linears) for linears in (routed, shared) if linears)
    return norms(hidden, MLP_NORM) + Block(
        linears=routed + shared,
        inputs=(normed, *into_down),
        plain=tuple((f"{name}.weight", (rows, hidden)) for name, rows in gates.items()),
        experts=experts,
        kept=tuple(gates),
    )


def shared_experts(config: Config, module: str, width_key: str, count: int = 1) -> tuple[Linear, ...]:
    """`count` shared experts, stored as one MLP of `count` times the width."""
    return _gated(config, module, "shared", width_key, multiple=count) if count else ()


def with_residual_factor(block: Block, factor: float | None) -> Block:
    """The block whose branches are multiplied by `factor`; None: they pass a norm instead."""
    linears = []
    for linear in block.linears:
        residual = replace(linear.residual, factor=factor) if linear.residual and factor else None
        linears.append(replace(linear, residual=residual))
    return replace(block, linears=tuple(linears))


_FUSED = ("gate_up_proj", "down_proj")


def _gated(
    config: Config,
    module: str,
    kind: Kind,
    width_key: str,
    *,
    names: tuple[str, ...] = PROJECTIONS,
    multiple: int = 1,
    experts: Experts | None = None,
) -> tuple[Linear, ...]:
    hidden, width = config.size("hidden_size"), config.size(width_key) * multiple
    *inward, down = (f"{module}.{name}" for name in names)
    inward_unit = experts.module if experts else f"{module}.gate_up_proj"
    down_unit = experts.module if experts else down
    parts = (Part(width),) * (2 // len(inward))
    common = (kind, experts.count if experts else 1, width_key, multiple)
    return (
        *(Linear(name, parts, hidden, "rows", inward_unit, *common) for name in inward),
        Linear(down, (Part(hidden),), width, "columns", down_unit, *common, residual=Residual()),
    )


def _into_down(linears: tuple[Linear, ...]) -> Input:
    up, down = linears[-2:]
    fold = Fold(up.name, Rows(run=down.columns, start=up.rows - down.columns), gated=True)
    if down.routed:
        return Input((), fold, (down.name,), per_expert=True)
    return Input((down.name,), fold)


def _names(linears: Sequence[Linear]) -> tuple[str, ...]:
    return tuple(linear.name for linear in linears)
