"""Settling what a job leaves open about its samples: their number, and where they come from."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from bitlathe.core import __version__
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.calibration import extended
from bitlathe.core.errors import Refused
from bitlathe.core.events import Event, Finding, Phase
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.planning.sample_count import growth_notes, needs_extended, sample_count, starter_cost
from bitlathe.core.project.output import work_folder
from bitlathe.core.project.progress import load_progress
from bitlathe.core.project.sweeps import SweepRecord
from bitlathe.core.project.workfolder import logged_start
from bitlathe.core.settings import USUAL_SAMPLES, Job, Sampling
from bitlathe.core.system.locations import EXTENDED

SETTLED = {"samples", "calibration", "pictures"}  # a run's log tells what these came to


class Settled(NamedTuple):
    settings: dict[str, Any]  # that take the place of the job's
    findings: list[Finding]


def settle_samples(job: Job, model: Architecture) -> Generator[Event, None, Settled]:
    """Findings come at once, and again in the result, for the log."""
    recipe = Recipe(job)
    if not recipe.calibrated:
        return Settled({"samples": job.sample_count}, [])
    if begun := next(_begun(job), None):
        return Settled(_as_begun(job, begun), [])
    settled = Settled({"samples": sample_count(model, job)}, list(growth_notes(model, recipe)))
    if not needs_extended(model, job):
        return settled
    yield from settled.findings
    yield Phase(name="prepare", detail="fetching the calibration text")
    try:
        extended.fetch_extended()
    except extended.Unavailable as error:
        message = f"The run has only the starter text, since {error.reason}. {starter_cost(model)}"
        advice = "For a closer export, run it into a new folder with the Hub in reach, or give --calibration more text."
        finding = Finding(
            code="starter-only", severity="warning", message=message, advice=advice, setting="calibration"
        )
        yield finding
        return Settled({"samples": USUAL_SAMPLES}, [finding])
    return Settled(settled.settings | {"calibration": (EXTENDED,)}, settled.findings)


def _as_begun(job: Job, begun: Sampling) -> dict[str, Any]:
    """An unfinished run keeps its samples, whatever the default is now and whether the Hub is in reach."""
    settings: dict[str, Any] = {}
    if job.samples is None:
        settings["samples"] = begun.sample_count
        if not job.calibration and begun.calibration == (EXTENDED,):
            settings["calibration"] = (EXTENDED,)
    if job.calibration and "pictures" not in begun.model_fields_set:  # its release read none
        settings["pictures"] = False
    return settings


def _begun(job: Job) -> Iterator[Sampling]:
    """Yield how this run began, or another candidate of its sweep, since those share their samples."""
    folders = [work_folder(job.output)]
    for output in _candidates(job.output):
        folders += [work_folder(output), output]
    for started in filter(None, map(logged_start, folders)):
        is_discarded = job.restart and started.job.model != job.model
        with suppress(Refused):  # a newer release may know more formats
            if Recipe(started.job).calibrated and not is_discarded:
                yield started.job
    with suppress(Refused):  # opening the work folder says why
        saved = None if job.restart else load_progress(folders[0])
        if saved and saved.release != __version__ and "samples" in saved.inputs:  # its log is lost
            yield Sampling.checked(samples=saved.inputs["samples"])


def _candidates(output: Path) -> list[Path]:
    try:
        return [output.parent / name for name in SweepRecord.load(output.parent).begun]
    except Refused:  # it lies in no sweep's folder
        return []
