"""What an export is expected to lose: its KL, where 4-bit AWQ in groups of 64 has 1.

tests/benchmarks/losses.py writes the figures, and docs/fit.md says how they were measured.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable
from importlib.resources import files
from statistics import fmean

from bitlathe.core.architecture.description import Block, Linear
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.formats.format import Scheme
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.search import Layout
from bitlathe.core.settings import Target

LOSSES: dict[str, float] = json.loads((files("bitlathe.resources") / "losses.json").read_text("utf-8"))
# By element and bits: the loss of such weights, and what rounding the inputs to them adds.
WEIGHT_LOSS = {
    ("int", 8): LOSSES["8 bit"],
    ("float", 4): LOSSES["nvfp4, weights alone"],
    ("float", 8): LOSSES["fp8, weights alone"],
}
INPUT_LOSS = {
    ("int", 8): LOSSES["int8"] - LOSSES["8 bit"],
    ("float", 4): LOSSES["nvfp4"] - LOSSES["nvfp4, weights alone"],
    ("float", 8): LOSSES["fp8"] - LOSSES["fp8, weights alone"],
}
CACHE_LOSS = LOSSES["8 bit, fp8 cache"] - LOSSES["8 bit"]


def scheme_loss(scheme: Scheme, rounds_inputs: bool = False) -> float:
    weights, inputs = scheme.weights, scheme.activations
    if weights.block_type:
        return LOSSES[weights.block_type]
    widths = Counter(weights.widths(1))  # of one group, unless they differ
    # An integer's error halves with each bit, and KL goes as its square.
    losses = [WEIGHT_LOSS.get((weights.element, bits), LOSSES["awq"] * 4.0 ** (4 - bits)) for bits in widths]
    loss = fmean(losses, list(widths.values()))
    if scheme.group_size:
        halvings = math.log2(64 / scheme.group_size)  # each is taken to gain as much as that to 32
        loss *= LOSSES["group 32"] ** halvings
        if weights.symmetric:
            loss *= LOSSES["symmetric"]
    if inputs and rounds_inputs:
        loss += INPUT_LOSS[inputs.element, inputs.bits]
    return loss


def layout_loss(layout: Layout) -> float:
    """Inputs count only where the target's kernel rounds them."""
    server, parts = layout.server, []
    for choice in layout.choices:
        unit, block = choice.unit, layout.source.blocks[choice.unit.blocks[0]]
        rounds = any(kernel.rounds_inputs for kernel in server.load(unit).kernels)
        loss = 0.0 if unit.kept else scheme_loss(server.scheme_of(unit), rounds)
        parts.append((loss, len(unit.blocks) * sum(passed_weights(block, each) for each in choice.original.linears)))
    return _total(layout.source, server.target, parts, layout.head)


def plan_loss(plan: Plan) -> float:
    """For a format that rounds no inputs."""
    losses = {scheme: scheme_loss(scheme) for scheme in set(plan.schemes.values())}
    parts = []
    for index, linear in plan.source.linears:
        scheme = plan.schemes.get((index, linear.name))
        parts.append((losses[scheme] if scheme else 0.0, passed_weights(plan.source.blocks[index], linear)))
    return _total(plan.source, plan.target, parts, plan.head)


def passed_weights(block: Block, linear: Linear) -> float:
    """Those of a linear's weights that one token passes."""
    share = block.experts.per_token / block.experts.count if block.experts and linear.routed else 1
    return linear.parameters * share


def _total(model: Architecture, target: Target, parts: Iterable[tuple[float, float]], head: Scheme | None) -> float:
    """`parts` are the blocks' linears, each with its loss and its weights. The head's weights count like theirs."""
    losses, weights = zip(*parts, strict=True)
    loss = fmean(losses, weights)
    if head:
        loss += scheme_loss(head) * model.config.size("vocab_size") * model.config.size("hidden_size") / sum(weights)
    return loss + (CACHE_LOSS if target.kv_cache != "auto" else 0)
