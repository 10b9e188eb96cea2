"""Which stages a recipe needs, and running them in turn."""

from collections.abc import Iterator

from bitlathe.core.events import Event
from bitlathe.core.planning.tuning import may_tune
from bitlathe.core.project.progress import MEASURE, Progress
from bitlathe.core.run.mixes.samples import split_samples
from bitlathe.core.run.preparation import Prepared
from bitlathe.core.run.stages.allocate import AllocateStage
from bitlathe.core.run.stages.backward import BackwardStage
from bitlathe.core.run.stages.compare import CompareStage
from bitlathe.core.run.stages.export import ExportStage
from bitlathe.core.run.stages.measure import MeasureStage
from bitlathe.core.run.stages.quantize import QuantizeStage
from bitlathe.core.run.stages.reuse import ReuseStage
from bitlathe.core.run.stages.score import ScoreStage
from bitlathe.core.run.stages.stage import RunState, Stage
from bitlathe.core.run.stages.tune import StoreTunedStage, TuneStage


def stages_for(prepared: Prepared, progress: Progress, *, reuses: bool = False) -> list[type[Stage]]:
    """A run that `reuses` earlier measurements takes none of its own."""
    recipe = prepared.plan.recipe
    stages: list[type[Stage]] = []
    if recipe.fitted:
        if not progress.stage(MEASURE).finished:
            stages += [ReuseStage] if reuses else [BackwardStage, MeasureStage]
        # Finished blocks have settled the mix.
        if prepared.job.compare_mixes and not progress.sources and split_samples(prepared.samples):
            stages.append(CompareStage)
        stages.append(AllocateStage)
    if recipe.method.refits and BackwardStage not in stages:
        stages.append(BackwardStage)
    stages.append(QuantizeStage)
    if recipe.method.refits:  # with --tune never, shards that were being replaced are still finished
        stages += [TuneStage, StoreTunedStage] if may_tune(recipe) else [StoreTunedStage]
    stages.append(ExportStage)
    if prepared.job.eval:
        stages.append(ScoreStage)
    return stages


def run_stages(state: RunState) -> Iterator[Event]:
    last_shared = [stage for stage in state.stages if stage.shared][-1]
    for stage in state.stages:
        is_mine = stage.shared or state.ranks.leads
        if is_mine and not state.work.progress.stage(stage.name).finished:
            yield from stage(state).run()
        if stage is last_shared:
            state.ranks.finish()
