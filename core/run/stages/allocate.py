"""Choosing each layer's precision: by the mix that was best on held-out text, or by the measurements alone."""

from collections.abc import Iterator
from dataclasses import replace

from bitlathe.core.events import Event
from bitlathe.core.project.workfolder import comparison_path
from bitlathe.core.run.mixes.plans import MixPlans, read_comparison
from bitlathe.core.run.stages.stage import Stage


class AllocateStage(Stage):
    name = "allocate"

    def run(self) -> Iterator[Event]:
        comparison = read_comparison(self.work, comparison_path(self.work.path))
        plan, allocated = MixPlans(self.prepared, self.work).allocate(comparison.best, comparison)
        self.state.prepared = replace(self.prepared, plan=plan)
        yield allocated.model_copy(update={"message": f"{allocated.message} {comparison.describe()}".strip()})
