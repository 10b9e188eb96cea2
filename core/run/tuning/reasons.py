"""Whether a run that asks for tuning can have it."""

from bitlathe.core.planning.tuning import FEWEST_TOKENS, STEPS, obstacle, tuning_tokens
from bitlathe.core.run.preparation import Prepared


def why_not_tuned(prepared: Prepared) -> str:
    """It is empty if nothing stands in the way."""
    texts = prepared.texts
    if reason := obstacle(prepared.plan):
        return reason
    if any(sample.shown for sample in texts.samples):
        return "it would learn from text alone, and could lose on pictures unseen"
    if not tuning_tokens(sum(map(len, texts.for_any_method))):
        return f"that is for runs with at least {FEWEST_TOKENS:,} calibration tokens"
    if sum(map(len, texts.tuning)) < FEWEST_TOKENS or len(texts.tuning) < 2 * STEPS:
        return f"that takes at least {FEWEST_TOKENS:,} tokens of text that calibration has not used"
    return ""
