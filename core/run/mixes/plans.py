"""The plan of each mix, from a run's measurements."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from bitlathe.core.architecture.description import EXPERT
from bitlathe.core.engines.units import Place
from bitlathe.core.events import Finding, LayerDone
from bitlathe.core.exports.gguf.writer import header_bytes
from bitlathe.core.exports.writer import written_bits
from bitlathe.core.planning.allocation import allocate
from bitlathe.core.planning.measurements import MEASUREMENTS_NAME, Measurements, read_measurements
from bitlathe.core.planning.mixes import Comparison, Mix, all_alike, among_neighbours
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.type_choice import allocate_types
from bitlathe.core.planning.typed_plan import TypedPlan
from bitlathe.core.project.workfolder import WorkFolder
from bitlathe.core.run.preparation import Prepared


class MixPlans:
    """The mixes differ only in the blocks. The head and the embedding get what their own measurements say."""

    def __init__(self, prepared: Prepared, work: WorkFolder) -> None:
        self._prepared, self._work = prepared, work
        self._measurements = read_measurements(work.staged / MEASUREMENTS_NAME)
        if types := prepared.plan.recipe.format.tensor_types:
            self._measurements = self._measurements.in_all(types)

    def allocate(self, mix: Mix, comparison: Comparison) -> tuple[Plan, Finding]:
        """The blocks that are finished stay as they were written."""
        plan = self._prepared.plan
        if mix == "alone":
            return self._allocate(plan, self._measurements, keeps_written=True)
        measurements = all_alike(plan)
        if mix == "neighbours":
            measurements = among_neighbours(self._measurements, self._alone, comparison.shares)
        return self._allocate(self._alone if isinstance(plan, TypedPlan) else plan, measurements, keeps_written=True)

    @cached_property
    def _alone(self) -> Plan:
        return self._allocate(self._prepared.plan, self._measurements, keeps_written=False)[0]

    def _allocate(self, plan: Plan, measurements: Measurements, *, keeps_written: bool) -> tuple[Plan, Finding]:
        finished = self._work.progress.sources if keeps_written else {}
        if isinstance(plan, TypedPlan):
            return allocate_types(plan, measurements, self._header_bytes, self._written_types(finished))
        return allocate(plan, measurements, written_bits(self._work.staged, plan, finished))

    @cached_property
    def _header_bytes(self) -> int:
        prepared = self._prepared
        assert isinstance(prepared.plan, TypedPlan)
        return header_bytes(prepared.plan, prepared.weights, prepared.job.trust_tokenizer_code)

    def _written_types(self, finished: Mapping[int, str]) -> dict[Place, str]:
        """The finished blocks' events tell. Their shards do not, as several types have the same size."""
        found = {}
        for index in finished:
            linears = self._prepared.plan.architecture.blocks[index].linears
            names = {each.name.replace(f".{EXPERT}", ""): each.name for each in linears}
            for event in self._work.events_of(index):
                if isinstance(event, LayerDone) and event.block_type:
                    found[index, names[event.projection]] = event.block_type
        return found


def read_comparison(work: WorkFolder, path: Path) -> Comparison:
    """An empty one, unless the progress vouches for the file."""
    is_saved = work.name_of(path) in work.progress.digests
    return Comparison.model_validate_json(path.read_bytes()) if is_saved else Comparison()
