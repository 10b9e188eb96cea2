"""Run: the live loss of every layer, and the alerts.

A finished run's log is replayed into the same widgets.
"""

from PySide6.QtWidgets import QBoxLayout, QCheckBox, QWidget

from bitlathe.app.window.pages.page import Page
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.state.status import status
from bitlathe.app.window.widgets import dialogs
from bitlathe.app.window.widgets.basics import (
    STRETCH,
    button,
    card,
    column,
    label,
    one_line,
    panel,
    paragraph,
    row,
    set_tone,
)
from bitlathe.app.window.widgets.cell_detail import CellDetail
from bitlathe.app.window.widgets.charts import DASHED
from bitlathe.app.window.widgets.heat_map import HeatKey, HeatMap
from bitlathe.app.window.widgets.loss_plot import LossPlot, Series, legend_entry
from bitlathe.app.window.widgets.notices import Banner, FindingList, Placeholder, progress_bar, set_share
from bitlathe.app.window.widgets.projections import ProjectionFilter
from bitlathe.app.window.widgets.readouts import text_view
from bitlathe.core.events import Failed
from bitlathe.core.findings import by_severity
from bitlathe.core.project.runs import RunRecord
from bitlathe.core.report.curves import describe_medians, nan_blocks
from bitlathe.core.report.settings import value_label
from bitlathe.core.report.summary import RunSummary, is_nan_alert
from bitlathe.core.report.titles import finding_title
from bitlathe.core.report.wording import ERROR_NAMES, describe_basis, describe_start, error_text, share_text


