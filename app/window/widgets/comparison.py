"""Several runs against each other: size against quality, the settings that differ, and their curves."""

from collections.abc import Sequence
from typing import NamedTuple

from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QCheckBox, QTabWidget, QWidget

from bitlathe.app.window.widgets.basics import card, column, label, one_line, panel, paragraph, row
from bitlathe.app.window.widgets.charts import DASHED, DOTTED, SOLID
from bitlathe.app.window.widgets.loss_plot import LossPlot, Series
from bitlathe.app.window.widgets.projections import ProjectionFilter
from bitlathe.app.window.widgets.quality_plot import PlottedExport, QualityPlot
from bitlathe.app.window.widgets.readouts import Table
from bitlathe.core.project.runs import RunRecord
from bitlathe.core.report.figures import right_share
from bitlathe.core.report.settings import setting_label, setting_values
from bitlathe.core.report.summary import Basis, RunSummary
from bitlathe.core.report.wording import ERROR_NAMES

LETTERS = "ABCDEF"  # each compared run has a letter as well as a colour
CURVES = "Error of each block"
ROOMY_HEIGHT = 560
WARNINGS: dict[Basis, str] = {
    "in-sample": "in-sample error, which flatters a small calibration",
    "weights": "error of the weights, not of the outputs",
}


class Compared(NamedTuple):
    place: int  # decides its letter and its colour
    record: RunRecord
    summary: RunSummary

    @property
    def letter(self) -> str:
        return LETTERS[self.place]

    @property
    def role(self) -> str:
        return f"series_{self.place}"


class RunComparison(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._runs: Sequence[Compared] = ()
        self._drawn: object = None
        # Cached, so that a tick bands only the new run's layers.
        self._lines: dict[object, tuple[Series, Series]] = {}
        self.plot = LossPlot("block")
        self.filter = ProjectionFilter()
        self.quality = QualityPlot()
        self.filter.currentIndexChanged.connect(self._draw)
        self.rounding = QCheckBox("Plain rounding")
        self.rounding.setChecked(True)
        self.rounding.toggled.connect(self._draw)
        self.settings = Table("The settings that differ", ("Setting",), wide=None)
        self.heading = one_line("", "heading")
        self.hint = paragraph("", "caption")
        self.caveat = paragraph("", "caption")
        self.tabs = QTabWidget()
        self.tabs.setAccessibleName("Comparison")
        curves = column(row((self.heading, 1), self.rounding, self.filter), (self.plot, 1), self.hint, spacing=4)
        self.tabs.addTab(panel(column(self.settings), margins=(0, 4)), "Settings that differ")
        self._curves = panel(curves, margins=(0, 4))
        self.tabs.addTab(self._curves, CURVES)
        self._right = column((self.tabs, 1))
        quality = card(label("Size against quality", "heading"), (self.quality, 1), self.caveat, spacing=4)
        self.setLayout(row((quality, 1), (card((self._right, 1)), 1), spacing=12))

    def resizeEvent(self, event: QResizeEvent) -> None:
        """With room, the curves stand under the settings, and not behind them."""
        tab = self.tabs.indexOf(self._curves)
        if self.height() >= ROOMY_HEIGHT and tab >= 0:
            self.tabs.removeTab(tab)
            self._right.addWidget(self._curves, 2)
            self._curves.show()
        elif self.height() < ROOMY_HEIGHT and tab < 0:
            self.tabs.addTab(self._curves, CURVES)

    def set(self, runs: Sequence[Compared]) -> None:
        self._runs = runs
        self.filter.offer(name for run in runs for name in run.summary.projections)
        self._draw()

    def _draw(self) -> None:
        runs = [(run.place, run.record, len(run.summary.layers), run.summary.finished) for run in self._runs]
        state = runs, self.filter.currentData(), self.rounding.isChecked()
        if state == self._drawn:
            return
        self._drawn = state
        self._draw_curves([run for run in self._runs if run.summary.layers])
        self._draw_scatter()
        self._list_settings()

    def _draw_scatter(self) -> None:
        exports = []
        for run in self._runs:
            if finished := run.record.finished:
                kl = finished.scores.kl if finished.scores else None
                exports.append(PlottedExport(run.letter, run.role, finished.size_bytes, kl, right_share(finished)))
        self.quality.set(exports)
        self.caveat.setText(_caveat([run.record for run in self._runs]))

    def _list_settings(self) -> None:
        settings = [_settings(run) for run in self._runs]
        rows = []
        for name in settings[0] if settings else ():
            values = [each[name] for each in settings]
            if len(set(values)) > 1 and name != setting_label("output"):
                rows.append((name, *values))
        self.settings.set_headings(["Setting", *(run.letter for run in self._runs)])
        self.settings.set_rows(rows or [("None",)])

    def _draw_curves(self, runs: Sequence[Compared]) -> None:
        bases = {run.summary.basis for run in runs}
        mixed = len(bases) > 1
        name = ERROR_NAMES[bases.pop()] if len(bases) == 1 else "Error"
        self.heading.setText("Errors of different kinds" if mixed else f"{name} of each block")
        self.hint.setText(_hint(runs, mixed))
        projection = self.filter.currentData()
        cached, self._lines = self._lines, {}
        for run in runs:
            record, layers = run.record, len(run.summary.layers)
            key = run.place, record.id, record.started, layers, projection, mixed
            self._lines[key] = cached.get(key) or self._series(run, mixed)
        first = 0 if self.rounding.isChecked() else 1
        lines = [series for pair in reversed(self._lines.values()) for series in pair[first:]]
        self.plot.set(lines, max((run.summary.block_count for run in self._runs), default=0))

    def _series(self, run: Compared, mixed: bool) -> tuple[Series, Series]:
        """Plain rounding's, and the run's own."""
        drawn = self.filter.curves(run.summary)
        basis = run.summary.basis
        name = f"{run.letter}, {ERROR_NAMES[basis].lower()}" if mixed else run.letter
        return (
            Series(drawn.x, drawn.rtn_error, run.role, f"{run.letter}, plain rounding", DASHED, faint=True),
            Series(drawn.x, drawn.error, run.role, name, DOTTED if mixed and basis != "held-out" else SOLID),
        )


def _settings(run: Compared) -> dict[str, str]:
    return {"Host": run.record.host or "This machine", **setting_values(run.record.job, run.summary)}


def _caveat(records: Sequence[RunRecord]) -> str:
    if len(records) < 2:
        return "Tick two or more runs to compare them."
    if len({record.job.model for record in records}) > 1:
        return "These are different models. Each KL is from its own original, so it cannot rank them."
    asked = {
        tuple((task.source, task.pictures, task.rows) for task in each.finished.tasks)
        for each in records
        if each.finished
    }
    if len(asked - {()}) > 1:
        return "Their right answers were counted on different questions."
    return "Smaller is to the left. A low KL means close to the original."


def _hint(runs: Sequence[Compared], mixed: bool) -> str:
    """Why these curves may not rank the runs."""
    notes = []
    for basis, warning in WARNINGS.items():
        if letters := ", ".join(run.letter for run in runs if run.summary.basis == basis):
            notes.append(f"{letters}{' (dotted)' if mixed else ''}: {warning}.")
    if not notes and len({run.record.job.calibration for run in runs}) > 1:
        notes.append("Each was measured on held-out samples of its own calibration data, and those differ.")
    return " ".join([*notes, "Compare them by KL."]) if notes else "Each line is the median of a block's layers."
