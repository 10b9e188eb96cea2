"""Score exports against their source, and say whether each may be served."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from bitlathe.core.errors import BitlatheError, RunFailed, SourceChanged
from bitlathe.core.evaluation.assessment import Assessment
from bitlathe.core.evaluation.figures import assess_text
from bitlathe.core.evaluation.limits import NOT_FINITE, checked_scores, warn_if_poor
from bitlathe.core.evaluation.outputs import compare_outputs
from bitlathe.core.evaluation.passages import Decode
from bitlathe.core.evaluation.passes import ModelPass
from bitlathe.core.evaluation.predictions import SampleComparison, compare_predictions
from bitlathe.core.evaluation.tasks.asking import AskingProgress, ask
from bitlathe.core.evaluation.tasks.comparison import compare_marks
from bitlathe.core.evaluation.tasks.task import Task
from bitlathe.core.evaluation.verdict import decide, on_text
from bitlathe.core.evaluation.windows import ScoringText
from bitlathe.core.evaluation.written_answers import with_answers
from bitlathe.core.events import Event, Finding, Phase
from bitlathe.core.network.weights import Weights
from bitlathe.core.system.kernel_checks import SERVING, Fallbacks


class ScoredExport(NamedTuple):
    export: Weights
    rounded: Weights | None = None  # its plain rounding


def score(
    models: Sequence[Weights],
    texts: Sequence[ScoringText],
    scratch: Path,
    device: torch.device,
    decode: Decode,
    tasks: Sequence[Task] = (),
) -> Generator[Event, None, Assessment]:
    """`models` are the original, the export and perhaps its plain rounding. A ruined export raises RunFailed."""
    (result,) = yield from score_each(models[0], [ScoredExport(*models[1:])], texts, scratch, device, decode, tasks)
    return (yield from reported(result))


def reported(result: Assessment | BitlatheError) -> Generator[Event, None, Assessment]:
    """Yield one export's findings, or raise the error that ended its scoring."""
    if isinstance(result, BitlatheError):
        raise result
    yield from result.findings
    return result


def score_each(
    original: Weights,
    exports: Sequence[ScoredExport],
    texts: Sequence[ScoringText],
    scratch: Path,
    device: torch.device,
    decode: Decode,
    tasks: Sequence[Task] = (),
) -> Generator[Event, None, list[Assessment | BitlatheError]]:
    """The original runs once for all. Each export gets the figures that it would get alone, or else its error.

    The first text decides whether an export is ruined; any other is the user's own.
    """
    texts = yield from with_answers(original, texts, device)
    results = _Results(len(exports))
    blocks = len(original.architecture.blocks)
    source = ModelPass(original, texts, scratch / "original", device)
    passes: dict[int, list[ModelPass]] = {}
    for number, scored in enumerate(exports):
        with results.sparing_others(number):
            named = [(name, model) for name, model in scored._asdict().items() if model]
            passes[number] = [ModelPass(model, texts, scratch / f"{name}-{number}", device) for name, model in named]

    runs = {number: each[0].run(range(blocks)) for number, each in passes.items()}
    rounded = [model_pass for each in passes.values() for model_pass in each[1:]]
    for phase in source.run(range(blocks), rounded):
        results.step(runs)
        if not results.going:
            return results.all
        yield phase
    results.step(runs)  # a pass reports before each block, so the last is still to run
    yield from Fallbacks(SERVING).new(device)

    yield Phase(name="evaluate", detail="comparing predictions", done=blocks, total=blocks + 1)
    by_kl: dict[int, list[int]] = {}
    for number in results.going:
        with results.sparing_others(number):
            if original.architecture.task == "generate":
                results.all[number], by_kl[number] = _on_predictions([source, *passes[number]], texts, device, decode)
            else:
                results.all[number] = _on_outputs(original, source, passes[number][0], texts)
    del source, passes, rounded, runs  # their networks may hold a head

    if tasks and results.going:
        yield from _on_tasks(original, exports, tasks, scratch / "tasks", device, results)
    for number, each in results.going.items():
        results.all[number] = replace(each, verdict=decide(each.tasks, each.texts, by_kl.get(number, ())))
    return results.all


