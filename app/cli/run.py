"""`bitlathe run`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from bitlathe.app.cli.hosts import HostOption, hosted_run
from bitlathe.app.cli.options import Details, EventsFile, with_settings
from bitlathe.app.cli.progress import follow
from bitlathe.core.errors import Refused
from bitlathe.core.project.file import Project, load_project
from bitlathe.core.project.history import in_history
from bitlathe.core.project.recording import recorded
from bitlathe.core.system.program import assists


@with_settings("overwrite", "restart", "allow", "trust_tokenizer_code", "fetch_pictures")
def run(
    project: Annotated[Path, typer.Argument(metavar="PROJECT.bitlathe", help="A project file.")],
    events: EventsFile = None,
    host: HostOption = None,
    details: Details = False,
    **settings: Any,
) -> None:
    """Run a project with no display, and keep the run's log beside it."""
    loaded = load_project(project)
    allow = (*loaded.job.allow, *settings.pop("allow", ()))
    switches = {name: True for name, given in settings.items() if given}
    job = loaded.job.model_copy(update=switches | {"allow": allow})
    if loaded.asks_to_run_code and not job.trust_tokenizer_code:
        job = job.model_copy(update={"trust_tokenizer_code": _consent(loaded)})
    if host is None:
        host = loaded.host
    if host is not None:
        steps = hosted_run(job, host)
    else:
        from bitlathe.core.run import pipeline

        steps = pipeline.run(job)
    steps = in_history(steps, job, host)
    follow(steps if assists() else recorded(steps, project), events, job.output, details)


def _can_ask() -> bool:
    """The ranks that a launcher starts share one terminal."""
    return bool(sys.stdin) and sys.stdin.isatty() and os.environ.get("WORLD_SIZE", "1") == "1"


def _consent(project: Project) -> bool:
    request = f"The project asks to run Python code that comes with the tokenizer of {project.code_owners}."
    if not _can_ask():
        raise Refused(
            f"{request} A file cannot allow that. If you trust the code, add --trust-tokenizer-code; "
            "or else remove trust_tokenizer_code from the project.",
            "trust_tokenizer_code",
        )
    return typer.confirm(f"{request} It can do anything that you can. Run it?", default=False, err=True)
