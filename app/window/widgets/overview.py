"""What a run will do, in full: each kind of layer, every setting, and the same run as a command."""

from collections import Counter

from PySide6.QtWidgets import QWidget

from bitlathe.app.window.widgets.basics import card, column, row
from bitlathe.app.window.widgets.readouts import CommandLine, Table
from bitlathe.core.architecture.description import EXPERT, Linear
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.sample_count import needs_extended, sample_count
from bitlathe.core.report.settings import setting_label, value_label
from bitlathe.core.report.wording import large_count
from bitlathe.core.settings import SETTINGS, Job


class Overview(QWidget):
    def __init__(self) -> None:
        super().__init__()
        headings = ("Layer", "Shape", "Count", "Parameters", "Stored as")
        self.layers = Table("What each layer gets", headings, numbers=(1, 2, 3))
        self.settings = Table("The run's settings", ("Setting", "Value"), wide=1)
        self.command = CommandLine("In a terminal")
        tables = row(
            (card((self.layers, 1), title="What each layer gets"), 3),
            (card((self.settings, 1), title="Settings"), 2),
            spacing=12,
        )
        self.setLayout(column((tables, 1), card(self.command), spacing=12))
        self._plan: Plan | None = None

    def set(self, plan: Plan, job: Job, command: str) -> None:
        if command == self.command.line.text() and self._plan and self._plan.source == plan.source:
            return
        self._plan = plan
        self.command.set(command)
        self.layers.set_rows(_layer_rows(plan))
        self.settings.set_rows(_setting_rows(plan, job))


def _layer_rows(plan: Plan) -> list[tuple[str, ...]]:
    counts: Counter[tuple[str, int, int, str]] = Counter()
    for block, linear in plan.architecture.linears:
        name = linear.name.replace(EXPERT, "*")
        counts[name, linear.rows, linear.columns, _stored(plan, block, linear)] += linear.count
    return [
        (name, f"{rows} × {columns}", f"{count:,}", large_count(count * rows * columns), stored)
        for (name, rows, columns, stored), count in counts.items()
    ]


def _stored(plan: Plan, block: int, linear: Linear) -> str:
    if (block, linear.unit) in plan.kept:
        return "Kept in 16 bit"
    if plan.recipe.fitted:
        return "Chosen by measuring"
    scheme = plan.scheme_of(block, linear)
    if scheme.weights.block_type:
        return scheme.weights.block_type
    group = f", groups of {scheme.group_size}" if scheme.group_size else ""
    return f"{scheme.format.title}, {scheme.weights.bits} bit{group}"


def _setting_rows(plan: Plan, job: Job) -> list[tuple[str, str]]:
    """What was left to bitlathe as it was decided, and then whatever differs from its default."""
    rows = {
        "engine": plan.engine.title,
        "gpu": value_label("gpu", job.gpu),
        "tp": str(job.tp),
        "format": plan.recipe.format.title,
    }
    rows["method"] = plan.recipe.method.title
    shown = ["calibration", "samples", "seq_len"] if plan.recipe.calibrated else []
    if shown:
        more = ", and more from the Hub" * needs_extended(plan.source, job)
        rows["calibration"] = value_label("calibration", job.calibration) + more
        rows["samples"] = f"{sample_count(plan.source, job):,}"
    changed = job.model_dump(exclude_defaults=True)
    for name in [*shown, *(each for each in SETTINGS if each in changed)]:
        rows.setdefault(name, value_label(name, getattr(job, name)))
    return [(setting_label(name), value) for name, value in rows.items()]