class _Results:
    """Each export's assessment so far, or the error that has ended it."""

    def __init__(self, count: int) -> None:
        self.all: list[Assessment | BitlatheError] = [Assessment() for _ in range(count)]

    @property
    def going(self) -> dict[int, Assessment]:
        return {number: each for number, each in enumerate(self.all) if isinstance(each, Assessment)}

    @contextmanager
    def sparing_others(self, number: int) -> Iterator[None]:
        try:
            yield
        except SourceChanged:
            raise
        except BitlatheError as error:
            self.all[number] = error

    def step(self, runs: dict[int, Iterator[Event]]) -> None:
        for number in self.going:
            with self.sparing_others(number):
                next(runs[number], None)


def _on_tasks(
    original: Weights,
    exports: Sequence[ScoredExport],
    tasks: Sequence[Task],
    path: Path,
    device: torch.device,
    results: _Results,
) -> Iterator[Event]:
    """One model after another, so that only one is in memory."""
    progress = AskingProgress(sum(task.requests for task in tasks) * (1 + len(results.going)), who="the original")
    expected = yield from ask(original, tasks, path, device, progress)
    for number, assessment in results.going.items():
        progress.who = f"export {number + 1}" if len(exports) > 1 else "the export"
        with results.sparing_others(number):
            marks = yield from ask(exports[number].export, tasks, path, device, progress)
            compared = [compare_marks(*each) for each in zip(tasks, expected, marks, strict=True)]
            results.all[number] = replace(assessment, tasks=tuple(compared))


def _on_outputs(original: Weights, source: ModelPass, export: ModelPass, texts: Sequence[ScoringText]) -> Assessment:
    scores = []
    for text in texts:
        pairs = zip(source.outputs(text), export.outputs(text), strict=True)
        scores.append(compare_outputs(original.architecture, pairs))
    return Assessment(outputs=scores[0], findings=tuple(own.finding("On your own rows. ") for own in scores[1:]))


def _on_predictions(
    passes: Sequence[ModelPass], texts: Sequence[ScoringText], device: torch.device, decode: Decode
) -> tuple[Assessment, list[int]]:
    """Also returns the places of the user's texts whose KL has a say in the verdict."""

    def compare(text: ScoringText) -> list[SampleComparison]:
        models = [each.log_probabilities(text) for each in passes]
        return compare_predictions(text.samples, models, device)

    first, *own_texts = texts
    comparisons = compare(first)
    scores = checked_scores(comparisons)
    findings = list(warn_if_poor(scores.kl))
    assessed = [assess_text(first, comparisons, decode)]
    by_kl = [0] if first.kind != "general" else []  # `eval --text`
    for text in own_texts:
        comparisons = _finite(compare(text), findings)
        if not comparisons:
            continue
        assessed.append(assess_text(text, comparisons, decode))
        if text.decides:
            by_kl.append(len(assessed) - 1)
            if on_text(assessed[-1], 0).outcome == "worse":  # a few tokens prove nothing
                findings += warn_if_poor(assessed[-1].export.kl.value, " on your own rows")
    return Assessment(scores, tuple(assessed), findings=tuple(findings)), by_kl


def _finite(comparisons: Sequence[SampleComparison], findings: list[Finding]) -> list[SampleComparison]:
    """Leave out the user's rows on which the original itself fails."""
    finite = [each for each in comparisons if each.source.is_finite]
    if broken := len(comparisons) - len(finite):
        message = f"The original model gives NaN or infinite logits on {broken} of your rows, so those are not scored."
        findings.append(Finding(code="eval-data-unscored", severity="warning", message=message, setting="eval_data"))
    if not all(each.export.is_finite for each in finite):
        raise RunFailed(NOT_FINITE)
    return finite
