"""A whole run, as a stream of events. Killed at any moment, the same job goes on where it was."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from bitlathe.core.errors import BadWeights, Refused, RunFailed, SourceChanged
from bitlathe.core.events import Event, Finding, Finished
from bitlathe.core.findings import POOR_QUALITY, apply_allow
from bitlathe.core.project.contents import INCOMING_NAME
from bitlathe.core.project.log import logged
from bitlathe.core.project.output import (
    LOG_NAME,
    check_output,
    claimed_work_folder,
    empty_work_folder,
    publish,
    usable_output,
)
from bitlathe.core.project.privacy import locations, write_public_log
from bitlathe.core.project.progress import load_progress
from bitlathe.core.project.workfolder import WorkFolder, published_events
from bitlathe.core.run.block.calibrator import Calibrator
from bitlathe.core.run.finishing import finish, publishing_findings
from bitlathe.core.run.launch import check_recipe, join_ranks
from bitlathe.core.run.preparation import Prepared, prepare
from bitlathe.core.run.resuming import open_work
from bitlathe.core.run.sampling import SETTLED
from bitlathe.core.run.scorer import Scorer
from bitlathe.core.run.stages.reuse import check_same_measurements, earlier_measurements
from bitlathe.core.run.stages.schedule import run_stages, stages_for
from bitlathe.core.run.stages.stage import RunState
from bitlathe.core.run.starting import changed_machine, started
from bitlathe.core.settings import Job
from bitlathe.core.system.devices import default_threads, tuned
from bitlathe.core.system.disk import remove
from bitlathe.core.system.failures import explained
from bitlathe.core.system.paths import require_unicode
from bitlathe.core.system.ranks import Ranks, WorkerLost


def run(job: Job) -> Generator[Event, None, None]:
    """A run raises Refused before any work, or RunFailed during it. Only rank 0 has events."""
    job = with_usable_paths(job)
    check_recipe(job)
    with join_ranks(job) as (ranks, my_job):
        if ranks.leads:
            refuse_output(job)
            prepared = yield from prepare(my_job)
            yield from lead(job, prepared, ranks, Calibrator(), Scorer())
        else:
            assist(my_job, ranks)


def with_usable_paths(job: Job) -> Job:
    job = job.model_copy(update={"output": usable_output(job.output)})
    for location in locations(job):
        require_unicode(location)
    return job


def refuse_output(job: Job, source_folder: Path | None = None) -> None:
    """A run that died with its export in place may go on, though its output is full."""
    check_output(job.output, source_folder, job.overwrite or bool(published_events(job.output)))


def assist(job: Job, ranks: Ranks) -> None:
    """The whole part of a worker that is not the leader."""

    def steps() -> Iterator[Event]:
        prepared = yield from prepare(job)
        with tuned(job.threads or default_threads()):
            yield from share(prepared, ranks, Calibrator())

    deque(steps(), maxlen=0)


def share(prepared: Prepared, ranks: Ranks, calibrator: Calibrator) -> Iterator[Event]:
    """Do one worker's share of the stages. The leader reports and writes."""
    with explained():
        if work := _leaders_work(prepared, ranks):
            prepared = prepared.resuming(work.progress)
            stages = stages_for(prepared, work.progress)
            yield from run_stages(RunState(prepared, ranks, work, stages, calibrator=calibrator))


def _leaders_work(prepared: Prepared, ranks: Ranks) -> WorkFolder | None:
    """The leader's work folder, which every worker must see, and with the same inputs. None if nothing is left."""
    inputs = prepared.fresh_progress().inputs  # hashed now, while the leader hashes its own
    sent: list[WorkFolder | None] = ranks.collect(None)
    work = sent[0]
    if work is None:
        return None
    if not work.staged.is_dir():
        raise Refused(f"{work.path} is not visible here. Put the output on a file system that all machines share.")
    if work.progress.inputs != inputs:
        raise Refused("The model, settings or calibration data differ from the first worker's. Give all the same.")
    return work


def lead(
    job: Job, prepared: Prepared, ranks: Ranks, calibrator: Calibrator, scorer: Scorer
) -> Generator[Event, None, None]:
    """`job` is the whole run's, as it was given; the prepared one names this worker's device and threads."""
    job = job.model_copy(update=prepared.job.model_dump(include=SETTLED))
    refuse_output(job, prepared.checkpoint.folder)
    earlier = earlier_measurements(prepared) if prepared.plan.recipe.fitted else None
    with explained(), claimed_work_folder(job.output) as folder:
        fresh = prepared.fresh_progress(ranks.size)
        published = published_events(job.output)
        saved = load_progress(folder) if published else None
        if saved:  # the run died after putting its export in place
            remove(job.output / INCOMING_NAME)
            empty_work_folder(folder)
            if saved.inputs == fresh.inputs:
                ranks.finish()
                yield from published
                return
        check_output(job.output, None, job.overwrite, thorough=True)
        work, findings = yield from open_work(prepared, folder, fresh)
        check_same_measurements(prepared, work, earlier)
        prepared = prepared.resuming(work.progress)
        prepared = replace(prepared, findings=[*prepared.findings, *findings])
        stages = stages_for(prepared, work.progress, reuses=earlier is not None)
        state = RunState(prepared, ranks, work, stages, earlier, calibrator, scorer)

        same_workers = len(work.progress.lengths) == ranks.size
        threads = work.progress.batching.threads if same_workers else default_threads()
        with tuned(prepared.job.threads or threads):
            for event in logged(_run_to_the_end(job, state), folder / LOG_NAME):
                if not isinstance(event, Finished):
                    yield event
        write_public_log(folder / LOG_NAME, work.outgoing / LOG_NAME)
        publish(folder, job.output, job.overwrite, work.progress.digests)
        work.close()
    yield event  # Finished, now that it is true


def _run_to_the_end(job: Job, state: RunState) -> Iterator[Event]:
    """All that is logged. The findings are collected for the card and the last event."""
    began = time.monotonic() - state.work.progress.seconds
    findings: list[Finding] = []
    with explained(), closing(_start_and_run(job, state)) as events:
        for event in events:
            graded = _graded(event, job)
            if isinstance(graded, Finding):
                findings.append(graded)
            yield graded
        state.prepared.checkpoint.check_unchanged()  # each read has checked only its own file
        seconds = time.monotonic() - began
        yield finish(job, state.prepared, state.work, state.assessment, seconds, findings)


def _start_and_run(job: Job, state: RunState) -> Generator[Event, None, None]:
    prepared, ranks, work = state.prepared, state.ranks, state.work
    yield started(job, prepared, work.progress, ranks)
    yield from prepared.findings
    yield from publishing_findings(prepared)
    yield from changed_machine(prepared, work.progress, ranks)
    try:
        ranks.collect(work)  # for the others' `_leaders_work`
        yield from run_stages(state)
    except RunFailed as error:
        if isinstance(error, BadWeights):
            yield _nan_alert(error, work.progress.blocks_done)
        if not isinstance(error, WorkerLost | SourceChanged):
            work.blame_model()
        raise


def _graded(event: Event, job: Job) -> Event:
    """Scoring only warns of a poor export. For a run, that is an error unless it is allowed."""
    if isinstance(event, Finding) and event.code == POOR_QUALITY:
        return apply_allow([event.model_copy(update={"severity": "error"})], job.allow)[0]
    return event


def _nan_alert(error: BadWeights, block: int) -> Finding:
    advice = "The run stops; nothing of this block is written."
    return Finding(
        code="nan-weights", severity="error", module=error.module, message=str(error), advice=advice, block=block
    )
