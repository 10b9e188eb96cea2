"""`bitlathe sweep`."""

import json
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from bitlathe.app.cli.hosts import HostOption, detached_on
from bitlathe.app.cli.options import EVERY, with_settings
from bitlathe.app.jobs.candidates import parse_candidate
from bitlathe.app.jobs.messages import Message, Run
from bitlathe.core.errors import RunFailed
from bitlathe.core.project.sweeps import check_candidates
from bitlathe.core.settings import Job
from bitlathe.core.system.program import assists

CANDIDATE_HELP = (
    'The options in which one export differs, such as "--format gptq --group-size 32". May be repeated. '
    "With none, the advice supplies about three."
)


@with_settings(*EVERY)
def sweep(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub id.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="A new folder for the exports.")],
    candidate: Annotated[list[str] | None, typer.Option(metavar="OPTIONS", help=CANDIDATE_HELP)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    host: HostOption = None,
    **settings: Any,
) -> None:
    """Make several exports from one calibration, compare them, and recommend one.

    After an interruption, the same command resumes. The exit status is 1 if any candidate failed.
    """
    job = Job.checked(model=model, output=output, **settings)
    candidates = tuple(map(parse_candidate, candidate or ()))
    check_candidates(candidates)
    from bitlathe.app.cli.sweep_progress import follow_sweep, show_result
    from bitlathe.core.project.history import sweep_in_history

    messages: Iterable[Message]
    if host is None:
        from bitlathe.core.run.sweep.sweep import sweep as run_sweep

        messages = run_sweep(job, candidates)
        if assists():
            deque(messages, maxlen=0)
            return
    else:
        messages = detached_on(host, Run(job=job, candidates=candidates))
    result = follow_sweep(sweep_in_history(messages, job, host))
    if as_json:
        print(json.dumps(result.model_dump(mode="json")))
    else:
        show_result(result)
    if any(outcome.failed for outcome in result.outcomes):
        raise typer.Exit(RunFailed.exit_status)
