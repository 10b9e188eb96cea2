"""A sweep: each candidate is an ordinary run into a folder of its own, and resumes as one."""

import shutil
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from filelock import FileLock, Timeout

from bitlathe.core.checkpoint.origin import find_origin
from bitlathe.core.errors import BitlatheError, Refused, RunFailed
from bitlathe.core.events import Event, Failed, Finding, Finished, Started, parse_event
from bitlathe.core.findings import apply_allow, fail_for_errors, refuse_errors
from bitlathe.core.project.log import failure
from bitlathe.core.project.output import LOG_NAME, work_folder
from bitlathe.core.project.privacy import located
from bitlathe.core.project.progress import Progress
from bitlathe.core.project.sweeps import (
    REPORT_NAME,
    Begun,
    Candidate,
    CandidateEvent,
    CandidateResult,
    SweepEvent,
    SweepFinished,
    SweepRecord,
    SweepStarted,
    advised_candidates,
    check_candidates,
)
from bitlathe.core.project.workfolder import logged_start, room_for_run
from bitlathe.core.report.sweep import recommend, refuse_other_page, write_page
from bitlathe.core.run.block.memo import Memo
from bitlathe.core.run.launch import check_recipe, join_ranks
from bitlathe.core.run.pipeline import lead, refuse_output, with_usable_paths
from bitlathe.core.run.preparation import Planned, Prepared, digest, open_source, plan_job
from bitlathe.core.run.scorer import SharedScorer, scored_rows
from bitlathe.core.run.sweep.workers import SCRATCH_NAME, Orders, Team, assist_sweep
from bitlathe.core.settings import Job, Target
from bitlathe.core.system.devices import default_threads, tuned
from bitlathe.core.system.disk import describe_bytes, free_disk
from bitlathe.core.system.failures import explained
from bitlathe.core.system.ranks import Ranks

LOCK_NAME = ".lock"
Events = Generator[Event | SweepEvent, None, None]
T = TypeVar("T")


def sweep(job: Job, candidates: Sequence[Candidate] = ()) -> Events:
    """`job.output` is the sweep's folder. With no candidates, the advice supplies them.

    Raises if no candidate gives an export. Otherwise the last event is `SweepFinished`. Only rank 0 has events.
    """
    job = with_usable_paths(job)
    check_candidates(candidates)
    with join_ranks(job, "--sweep") as (ranks, my_job):
        if not ranks.leads:
            assist_sweep(my_job, ranks)
            return
        state = _Sweep(job, my_job, ranks)
        if not candidates:
            candidates = yield from state.advised()
        yield SweepStarted(output=str(job.output), candidates=tuple(candidates))
        with closing(state.run(candidates)) as events:
            for event in events:
                if isinstance(event, CandidateEvent):
                    state.note(event)
                yield event
        result = state.result(candidates)
    yield result


