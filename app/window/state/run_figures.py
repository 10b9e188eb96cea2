"""What users compare runs by, as the cells of a table. No Qt."""

from datetime import datetime

from bitlathe.app.window.state.naming import model_name
from bitlathe.core.planning.measured_speeds import speed_of
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.project.runs import RunRecord
from bitlathe.core.report.figures import own_kl, right_share
from bitlathe.core.report.wording import duration
from bitlathe.core.settings import Job
from bitlathe.core.system.disk import describe_bytes

LONGEST_NAME = 20  # characters; the row's tooltip has the whole path


def format_name(job: Job) -> str:
    recipe = Recipe(job)
    detail = job.size or recipe.quant or (f"{job.bits:g} bit" if job.bits else "")
    return f"{recipe.format.title} {detail}".strip()


def run_cells(record: RunRecord) -> dict[str, str]:
    """By heading. What is not known is left out."""
    model = model_name(record.job.model)
    export = record.name.removeprefix(f"{model}-")
    cells = {
        "Model": model,
        "Export": export if len(export) <= LONGEST_NAME else f"…{export[1 - LONGEST_NAME :]}",
        "Format": format_name(record.job),
        "Added": f"{datetime.fromtimestamp(record.created):%d %b}",
    }
    if record.host:
        cells["Host"] = record.host
    finished = record.finished
    if finished is None:
        return cells
    cells |= {"Size": describe_bytes(finished.size_bytes), "Took": duration(finished.seconds)}
    if finished.scores:
        cells["KL"] = f"{finished.scores.kl:.4f}"
    for heading, pictures in (("KL, your rows", False), ("KL, pictures", True)):
        if (kl := own_kl(finished, pictures)) is not None:
            cells[heading] = f"{kl:.4f}"
    if (share := right_share(finished)) is not None:
        cells["Right answers"] = f"{share:.1%}"
    if speed := speed_of(record.job.output, record.host, since=record.started or 0):
        cells["Tokens/s"] = f"{speed.tokens_per_second:,.1f}"
    return cells
