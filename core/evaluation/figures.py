"""One text's KL, top-1 agreement and perplexity, each with its 95% margin."""

import math
from collections.abc import Sequence

from torch import Tensor

from bitlathe.core.evaluation.passages import Decode, worst_passages
from bitlathe.core.evaluation.predictions import Predictions, SampleComparison
from bitlathe.core.evaluation.windows import ScoringText
from bitlathe.core.events import Figure, Figures, TextAssessment


def assess_text(text: ScoringText, comparisons: Sequence[SampleComparison], decode: Decode) -> TextAssessment:
    source = [each.source for each in comparisons]
    export = [each.export for each in comparisons]
    rounded = [each.rounded for each in comparisons if each.rounded and each.rounded.is_finite]
    rounded_figures = kl_saved = None
    if len(rounded) == len(comparisons):
        rounded_figures = _figures(source, rounded)
        kl_saved = mean([plain.kl - ours.kl for plain, ours in zip(rounded, export, strict=True)])
    return TextAssessment(
        text=text.kind,
        source=text.source,
        pictures=text.pictures,
        answers_only=all(each.sample.answers for each in comparisons),
        samples=len(comparisons),
        tokens=sum(len(each.sample.scored) for each in comparisons),
        source_perplexity=_perplexity(mean([each.loss for each in source])),
        export=_figures(source, export),
        rounded=rounded_figures,
        kl_saved=kl_saved,
        passages=worst_passages(comparisons, decode),
    )


def mean(samples: Sequence[Tensor]) -> Figure:
    """Return the mean over all tokens.

    A sample's tokens go together, so the margin counts samples.
    """
    sums = [sample.sum().item() for sample in samples]
    counts = [len(sample) for sample in samples]
    value = sum(sums) / sum(counts)
    freedom = len(samples) - 1
    if not freedom:
        return Figure(value=value, margin=None)
    squares = sum((total - value * count) ** 2 for total, count in zip(sums, counts, strict=True))
    spread = math.sqrt(squares * len(samples) / freedom)
    return Figure(value=value, margin=_student(freedom) * spread / sum(counts))


def _student(freedom: int) -> float:
    """Return the 97.5% point of Student's t, within 2%.

    This is its Cornish-Fisher series, with the last term raised to fit one degree of freedom.
    """
    terms = (1.96, 2.372, 2.823, 2.556, 3.0)
    return sum(term / freedom**power for power, term in enumerate(terms))


def _perplexity(loss: Figure) -> float:
    return math.exp(min(loss.value, 700))  # a broken model's would overflow a float


def _figures(source: Sequence[Predictions], model: Sequence[Predictions]) -> Figures:
    pairs = list(zip(source, model, strict=True))
    added_loss = mean([ours.loss - theirs.loss for theirs, ours in pairs])
    ratio = _perplexity(added_loss)
    margin = None if added_loss.margin is None else ratio * added_loss.margin
    return Figures(
        kl=mean([each.kl for each in model]),
        top1=mean([theirs.choice == ours.choice for theirs, ours in pairs]),
        perplexity_change=Figure(value=ratio - 1, margin=margin),
    )