class _Sweep:
    def __init__(self, job: Job, my_job: Job, ranks: Ranks) -> None:
        """`my_job` names the leader's own device and threads."""
        self._my_job, self._ranks = my_job, ranks
        self._job, self._folder = job, job.output
        self._record = SweepRecord.load(job.output)
        refuse_other_page(job.output / REPORT_NAME)
        self._memo = Memo()
        self._inputs: dict[str, str] = {}  # by candidate, as in `Begun`
        self._findings: dict[str, list[Finding]] = {}
        self._finished: dict[str, Finished] = {}
        self._failed: dict[str, Failed] = {}

    def advised(self) -> Generator[Event, None, list[Candidate]]:
        job = self._job
        find = partial(find_origin, job.model, job.revision, job.adapter, self._record.commits.get)
        origin = yield from self._memo.get("origin", find)
        survey = self._memo.value("survey", origin.survey)
        target = Target(**job.model_dump(include=set(Target.model_fields)))
        return advised_candidates(survey.architecture, target, survey.carried_headers)

    def run(self, candidates: Sequence[Candidate]) -> Events:
        named = {each.name: each for each in candidates}
        jobs = {name: each.job(self._job) for name, each in named.items()}
        planned: dict[str, Planned] = {}
        for name, job in jobs.items():
            try:
                if name not in self._record.begun:
                    refuse_output(job)
                check_recipe(job)
                mine = named[name].job(self._my_job)
                planned[name] = yield from _named(name, plan_job(mine, self._record.commits.get, self._memo))
            except Refused as error:
                yield CandidateEvent(name=name, event=failure(error))
        yield from self._check_disk(planned)

        prepared: dict[str, Prepared] = {}
        for name, each in planned.items():
            try:
                prepared[name] = yield from _named(name, open_source(each, self._memo))
            except Refused as error:
                yield CandidateEvent(name=name, event=failure(error))
        if prepared:
            with explained(), self._claimed(), tuned(self._my_job.threads or default_threads()):
                yield from self._make(named, jobs, prepared)

    def note(self, message: CandidateEvent) -> None:
        name, event = message.name, message.event
        if isinstance(event, Started):
            self._record.begun[name] = Begun(inputs=self._inputs[name], time=event.time)
            self._record.save(self._folder)
        elif isinstance(event, Finding):
            self._findings.setdefault(name, []).append(event)
        elif isinstance(event, Failed):
            self._failed[name] = event
        elif isinstance(event, Finished):
            self._finished[name] = event
            try:
                fail_for_errors(self._findings.get(name, ()), event.output)
            except RunFailed as error:
                self._failed[name] = failure(error)

    def result(self, candidates: Sequence[Candidate]) -> SweepFinished:
        if not self._finished:
            raise _no_export(self._failed)
        outcomes = tuple(
            CandidateResult(candidate=each, finished=self._finished.get(each.name), failed=self._failed.get(each.name))
            for each in candidates
        )
        recommended, reason = recommend(outcomes)
        page = self._folder / REPORT_NAME
        result = SweepFinished(
            output=str(self._folder), outcomes=outcomes, recommended=recommended, reason=reason, report=str(page)
        )
        write_page(result, page)
        return result

    def _check_disk(self, planned: dict[str, Planned]) -> Iterator[Finding]:
        """All the runs fill the disk at once, and the shared files are as large as one run's own."""
        to_make = [each for each in planned.values() if self._job.overwrite or not logged_start(each.job.output)]
        free = free_disk(self._folder)
        filled = sum(room_for_run(each.job.output) - free for each in to_make)
        shared = max((each.estimate.disk_bytes - each.plan.size_bytes for each in to_make), default=0)
        needed = sum(each.estimate.disk_bytes for each in to_make) + shared - filled
        if needed > free:
            shortage = Finding(
                code="low-disk",
                severity="error",
                message=f"The {len(to_make)} candidates need about {describe_bytes(needed)} of disk, "
                f"and {describe_bytes(free)} is free.",
                advice="Make room, leave some out, or choose a folder on another disk.",
                setting="output",
            )
            refuse_errors([shortage], self._job.allow)
            yield from apply_allow([shortage], self._job.allow)

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        """Lock the sweep's folder, and give each worker a folder for the files that its runs share."""
        if not self._record.begun:
            self._record.save(self._folder)  # first, as it marks the folder as ours
        scratch = self._folder / SCRATCH_NAME
        try:
            lock = FileLock(self._folder / LOCK_NAME, thread_local=False).acquire(blocking=False)
        except Timeout:
            raise Refused(f"Another sweep is writing to {self._folder}. Wait for it, or choose another.") from None
        with lock:
            try:
                for rank in range(self._ranks.size):
                    (scratch / str(rank)).mkdir(parents=True, exist_ok=True)
                yield
            finally:
                shutil.rmtree(scratch, ignore_errors=True)  # after an interrupt, other workers may still be writing

    def _make(
        self, candidates: dict[str, Candidate], jobs: dict[str, Job], prepared: dict[str, Prepared]
    ) -> Iterator[CandidateEvent]:
        together = []
        for name, each in prepared.items():
            progress = each.fresh_progress()
            self._record.commits |= progress.commits
            self._inputs[name] = _inputs(each, progress)
            if earlier := self._earlier_events(name, jobs[name].output):
                yield from (CandidateEvent(name=name, event=event) for event in earlier)
            else:
                together.append(name)
        together.sort(key=lambda name: _calibration_kind(prepared[name]))
        orders = Orders([candidates[name] for name in together], self._record.commits)
        self._ranks.collect(orders)
        team = Team(self._ranks, orders, self._folder)
        shared = team.calibrator, SharedScorer()
        yield from team.run({name: lead(jobs[name], prepared[name], team.ranks[name], *shared) for name in together})

    def _earlier_events(self, name: str, output: Path) -> list[Event]:
        """The log of a candidate that this sweep has already made from the same inputs."""
        started = logged_start(output)
        if started and self._record.begun.get(name) == Begun(inputs=self._inputs[name], time=started.time):
            with suppress(OSError, ValueError):
                lines = (output / LOG_NAME).read_bytes().splitlines()
                if not work_folder(output).exists():  # else the run has yet to tidy up
                    return [located(parse_event(line), output) for line in lines]
        return []


def _named(name: str, steps: Generator[Event, None, T]) -> Generator[CandidateEvent, None, T]:
    with closing(steps):
        while True:
            try:
                yield CandidateEvent(name=name, event=next(steps))
            except StopIteration as end:
                return cast(T, end.value)


def _calibration_kind(prepared: Prepared) -> tuple[object, ...]:
    """Runs that calibrate alike must follow one another, since only the latest calibration is held."""
    method, plan = prepared.plan.recipe.method, prepared.plan
    return method.refits, method.compensates, plan.target.kv_cache, str(plan.config_changes)


def _inputs(prepared: Prepared, progress: Progress) -> str:
    job = prepared.job
    target = job.model_dump(mode="json", include=set(Target.model_fields) - {"allow"})
    return digest([progress.inputs, target, scored_rows(prepared)])


def _no_export(failed: dict[str, Failed]) -> BitlatheError:
    """A cause that all share, such as a missing model, is given once."""
    first, *others = failed.values()
    message = first.message
    if any(each.message != message for each in others):
        message = "No candidate gave an export. " + " ".join(f"{name}: {each.message}" for name, each in failed.items())
    refused = all(each.status == Refused.exit_status for each in failed.values())
    return Refused(message, first.setting) if refused else RunFailed(message)
