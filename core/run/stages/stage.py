"""What every stage of a run has: a name, `run`, and its progress in the work folder."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from bitlathe.core.checkpoint.base import Checkpoint
from bitlathe.core.evaluation.assessment import Assessment
from bitlathe.core.events import Event, Phase
from bitlathe.core.planning.measurements import Measurements
from bitlathe.core.project.progress import StageProgress
from bitlathe.core.project.workfolder import WorkFolder
from bitlathe.core.run.block.calibrator import Calibrator
from bitlathe.core.run.preparation import Prepared
from bitlathe.core.run.scorer import Scorer
from bitlathe.core.system.ranks import Ranks


class EarlierMeasurements(NamedTuple):
    path: Path
    measurements: Measurements


@dataclass
class RunState:
    """What the stages of one run share, and what each leaves for the next."""

    prepared: Prepared  # allocating revises its plan
    ranks: Ranks
    work: WorkFolder  # only the leader writes its progress; the others have it as it first was
    stages: Sequence[type["Stage"]]
    earlier: EarlierMeasurements | None = None
    calibrator: Calibrator = field(default_factory=Calibrator)
    scorer: Scorer = field(default_factory=Scorer)
    export: Checkpoint | None = None
    assessment: Assessment = field(default_factory=Assessment)

    def __post_init__(self) -> None:
        self.prepared.save_features_in(self.work.path)


class Stage(ABC):
    """A stage is made when its turn comes, and goes on from its `progress`.

    One that records none is repeated whenever the run resumes.
    """

    name: ClassVar[str]  # of its record in progress.json
    shared: ClassVar[bool] = False  # every worker runs it, and not the leader alone
    # Stages of one phase fill one progress bar, each by its number of passes over the blocks.
    phase_name: ClassVar[Literal["measure", "quantize"]] = "measure"
    passes: ClassVar[int] = 0

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.prepared = state.prepared
        self.ranks = state.ranks
        self.work = state.work
        self.blocks = len(state.prepared.plan.architecture.blocks)

    @abstractmethod
    def run(self) -> Iterator[Event]: ...

    @property
    def progress(self) -> StageProgress:
        return self.work.progress.stage(self.name)

    def record(self, progress: StageProgress, *written: Path, spent: Collection[Path] = ()) -> None:
        """Save the progress with the files that it rests on. Every worker waits until it is saved."""
        if self.ranks.leads:
            self.work.record(self.work.progress.with_stage(self.name, progress), written, spent)
        self.ranks.collect(None)

    def phase(self, done: int, detail: str) -> Phase:
        """The report that this stage has `done` so many of its steps."""
        alike = [stage for stage in self.state.stages if stage.phase_name == self.phase_name]
        steps = [stage.passes * self.blocks for stage in alike]
        before = sum(steps[: alike.index(type(self))])
        return Phase(name=self.phase_name, detail=detail, done=before + done, total=sum(steps))
