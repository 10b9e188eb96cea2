"""A sweep among several workers. Each takes the same runs through `in_lockstep`, so all turn at the same places."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bitlathe.core.project.sweeps import Candidate, CandidateEvent
from bitlathe.core.run.block.calibrator import SharedCalibrator
from bitlathe.core.run.block.memo import Memo
from bitlathe.core.run.pipeline import share
from bitlathe.core.run.preparation import open_source, plan_job
from bitlathe.core.run.sweep.lockstep import EXPORTING, START, Run, in_lockstep, place_of
from bitlathe.core.settings import Job
from bitlathe.core.system.devices import default_threads, tuned
from bitlathe.core.system.ranks import Ranks, WorkerLost

SCRATCH_NAME = ".shared"


class Orders(NamedTuple):
    """What the leader tells the others once it has planned."""

    candidates: Sequence[Candidate]  # those to make, in their order
    commits: Mapping[str, str]  # as in `SweepRecord`


class Team:
    """One worker's side of the runs. Each run has `Ranks` of its own, since one may end while the rest go on."""

    def __init__(self, ranks: Ranks, orders: Orders, folder: Path) -> None:
        self.ranks = {each.name: replace(ranks, has_met=False) for each in orders.candidates}
        self.calibrator = SharedCalibrator(folder / SCRATCH_NAME / str(ranks.rank), len(self.ranks))
        ranks.ended = True

    def run(self, runs: Mapping[str, Run]) -> Iterator[CandidateEvent]:
        return in_lockstep({name: self._in_step(run, self.ranks[name]) for name, run in runs.items()})

    def _in_step(self, run: Run, ranks: Ranks) -> Run:
        """The workers meet before each turn ends, so that a failure is heard in the run that it belongs to."""
        place = START
        try:
            with closing(run):
                for event in run:
                    if place_of(event) > place:
                        place = place_of(event)
                        if not ranks.ended:
                            ranks.collect(None)
                    yield event
                    if place == EXPORTING:  # which goes on only when no run has a block left
                        self.calibrator.clear()
        except Exception as error:
            self.calibrator.clear()  # it may be half made, and not alike on all workers
            ranks.announce(error)
            if ranks.lost and not isinstance(error, WorkerLost):
                raise WorkerLost(str(error)) from error
            raise


def assist_sweep(job: Job, ranks: Ranks) -> None:
    """Do one worker's share of every run. The leader reports a run's failure, which is none of the sweep's."""
    sent: list[Orders | None] = ranks.collect(None)
    orders, memo = sent[0], Memo()
    assert orders
    team = Team(ranks, orders, job.output)

    def run(candidate: Candidate) -> Run:
        planned = yield from plan_job(candidate.job(job), orders.commits.get, memo)
        prepared = yield from open_source(planned, memo)
        yield from share(prepared, team.ranks[candidate.name], team.calibrator)

    with tuned(job.threads or default_threads()):
        deque(team.run({each.name: run(each) for each in orders.candidates}), maxlen=0)
