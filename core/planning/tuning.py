"""What is tuned after solving, and on how many tokens. This file needs no torch."""

from statistics import fmean

from bitlathe.core.formats.choices import PLAIN
from bitlathe.core.formats.format import Scheme
from bitlathe.core.planning.footprint import FLOAT32
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.settings import Job

WORTHWHILE_BITS = 4  # by default, only fewer are tuned
# What gains can mend is mostly learnt from the first 5,000 tokens, so these do not grow with the model.
TOKENS = 12288  # the held-out ones included
FEWEST_TOKENS = 6144  # of calibration, beside which it would be slow; and of its own, or chance would decide
LENGTH = 256  # of a sample: many short ones tell more than a few long ones
HELD_OUT_SHARE = 1 / 6
STEPS, STEPS_FOR_A_CHECK = 8, 4
PASSES = 4.5  # forward passes for each token: the original, the export twice, and the way back
READS = 2 * STEPS + STEPS // STEPS_FOR_A_CHECK + 5  # of every block
GAIN_COPIES = 10  # a `Descent`, a step's sums, and what is made from them


def tuning_tokens(calibration_tokens: int) -> int:
    return TOKENS if calibration_tokens >= FEWEST_TOKENS else 0


def may_tune(recipe: Recipe) -> bool:
    """Whether text is set aside for it. A size decides the bits only later."""
    when = _when(recipe)
    is_low = recipe.fitted or recipe.bits < WORTHWHILE_BITS
    return recipe.method.refits and (when == "always" or (when == "auto" and is_low))


def obstacle(plan: Plan) -> str:
    """Why a refitted model is not worth tuning, if so."""
    if _when(plan.recipe) == "auto" and not (may_tune(plan.recipe) and _mean_bits(plan) < WORTHWHILE_BITS):
        return f"at {WORTHWHILE_BITS} bits or more that gains little for its time. --tune always tries it"
    if all(scheme.weights.bits >= 8 for scheme in plan.schemes.values()):
        return "at 8 bits, rounding the new values would lose as much as they gain"
    if not any(tuned_modules(plan, index) for index in range(len(plan.architecture.blocks))):
        return "the format stores this model's scales too coarsely, and it has no norm or router to adjust"
    return ""


def will_tune(plan: Plan) -> bool:
    """By the settings. The data may turn out too short for it."""
    return may_tune(plan.recipe) and not obstacle(plan)


def gain_counts(plan: Plan) -> list[int]:
    return [sum(tuned_modules(plan, index).values()) for index in range(len(plan.architecture.blocks))]


def tuning_memory(plan: Plan) -> int:
    return GAIN_COPIES * FLOAT32 * sum(gain_counts(plan)) if will_tune(plan) else 0


def tuning_disk(plan: Plan, calibration_tokens: int, width: int) -> int:
    """The original's outputs, a step's input to every block, two records of the gains, and a second shard."""
    tokens, blocks = tuning_tokens(calibration_tokens), len(plan.architecture.blocks)
    if not (tokens and will_tune(plan)):
        return 0
    return PLAIN * width * tokens * (2 + blocks // STEPS) + tuning_memory(plan) + plan.size_bytes // blocks


def tuned_modules(plan: Plan, index: int) -> dict[str, int]:
    """The modules of a block that get a gain for each output, with the number of those."""
    block, path = plan.architecture.blocks[index], plan.architecture.block_path(index)
    found: dict[str, int] = {}
    for linear in block.linears:
        scheme = plan.schemes.get((index, linear.name))
        if scheme and _has_fine_scales(scheme) and not plan.latent_split(index, linear):
            found |= dict.fromkeys(linear.names, linear.rows)
    shapes = dict(block.plain)
    for module in (*norm_offsets(plan, index), *routers(plan, index)):
        if f"{module}.weight" in shapes and f"{path}.{module}.weight" not in plan.rounded:
            found[module] = shapes[f"{module}.weight"][0]
    return found


def norm_offsets(plan: Plan, index: int) -> dict[str, float]:
    """The norms that are known to multiply each channel by an offset plus their weight."""
    folds = (each.fold for each in plan.architecture.blocks[index].inputs)
    return {fold.source: fold.offset for fold in folds if fold and fold.rows is None}


def routers(plan: Plan, index: int) -> list[str]:
    return [name for each in plan.architecture.blocks[index].inputs for name in each.bystanders]


def _when(recipe: Recipe) -> str:
    return recipe.target.tune if isinstance(recipe.target, Job) else "auto"


def _mean_bits(plan: Plan) -> float:
    """Of the quantized linears' codes, without their scales."""
    linears = [(each, plan.schemes.get((index, each.name))) for index, each in plan.architecture.linears]
    sizes = [(each.parameters, scheme.weights.widths(each.columns)) for each, scheme in linears if scheme]
    return sum(count * fmean(widths) for count, widths in sizes) / sum(count for count, _ in sizes) if sizes else 16


def _has_fine_scales(scheme: Scheme) -> bool:
    """Where activations are rounded, fused layers may share their scales."""
    return scheme.weights.has_fine_scales and scheme.activations is None
