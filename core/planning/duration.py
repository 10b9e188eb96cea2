"""Roughly how long a run will take, before anything of it has been timed.

Its arithmetic is counted, and set against the machine's speed. The factors are fitted to the CPU times of
docs/benchmarks.md; tests/benchmarks/run_time.py compares them with a run.
"""

from bitlathe.core.architecture.description import Block
from bitlathe.core.planning.estimate import MEASURED_TOKENS, compares_mixes
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.sample_count import sample_count
from bitlathe.core.planning.tuning import PASSES, tuning_tokens, will_tune
from bitlathe.core.settings import Job

CALIBRATING = 1.8  # forward passes over the samples
SOLVING = 9  # operations for each weight and each column of its linear
ROUNDING = 2000  # operations that a weight's reading, searching and packing take as long as
REFITTING = 5  # times as long as calibrating and solving
MEASURING = 5  # forward passes over the measured tokens
MIXES, COMPARING = 3, 8  # solves, and forward passes over the measured tokens
SCORED_TOKENS = 16 * 512
STARTING_SECONDS = 15
# Assumed, as no run has been timed on a GPU: what a mid-range card sustains, and what its launches cost a block.
GPU_FLOPS, GPU_BLOCK_SECONDS = 3e13, 3


def run_seconds(plan: Plan, job: Job, cpu_flops: float, on_gpu: bool) -> float:
    """Without the download."""
    blocks = plan.architecture.blocks
    if on_gpu:
        return STARTING_SECONDS + _operations(plan, job) / GPU_FLOPS + GPU_BLOCK_SECONDS * len(blocks)
    return STARTING_SECONDS + _operations(plan, job) / cpu_flops


def _operations(plan: Plan, job: Job) -> float:
    architecture, recipe, method = plan.architecture, plan.recipe, plan.recipe.method
    linears = [linear for _, linear in architecture.linears]
    forward = 2 * sum(map(active_parameters, architecture.blocks))  # for one token
    head = 2 * architecture.config.size("hidden_size") * architecture.config.size("vocab_size")
    total = 0.0
    solving = SOLVING * sum(linear.parameters * linear.columns for linear in linears)
    if recipe.calibrated:
        total += CALIBRATING * forward * sample_count(plan.source, job) * job.seq_len
        total += solving
    if method.refits:
        total *= REFITTING
    if recipe.fitted:
        total += MEASURING * (forward + head) * MEASURED_TOKENS
    if compares_mixes(plan):
        total += MIXES * (solving + ROUNDING * architecture.parameters) + COMPARING * forward * MEASURED_TOKENS
    if will_tune(plan):
        total += PASSES * (forward + head) * tuning_tokens(sample_count(plan.source, job) * job.seq_len)
    if job.eval:
        models = 3 if method.needs_data else 2  # plain rounding is scored too
        texts = 2 if job.calibration or job.eval_data else 1
        total += models * texts * (forward + head) * SCORED_TOKENS
    return total + ROUNDING * architecture.parameters


def active_parameters(block: Block) -> float:
    """Those that one token passes."""
    routed = block.experts.per_token / block.experts.count if block.experts else 1
    return sum(linear.parameters * (routed if linear.routed else 1) for linear in block.linears)
