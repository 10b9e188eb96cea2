"""Scoring a run's export, alone or with those of a sweep's other runs."""

from collections.abc import Generator
from pathlib import Path

from bitlathe.core.errors import BitlatheError
from bitlathe.core.evaluation.assessment import Assessment
from bitlathe.core.evaluation.scoring import ScoredExport, reported, score_each
from bitlathe.core.events import Event, Phase
from bitlathe.core.network.weights import Weights
from bitlathe.core.run.preparation import Prepared, digest

Results = list[Assessment | BitlatheError]


class Scorer:
    def score(self, prepared: Prepared, export: Weights, scratch: Path) -> Generator[Event, None, Assessment]:
        """A ruined export raises RunFailed."""
        result = yield from self._result(prepared, ScoredExport(export, *prepared.baselines), scratch)
        return (yield from reported(result))

    def _result(
        self, prepared: Prepared, scored: ScoredExport, scratch: Path
    ) -> Generator[Event, None, Assessment | BitlatheError]:
        (result,) = yield from _score(prepared, [scored], scratch)
        return result


class SharedScorer(Scorer):
    """Each run reports that it is ready, and waits. The first to go on scores all that have its rows."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[ScoredExport]] = {}  # by the digest of their rows
        self._results: dict[Weights, Assessment | BitlatheError] = {}

    def _result(
        self, prepared: Prepared, scored: ScoredExport, scratch: Path
    ) -> Generator[Event, None, Assessment | BitlatheError]:
        waiting = self._waiting.setdefault(scored_rows(prepared), [])
        waiting.append(scored)
        try:
            yield Phase(name="evaluate", detail="with the other candidates")
            if scored.export not in self._results:
                results = yield from _score(prepared, waiting, scratch)
                self._results |= zip((each.export for each in waiting), results, strict=True)
        finally:
            waiting.remove(scored)
        return self._results.pop(scored.export)


def scored_rows(prepared: Prepared) -> str:
    """A digest of all that a run's export is scored on."""
    parts = [text.samples for text in prepared.texts.scoring] + [task.samples for task in prepared.texts.tasks]
    return digest([(each.ids, each.shown and each.shown.digests) for samples in parts for each in samples])


def _score(prepared: Prepared, exports: list[ScoredExport], scratch: Path) -> Generator[Event, None, Results]:
    texts, device = prepared.texts, prepared.network.device
    return score_each(prepared.checkpoint, exports, texts.scoring, scratch, device, texts.decode, texts.tasks)
