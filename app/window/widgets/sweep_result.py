"""A sweep as it goes, and at its end the table, the plot and the recommendation."""

import re
from collections.abc import Sequence

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from bitlathe.app.window.state.candidates import candidate_title
from bitlathe.app.window.state.naming import model_name
from bitlathe.app.window.state.sweeper import StoredSweep, Sweeper
from bitlathe.app.window.widgets.basics import STRETCH, card, column, one_line, tooltip
from bitlathe.app.window.widgets.notices import Banner, progress_bar, set_share
from bitlathe.app.window.widgets.quality_plot import PlottedExport, QualityPlot
from bitlathe.app.window.widgets.readouts import Table
from bitlathe.core.events import Failed, Finding
from bitlathe.core.project.hosts import on_host
from bitlathe.core.project.runs import INTERRUPTED
from bitlathe.core.project.sweeps import SweepFinished
from bitlathe.core.report.pace import share_done
from bitlathe.core.report.summary import RunSummary
from bitlathe.core.report.sweep import failures, letter, points, table
from bitlathe.core.report.wording import describe_phase

NAME = Qt.ItemDataRole.UserRole  # of a row's candidate
# Room is short, and the banner and the cell's tooltip say these.
UNSAID = re.compile(r" (than|as) the original| \((recommended|original [\d,]+)\)")


class SweepResult(QWidget):
    def __init__(self, sweeper: Sweeper, *actions: QWidget) -> None:
        super().__init__()
        self._sweeper = sweeper
        self._shown: object = None
        self.verdict, self.failures = Banner(*actions), Banner()
        self.bar = progress_bar("Progress of the sweep")
        self.table = Table("The candidates", ("",), wide=-1)
        self.table.setTextElideMode(Qt.TextElideMode.ElideRight)
        self.place = one_line("", "caption")
        self.plot = QualityPlot()
        self._plot = card((self.plot, 1), title="Size against quality", spacing=4)
        self.setLayout(
            column(
                self.verdict,
                self.failures,
                self.bar,
                card(self.place, self.table, spacing=4),
                (self._plot, 99),
                STRETCH,
            )
        )

    @property
    def chosen(self) -> str | None:
        item = self.table.currentItem()
        return str(item.data(0, NAME)) if item else None

    def refresh(self, sweep: StoredSweep) -> None:
        ending = sweep.ending
        folder = on_host(sweep.host, sweep.job.output.as_posix()) if sweep.host else sweep.job.output
        self.place.setText(f"Of {model_name(sweep.job.model)}, in {folder}")
        self.bar.setVisible(not isinstance(ending, SweepFinished))
        self._plot.setVisible(isinstance(ending, SweepFinished))
        if isinstance(ending, SweepFinished):
            if ending is not self._shown:
                self._conclude(sweep, ending)
            return
        self.failures.hide()
        self._show_progress(sweep)
        latest = self._sweeper.latest
        if isinstance(ending, Failed) and ending.status != INTERRUPTED.status:
            self.verdict.say("error", "The sweep did not finish", ending.message)
        elif ending:
            self.verdict.say("info", "The sweep was stopped", "Resume goes on where it left off.")
        elif isinstance(latest, Finding):
            self.verdict.say("warning", "No connection", latest.message)
        elif self._sweeper.worker and self._sweeper.worker.stopping:
            self.verdict.say("info", "Stopping the sweep…", "Finished blocks are kept.")
        elif self._sweeper.worker:
            where = f"on {sweep.host}" if sweep.host else "on this machine"
            doing = describe_phase(latest) if latest else "The candidates share one pass over the model."
            self.verdict.say("info", f"The sweep is running {where}", doing)
        else:
            self.verdict.say("info", "Another window is running this sweep")

    def _show_progress(self, sweep: StoredSweep) -> None:
        summaries = [self._sweeper.progress.get(each.name, RunSummary()) for each in sweep.candidates]
        shares = [1.0 if each.finished or each.failed else share_done(each) for each in summaries]
        share = sum(shares) / max(len(shares), 1)
        set_share(self.bar, None if self._sweeper.worker and not share else share)
        rows = [(each.name, _progress(summary)) for each, summary in zip(sweep.candidates, summaries, strict=True)]
        if rows != self._shown:
            self._shown = rows
            self._fill(sweep, ["Candidate", "Progress"], rows)

    def _conclude(self, sweep: StoredSweep, result: SweepFinished) -> None:
        self._shown = result
        titles = {each.name: candidate_title(each) for each in sweep.candidates}
        if result.recommended:
            self.verdict.say("good", f"Recommended: {titles.get(result.recommended)}", result.reason)
        else:
            self.verdict.say("warning", "No recommendation", result.reason)
        self.failures.say("error", "Not every candidate was made", "\n".join(failures(result)))
        self.failures.setVisible(bool(failures(result)))
        headings, rows = table(result)
        letters = self._fill(sweep, headings, rows, result.recommended)
        exports = []
        for point in points(result):
            role = "good" if point.recommended else "accent"
            exports.append(PlottedExport(letters[point.name], role, point.size_bytes, point.kl, point.right_share))
        self.plot.set(exports)

    def _fill(
        self, sweep: StoredSweep, headings: Sequence[str], rows: Sequence[Sequence[str]], chosen: str | None = None
    ) -> dict[str, str]:
        """Each row begins with a candidate's name. The result gives each name its letter."""
        titles = {each.name: candidate_title(each) for each in sweep.candidates}
        letters = {cells[0]: letter(place) for place, cells in enumerate(rows)}
        self.table.set_headings(["", *headings])
        items = self.table.set_rows(
            (letters[name], titles.get(name, name), *(UNSAID.sub("", cell) for cell in cells)) for name, *cells in rows
        )
        for item, (name, *cells) in zip(items, rows, strict=True):
            for index, cell in enumerate(cells, 2):
                item.setToolTip(index, tooltip(cell))
            item.setData(0, NAME, name)
            item.setToolTip(1, tooltip(f"{item.text(1)}\nin the folder {name}"))
            if name == chosen:
                self.table.setCurrentItem(item)
        self.table.fit_rows(8)
        return letters


def _progress(summary: RunSummary) -> str:
    if summary.failed or summary.finished:
        return "Failed" if summary.failed else "Finished"
    done, total = len(summary.blocks), summary.block_count
    if done < total:
        return f"{done} of {total} blocks"
    return describe_phase(summary.phase) if summary.phase else "Waiting"