class RunPage(Page):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Run")
        self._summary = RunSummary()
        self._drawn: tuple[int, ...] = ()
        self.doing = one_line("", "heading")
        self.figures = label("", "muted")
        self.bar = progress_bar("Progress")
        self.resume = button("Resume", self._resume, "primary")
        self.restart = button("Start again", self._restart, tip="Discard the finished blocks, which cannot be used.")
        self.ending = Banner(self.restart, self.resume)
        self.more = button("", lambda: self.fold.setChecked(True), "link")
        self.alert = Banner(self.more)
        progress = column(row((self.doing, 1), self.figures), self.bar, spacing=5)
        self._views = panel(self._plots())
        self._records = self._log()
        body = column(progress, self.ending, self.alert, (self._views, 1), (self._records, 1))
        nothing = Placeholder(
            "chart-line",
            "No run yet",
            "A run shows here live, layer by layer.",
            self.link("Choose a model", "start", "primary"),
            self.link("Go to Review", "review"),
        )
        self.lay_out(body, nothing)
        self.fold = button("Findings and log", lambda: None, "chip")
        self.fold.setCheckable(True)
        self.fold.toggled.connect(self.refresh)
        self.pause = button("Pause", self._pause, tip="Freeze the run. It keeps its memory.")
        self.stop = button("Stop", session.runner.stop, tip="Finished blocks are kept, and Resume goes on from them.")
        self.to_result = self.link("See the result", "result", "primary")
        self.to_active = button("Show the active run", lambda: session.show_run(session.runner.active or "", "run"))
        self.unfollow = button("Stop following", self._unfollow, tip="The run itself goes on where it was started.")
        # Not in the footer, where a second click on Start would land on Stop.
        for each in (self.pause, self.stop, self.unfollow):
            self.header.addWidget(each)
        self.add_buttons(self.to_active, self.fold, self.to_result)
        self.watch(session.runner.listed, session.runner.progressed)

    def _plots(self) -> QBoxLayout:
        self.plot = LossPlot()
        self.heat = HeatMap()
        self.detail = CellDetail()
        self.filter = ProjectionFilter()
        self.heat.chosen.connect(self._show_cell)
        self.filter.currentIndexChanged.connect(self.refresh)
        self._least = label("", "caption")
        self._most = label("", "caption")
        legend = (
            legend_entry("accent", "median, best to worst", banded=True),
            legend_entry("baseline", "plain rounding", DASHED),
        )
        self.measure = one_line("", "heading")
        self.basis = paragraph("", "caption")
        top = column(row((self.measure, 1), *legend, self.filter, spacing=14), self.basis, spacing=0)
        self.by_bits = QCheckBox("Colour by bits")
        self.by_kl = QCheckBox("Colour by share of KL")
        self.by_kl.setToolTip("What each layer's rounding adds to the KL, as a backward pass estimates it.")
        for box, other in ((self.by_bits, self.by_kl), (self.by_kl, self.by_bits)):
            box.toggled.connect(lambda checked, other=other: other.setChecked(other.isChecked() and not checked))
            box.toggled.connect(self.refresh)
        self._heat_title = label("", "heading")
        key = row(self._heat_title, STRETCH, self.by_kl, self.by_bits, self._least, HeatKey(), self._most, spacing=6)
        plots = card(top, (self.plot, 3), key, (self.heat, 2), spacing=6)
        return row((plots, 1), card((self.detail, 1), width=270), spacing=12)

    def _log(self) -> QWidget:
        self.findings = FindingList("None so far.")
        self.log = text_view("Log", fixed=True, placeholder="Nothing yet.")
        findings = card((self.findings, 1), title="Findings")
        log = card((self.log, 1), title="Log")
        return panel(row((findings, 2), (log, 3), spacing=12))

    def refresh(self) -> None:
        record, runner = self.session.shown_record, self.session.runner
        active = record is not None and record.id == runner.active
        self.show_body(record is not None)
        self.fold.setVisible(record is not None)
        self.pause.setVisible(active)
        self.stop.setVisible(active)
        self.unfollow.setVisible(self.session.shown in runner.followed)
        self.to_active.setVisible(not active and runner.active is not None)
        self.to_result.setVisible(record is not None and record.finished is not None)
        self.title.setText(record.name if record else "Run")
        if record is None:
            self.about.setText("Each layer's loss, against plain rounding.")
            return
        self._summary = summary = runner.summary(record.id)
        paused = active and runner.worker is not None and runner.worker.paused
        self.pause.setText("Continue" if paused else "Pause")
        waiting = f"{record.job.model}  ·  {value_label('format', record.job.format)} format"
        host = f"Host {record.host}  ·  " if record.host else ""
        self.about.setText(host + (describe_start(summary.started) if summary.started else waiting))
        now = status(record, summary, paused)
        self.doing.setText(now.doing)
        self.figures.setText(now.figures)
        set_share(self.bar, now.share)
        set_tone(self.bar, now.tone)
        self._show_ending(record)
        self._show_alert()
        self._views.setVisible(not self.fold.isChecked())
        self._records.setVisible(self.fold.isChecked())
        if self.fold.isChecked():
            self._show_log(record, runner.diagnostics.get(record.id, ""))
        else:
            self._draw()

    def _unfollow(self) -> None:
        if follower := self.session.runner.followed.get(self.session.shown or ""):
            follower.stop()

    def _show_ending(self, record: RunRecord) -> None:
        ending = record.ending
        saved = " Finished blocks are kept." if self._summary.blocks else ""
        self.resume.setVisible(record.can_resume)
        self.restart.setVisible(isinstance(ending, Failed) and ending.setting == "restart")
        self.resume.setText("Resume" if self._summary.blocks or record.state == "stopped" else "Try again")
        if record.id in self.session.runner.followed:
            self.ending.say(
                "info", "Following a run that was started elsewhere", "If it is killed there, this only stands still."
            )
        elif self.session.runner.is_elsewhere(record):
            self.ending.say("info", "A command or another window is running this", "It can be stopped only there.")
        elif record.state == "stopped":
            self.ending.say("info", "The run was stopped", f"Resume goes on where it left off.{saved}")
        elif isinstance(ending, Failed):
            title = "The run was refused before any work" if ending.status == 2 else "The run failed"
            cause = ending.message + ("" if "blocks are kept" in ending.message else saved)
            alerted = any(alert.message in cause for alert in self._summary.alerts[:1])
            if alerted:
                self.ending.say("error", f"{title}, for the reason below")
            else:
                self.ending.say("error", title, cause)
        elif record.finished and self._summary.failed:
            self.ending.say("warning", "The plots are incomplete", self._summary.failed.message)
        else:
            self.ending.hide()

    def _show_alert(self) -> None:
        alerts = self._summary.alerts
        if not alerts or self.fold.isChecked():
            self.alert.hide()
            return
        first = alerts[0]
        tone = "error" if is_nan_alert(first) else first.severity
        advice = first.advice if is_nan_alert(first) or first.severity == "error" else ""
        self.alert.say(tone, finding_title(first), f"{first.message} {advice}".strip())
        self.more.setText(f"{len(alerts) - 1:,} more ›" if len(alerts) > 1 else "Details ›")

    def _draw(self) -> None:
        summary = self._summary
        self.filter.offer(summary.projections)
        by_kl = self.by_kl.isChecked() and summary.kl > 0
        state = (
            id(summary),
            len(summary.layers),
            len(summary.findings),
            summary.block_count,
            self.filter.currentIndex(),
            self.by_bits.isChecked(),
            by_kl,
        )
        if state == self._drawn:
            return
        self._drawn = state
        drawn = self.filter.curves(summary)
        plain = Series(drawn.x, drawn.rtn_error, "baseline", "Plain rounding", DASHED, faint=True)
        ours = Series(drawn.x, drawn.error, "accent", "This run", banded=True)
        self.plot.set([plain, ours], summary.block_count, nan_blocks(summary))
        self.measure.setText(f"{ERROR_NAMES[summary.basis] if summary.layers else 'Error'} of each block")
        told = f"{describe_medians(ours.blocks, plain.blocks)} {describe_basis(summary)}" if summary.layers else ""
        self.basis.setText(told.strip())
        self.heat.set(summary, self.by_bits.isChecked(), by_kl)
        self.by_bits.setVisible(bool(summary.bits))
        self.by_kl.setVisible(summary.kl > 0)
        self._heat_title.setText("By block and projection" + (", with the chosen bits" if summary.bits else ""))
        ends = (self.heat.scale.low, self.heat.scale.high)
        least, most = (share_text(each / summary.kl) if by_kl else error_text(each) for each in ends)
        self._least.setText(f"≤ {least}" if summary.cells else "low")
        self._most.setText(most if summary.cells else "high")
        for end, bits in zip((self._least, self._most), self.heat.bit_range or (), strict=False):
            end.setText(f"{bits:.1f} bits")
        self._show_cell()

    def _show_cell(self) -> None:
        cells, key = self._summary.cells, self.heat.selected
        worst = max(cells.values(), key=lambda cell: cell.worst.badness, default=None)
        cell = cells[key] if key else worst
        self.detail.set(self._summary, cell, chosen=key is not None)

    def _show_log(self, record: RunRecord, diagnostics: str) -> None:
        summary = self._summary
        self.findings.set(by_severity([*summary.alerts, *summary.findings]))
        lines = self.session.journals.lines(record)
        text = "\n".join([*lines, diagnostics]).strip()
        if text != self.log.toPlainText():
            self.log.setPlainText(text)
            self.log.verticalScrollBar().setValue(self.log.verticalScrollBar().maximum())

    def _pause(self) -> None:
        if worker := self.session.runner.worker:
            paused = not worker.paused
            self.session.journals.note_pause(self.session.runner.active or "", paused)
            self.session.runner.pause(paused)

    def _resume(self) -> None:
        with dialogs.refusals_shown(self, "The run cannot start."):
            self.session.start(self.session.shown)

    def _restart(self) -> None:
        if record := self.session.shown_record:
            self.session.runner.set_record(record.changed(job=record.job.model_copy(update={"restart": True})))
            self._resume()
