"""`bitlathe quantize`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from bitlathe.app.cli.hosts import HostOption, hosted_run
from bitlathe.app.cli.options import EVERY, Details, EventsFile, with_settings
from bitlathe.core.errors import BitlatheError
from bitlathe.core.settings import Job


@with_settings(*EVERY)
def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub id.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT", help="A new folder for the export.")],
    events: EventsFile = None,
    host: HostOption = None,
    details: Details = False,
    **settings: Any,
) -> None:
    """Quantize a model. After an interruption, the same command resumes."""
    job = Job.checked(model=model, output=output, **settings)
    from bitlathe.app.cli.progress import follow
    from bitlathe.core.project.history import in_history

    if host is not None:
        follow(in_history(hosted_run(job, host), job, host), events, job.output, details)
        return
    from bitlathe.core.run.pipeline import run

    follow(in_history(run(job), job), events, job.output, details)


def rank(sweep: Annotated[bool, typer.Option("--sweep")] = False) -> None:
    """One of the workers that `--workers` starts."""
    from bitlathe.core.run.launch import joined, orders
    from bitlathe.core.run.pipeline import assist
    from bitlathe.core.run.sweep.workers import assist_sweep

    job, number, size, meeting = orders()
    # The leader reports any error.
    with suppress(BitlatheError), joined(job, number, size, meeting) as ranks:
        (assist_sweep if sweep else assist)(job, ranks)
