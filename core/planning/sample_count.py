"""How many samples a model gets by default. tests/benchmarks/starving.py gives the figures that this rests on."""

import math
from collections.abc import Iterator

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.calibration import extended
from bitlathe.core.events import Finding
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.settings import USUAL_SAMPLES, Sampling, Target

TOKENS_FOR_A_COLUMN = 8  # that are wanted
DENSE_LOSS, EXPERT_LOSS = 1.02, 1.05  # times the KL, for each halving of the tokens
USUAL_LENGTH: int = Sampling.model_fields["seq_len"].default
USUAL_TOKENS = USUAL_SAMPLES * USUAL_LENGTH
MOST_TOKENS = 8 * USUAL_TOKENS  # since calibrating takes time in proportion
FEWEST_GROWN = 2 * USUAL_TOKENS  # less would gain too little to be worth a download
STEP = USUAL_TOKENS // 2
STATES_SHARE = 2  # of the blocks' own size: what `best` may keep on disk, at every block's input


def sampling_of(target: Target) -> Sampling:
    """A target alone, as `check` has it, is taken to have the default samples."""
    return target if isinstance(target, Sampling) else Sampling.checked()


def sample_count(model: Architecture, sampling: Sampling) -> int:
    """Shorter samples are asked for to save time, so they are not made up for in number."""
    return sampling.samples or max(USUAL_SAMPLES, wanted_tokens(model) // max(sampling.seq_len, USUAL_LENGTH))


def needs_extended(model: Architecture, sampling: Sampling) -> bool:
    if sampling.samples or sampling.calibration:
        return False
    return min(wanted_tokens(model), sample_count(model, sampling) * sampling.seq_len) > USUAL_TOKENS


def wanted_tokens(model: Architecture) -> int:
    """It follows from the model alone, so that a sweep's candidates share their samples."""
    wanted = min(TOKENS_FOR_A_COLUMN * max(_tokens_for_one_a_column(model)), MOST_TOKENS)
    if wanted < FEWEST_GROWN:
        return USUAL_TOKENS
    parameters = sum(linear.parameters for _, linear in model.linears)
    affordable = STATES_SHARE * parameters // (len(model.blocks) * model.state_width(USUAL_LENGTH))
    return int(min(wanted, affordable)) // STEP * STEP if affordable >= FEWEST_GROWN else USUAL_TOKENS


def growth_notes(model: Architecture, recipe: Recipe) -> Iterator[Finding]:
    sampling = sampling_of(recipe.target)
    if sampling.samples or not recipe.calibrated:
        return
    count, is_extended = sample_count(model, sampling), needs_extended(model, sampling)
    if count == USUAL_SAMPLES and not is_extended:
        return
    message = f"This model gets {count} samples by default: {_for_each_column(model, count * sampling.seq_len)}."
    advice = f"--samples {USUAL_SAMPLES} is quicker."
    if is_extended:
        message += f" The starter text is too short, so the run downloads more from the Hub: {extended.description()}."
        advice = f"--samples {USUAL_SAMPLES} keeps to the starter text. {starter_cost(model)}"
    yield Finding(code="samples-grown", severity="info", message=message, advice=advice, setting="samples")


def starter_cost(model: Architecture) -> str:
    dense, expert = _tokens_for_one_a_column(model)
    loss = (EXPERT_LOSS if expert > dense else DENSE_LOSS) ** math.log2(wanted_tokens(model) / USUAL_TOKENS) - 1
    return f"That leaves {_for_each_column(model, USUAL_TOKENS)}, which cost a small model about {loss:.0%} more KL."


def _for_each_column(model: Architecture, tokens: int) -> str:
    dense, expert = _tokens_for_one_a_column(model)
    whose = "an expert" if expert > dense else "its widest layer"
    return f"{tokens / max(dense, expert):.2g} tokens for each column of {whose}"


def _tokens_for_one_a_column(model: Architecture) -> tuple[float, float]:
    """Return the tokens that give one for each column: of the widest dense input, and of an expert's."""
    dense = expert = 0.0
    for block in {id(block): block for block in model.blocks}.values():
        for linear in block.linears:
            if linear.routed and block.experts:
                expert = max(expert, linear.columns * block.experts.count / block.experts.per_token)
            else:
                dense = max(dense, linear.columns)
    return dense, expert
