"""A run's events as they may be published: in the export's log, its card, or a report that is saved there.

Numbers and switches pass. Text passes only where it is listed here or its kind of finding is public,
so that a new field, setting or finding is withheld until someone has looked at it.
"""

import os
import shlex
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from bitlathe.core.events import (
    BlockDone,
    Event,
    Failed,
    Finding,
    Finished,
    LayerDone,
    Phase,
    Started,
    TaskAssessment,
    TextAssessment,
    parse_event,
)
from bitlathe.core.finding_kinds import KINDS, kind_of
from bitlathe.core.settings import PATH_SETTINGS, SETTINGS, Job, listed_values
from bitlathe.core.system.disk import write_atomically
from bitlathe.core.system.locations import DATASET_PRESETS, EXTENDED, STARTER
from bitlathe.core.system.program import shell_line
from bitlathe.core.system.upload import upload_line

AnyEvent = TypeVar("AnyEvent", bound=Event)
HERE = "."  # the export, wherever it lies
WITHHELD = "(not published)"
# Settings whose text is refused unless it is one of our names, or a number with a unit.
_NAMED_SETTINGS = ("engine", "gpu", "gpu_memory", "format", "attention_format", "size", "method", "device")
_TEXTS: dict[type[BaseModel], tuple[str, ...]] = {
    Started: ("release", "family", "method", "device", "dtype", "commits"),
    Phase: ("name",),
    LayerDone: ("module", "projection", "search", "block_type"),
    BlockDone: (),
    Finding: ("code", "severity", "setting"),
    Finished: ("scores", "checks", "cautions", "verdict"),
    Failed: ("setting",),
}


def locations(job: Job) -> list[str]:
    """Every path or Hub id that the job names."""
    found: list[object] = []
    for name in PATH_SETTINGS:
        value = getattr(job, name)
        found += value if isinstance(value, tuple) else [value]
    return [str(each) for each in found if each]


def write_public_log(log: Path, destination: Path) -> None:
    def write(partial: Path) -> None:
        with log.open("rb") as lines, partial.open("wb") as file:
            for line in lines:
                file.write(f"{public(parse_event(line)).model_dump_json()}\n".encode())

    write_atomically(destination, write)


def public(event: AnyEvent) -> AnyEvent:
    values = _numbers_and(_TEXTS[type(event)], event)
    if isinstance(event, Started):
        values["job"] = _public_job(event.job, event.commits)
    elif isinstance(event, Finding):
        values |= _finding_texts(event)
    elif isinstance(event, Finished):
        values |= _finished_at(event, HERE)
        values["assessments"] = [_without_users_text(each) for each in event.assessments]
        values["tasks"] = [_counts_alone(each) for each in event.tasks]
    elif isinstance(event, Failed):
        values["message"] = "The reason is not published."
    return type(event)(**values)


def _without_users_text(assessment: TextAssessment) -> TextAssessment:
    if assessment.text == "general":
        return assessment
    return assessment.model_copy(update={"passages": (), "source": ""})


def _counts_alone(task: TaskAssessment) -> TaskAssessment:
    source = task.source if task.standard else WITHHELD
    return TaskAssessment(**_numbers_and(["kind"], task), source=source)


def _numbers_and(texts: Collection[str], record: BaseModel) -> dict[str, Any]:
    return {name: value for name, value in record if name in texts or isinstance(value, int | float | None)}


def _finding_texts(finding: Finding) -> dict[str, str]:
    if kind_of(finding.code).public:
        return {"module": finding.module, "message": finding.message, "advice": finding.advice}
    return {"message": "Its details are in the run's own record, which is not published."}


def _public_job(job: Job, from_hub: Collection[str]) -> Job:
    values = _numbers_and([*_NAMED_SETTINGS, *filter(listed_values, SETTINGS)], job)
    data = (STARTER, EXTENDED, *DATASET_PRESETS)
    known = {"model": from_hub, "adapter": from_hub, "calibration": data, "eval_data": data}
    for name, value in job:
        if name in values:
            continue
        words = known.get(name, ())
        if isinstance(value, tuple):
            values[name] = tuple(each if each in words else WITHHELD for each in value)
        else:
            values[name] = value if value in words else WITHHELD
    values["output"] = HERE
    values["allow"] = [code for code in job.allow if code in KINDS]
    return Job.model_validate(values)


def _finished_at(event: Finished, output: str) -> dict[str, Any]:
    """The commands, for the export in another place.

    One that does not name the export as ours do is left out.
    """
    serve, others = "", []
    with suppress(ValueError):  # its quotes do not close
        serve = _moved(event.serve_command, event.output, output)
        for heading, command in event.other_commands:
            names_a_path = "/" in command or "\\" in command
            if moved := _moved(command, event.output, output) if names_a_path else command:
                others.append((heading, moved))
    upload = upload_line(Path(output)) if event.upload_command else ""
    return {"output": output, "serve_command": serve, "other_commands": tuple(others), "upload_command": upload}


def _moved(command: str, old: str, new: str) -> str:
    words = shlex.split(command, posix=os.name != "nt")
    if os.name == "nt":
        words = [word.strip('"') for word in words]
    if not any(word == old or _is_in(word, old) or repr(old) in word for word in words):
        return ""
    return shell_line([_moved_word(word, old, new) for word in words])


def _moved_word(word: str, old: str, new: str) -> str:
    """A word may be the export, a file in it, or Python code that names it."""
    if word == old:
        return new
    if _is_in(word, old):
        return new + word.removeprefix(old)
    return word.replace(repr(old), repr(new))


def _is_in(word: str, folder: str) -> bool:
    return word == f"{folder}{os.sep}{Path(word).name}"


def located(event: AnyEvent, export: Path) -> AnyEvent:
    """An event of an export's own log, about the folder in which that export lies now."""
    changes: dict[str, Any] = {}
    if isinstance(event, Started):
        changes["job"] = event.job.model_copy(update={"output": export})
    if isinstance(event, Finished):
        changes |= _finished_at(event, str(export))
    return cast(AnyEvent, event.model_copy(update=changes))
