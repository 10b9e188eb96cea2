"""An export's scores in words, the same in the window, the report and the terminal.

The words claim no more than the margins allow.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bitlathe.core.events import Figure, Passage, ScoredToken, TextAssessment
from bitlathe.core.report.verdict import WITH_PICTURES, Scored
from bitlathe.core.report.wording import plural
from bitlathe.core.system.text import printable

TITLES = {
    "eval-data": "On your own task's rows",
    "unused-rows": "On your rows that calibration did not use",
    "general": "On general text",
}
PASSAGE_KEY = (
    "The stronger a token's shade, the more the two models' predictions differ there. "
    "It is underlined where they would pick different tokens. Hover for both picks."
)
CAVEATS = (
    "± is the 95% margin.",
    "KL measures closeness to the original, not whether its answers are right.",
)
ONE_SAMPLE = "One sample gives no margin, so nothing can be concluded from it. Score more rows."
FEW_SAMPLES = 8
FULL_SHADE_KL = 2.0
FULL_SHADE = 0.55  # text stays legible on this much colour


class FigureRow(NamedTuple):
    name: str
    values: list[str]  # under `headings`
    meaning: str


def own_first(scored: Scored) -> list[TextAssessment]:
    return sorted(scored.assessments, key=lambda each: each.text == "general")


def title(assessment: TextAssessment) -> str:
    rows = f"On {printable(assessment.source)}" if assessment.source else TITLES[assessment.text]
    return rows + WITH_PICTURES * assessment.pictures


def extent(assessment: TextAssessment) -> str:
    whose = " of the assistant's answers" if assessment.answers_only else ""
    return f"{plural(assessment.tokens, 'token')}{whose}, in {plural(assessment.samples, 'sample')}."


def headings(assessment: TextAssessment) -> list[str]:
    return ["This export", "Plain rounding"] if assessment.rounded else ["This export"]


def figure_rows(assessment: TextAssessment) -> list[FigureRow]:
    models = [each for each in (assessment.export, assessment.rounded) if each]
    return [
        FigureRow(
            "Same next token",
            [_with_margin(each.top1, ".1%") for each in models],
            "How often it picks the token that the original would.",
        ),
        FigureRow(
            "KL divergence",
            [_kl(each.kl) for each in models],
            "How far its predictions are from the original's; 0 is identical.",
        ),
        FigureRow(
            "Perplexity change",
            [_with_margin(each.perplexity_change, "+.1%") for each in models],
            f"How much more the text surprises it. The original's is {assessment.source_perplexity:,.2f}.",
        ),
    ]


def terminal_line(assessment: TextAssessment) -> str:
    kl, top1 = _kl(assessment.export.kl), assessment.export.top1.value
    return f"{title(assessment)}: KL {kl}, top-1 agreement {top1:.1%}, on {plural(assessment.tokens, 'token')}."


def terminal_lines(assessment: TextAssessment) -> Iterator[str]:
    yield f"{title(assessment)}. {extent(assessment)}"
    for row in figure_rows(assessment):
        rounded = f"plain rounding {row.values[1]}" if assessment.rounded else ""
        yield f"  {row.name:<20}{row.values[0]:<20}{rounded}".rstrip()
    for sentence in meaning(assessment):
        yield f"  {sentence}"


def _with_margin(figure: Figure, form: str) -> str:
    margin = "" if figure.margin is None else f" ± {figure.margin:{form.lstrip('+')}}"
    return f"{figure.value:{form}}{margin}"


def _kl(figure: Figure) -> str:
    """An 8-bit export's KL would round to nothing in four places."""
    return _with_margin(figure, ".6f" if abs(figure.value) < 0.001 else ".4f")


def meaning(assessment: TextAssessment) -> list[str]:
    """Say what the figures mean, in a sentence each."""
    export = assessment.export
    if export.top1.margin is None:
        share = 1 - export.top1.value
        return [f"It picked another token than the original {share:.1%} of the time.", ONE_SAMPLE]
    sentences = [_agreement(export.top1), _surprise(export.perplexity_change), _against_rounding(assessment)]
    if assessment.samples < FEW_SAMPLES:
        sentences.append("With so few samples, the margins themselves are rough.")
    return sentences


def _interval(figure: Figure) -> tuple[float, float]:
    margin = math.inf if figure.margin is None else figure.margin
    return figure.value - margin, figure.value + margin


def _agreement(top1: Figure) -> str:
    if top1.value >= 1:
        return "It picked the same token as the original every time here."
    low, high = _interval(top1)
    least, most = max(1 - high, 0), min(1 - low, 1)
    return f"It picks another token than the original {least:.1%} to {most:.1%} of the time."


def _surprise(change: Figure) -> str:
    low, high = _interval(change)
    if low > 0:
        return f"It predicts this text worse than the original does, by {low:.1%} to {high:.1%} in perplexity."
    if high < 0:
        return f"Its perplexity is {-high:.1%} to {-low:.1%} lower, which is a change and need not be a gain."
    return f"Its perplexity cannot be told from the original's: the change may be from {low:+.1%} to {high:+.1%}."


def _against_rounding(assessment: TextAssessment) -> str:
    saved = assessment.kl_saved
    if saved is None:
        return "There is no plain rounding to compare it with."
    low, high = _interval(saved)
    gap = _kl(Figure(value=abs(saved.value), margin=saved.margin))
    if low > 0:
        return f"It is closer to the original than plain rounding is, by {gap} in KL."
    if high < 0:
        return f"Plain rounding is closer to the original, by {gap} in KL, so calibration did harm here."
    return "These samples cannot tell it from plain rounding."


def caveats(scored: Scored) -> list[str]:
    notes = list(CAVEATS)
    if not scored.tasks and all(each.text == "general" for each in scored.assessments):
        notes.append("None of your own rows were scored: give some in Score on (--eval-data).")
    return notes


def readable(text: str) -> str:
    return printable(text.replace("\r\n", "\n"))


def quoted(token: str) -> str:
    return "“" + printable(token).replace("\n", "↵").replace("\t", "⇥") + "”"


def parts(token: ScoredToken) -> bool:
    return token.source_choice != token.export_choice


def shade(token: ScoredToken) -> float:
    """Return an opacity, on one scale for all runs, so that a close export looks pale."""
    return FULL_SHADE * (min(token.kl / FULL_SHADE_KL, 1.0) ** 0.75 if token.kl > 0 else 0.0)


def describe_token(token: ScoredToken) -> str:
    picks = f"both expect {quoted(token.source_choice)}"
    if parts(token):
        picks = f"the original expects {quoted(token.source_choice)} and the export {quoted(token.export_choice)}"
    return f"At {quoted(token.text)}, {picks} (KL {token.kl:.3g})."


def describe_passage(passage: Passage) -> str:
    """Describe a passage by its worst token."""
    worst = max(passage.tokens, key=lambda token: token.kl, default=None)
    return describe_token(worst) if worst else ""
