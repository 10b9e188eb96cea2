"""Scoring the export, as it is read back from disk."""

from collections.abc import Iterator

from bitlathe.core.events import Event
from bitlathe.core.project.output import SCORING_NAME
from bitlathe.core.run.stages.stage import Stage


class ScoreStage(Stage):
    name = "score"

    def run(self) -> Iterator[Event]:
        scratch = self.work.path / SCORING_NAME
        scratch.mkdir(exist_ok=True)
        assert self.state.export
        assessment = yield from self.state.scorer.score(self.prepared, self.state.export, scratch)
        if assessment.outputs:
            yield assessment.outputs.finding()
        self.state.assessment = assessment
