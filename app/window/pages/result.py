"""Result: how good the export is, how to serve it, and what it says."""

from collections.abc import Sequence
from pathlib import Path

from PySide6.QtCore import QTimer, QUrl
from PySide6.QtGui import QDesktopServices, QResizeEvent
from PySide6.QtWidgets import QWidget

from bitlathe.app.window.pages.page import ROOMY_HEIGHT, Page
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.state.status import export_location
from bitlathe.app.window.widgets import dialogs
from bitlathe.app.window.widgets.assessments import Assessments
from bitlathe.app.window.widgets.basics import (
    button,
    card,
    column,
    panel,
    paragraph,
    replace_items,
    row,
    scrolling,
    tooltip,
)
from bitlathe.app.window.widgets.charts import DASHED
from bitlathe.app.window.widgets.judge import JudgeDialog
from bitlathe.app.window.widgets.loss_plot import LossPlot, Series
from bitlathe.app.window.widgets.notices import Banner, FindingList, Placeholder, with_icon
from bitlathe.app.window.widgets.panes import Arrangement, Panes
from bitlathe.app.window.widgets.passages import Passages
from bitlathe.app.window.widgets.prompt_box import PromptBox
from bitlathe.app.window.widgets.readouts import CommandLine, FigureBox, Table, copy_button
from bitlathe.app.window.widgets.right_answers import RightAnswers, VerdictBanner
from bitlathe.app.window.widgets.serve_panel import ServePanel
from bitlathe.core.events import Finished
from bitlathe.core.finding_kinds import kind_of
from bitlathe.core.findings import by_severity, errors_among
from bitlathe.core.project.runs import RunRecord
from bitlathe.core.report.curves import curves
from bitlathe.core.report.figures import own_kl
from bitlathe.core.report.summary import RunSummary
from bitlathe.core.report.wording import (
    describe_start,
    duration,
    headlines,
    layer_headings,
    layer_row,
    plural,
    serve_heading,
)

WORST = 10
WARNINGS = 3  # named above the figures
ROOMY_WIDTH = 1500
CURVES = "Each block's median layer, from its best to its worst. Plain rounding is dashed."
ON_PICTURES = "How far its answers about pictures are from the original's; 0 is identical. The others are of text."
JUDGE = "Compare any export with its original, on rows of your own: a folder, a GGUF or one from the Hub."


class ResultPage(Page):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Result")
        self._shown: tuple[str, bool] | None = None
        self.figures = [FigureBox("") for _ in range(5)]
        self.on_pictures = FigureBox("KL on pictures", ON_PICTURES)
        self.verdict, self.cautions = VerdictBanner(), Banner()
        self.answers = RightAnswers()
        self.judging: JudgeDialog | None = None  # made when it is first asked for
        self.serve = CommandLine("Serve it")
        self.others = scrolling(QWidget())
        self.upload = CommandLine("Publish it")
        self.worst = Table("The layers with the largest error", layer_headings(RunSummary()), numbers=(1, 2))
        self.findings = FindingList("No fix and no fallback was needed.")
        self.checks = scrolling(QWidget())
        self.prompt = PromptBox()
        self.server = ServePanel(self.prompt)
        self.server.chat_wanted.connect(self._show_chat)
        self.server.verified.connect(session.runner.listed)  # Runs shows the speed
        self.assessments, self.passages = Assessments(), Passages()
        self.plot = LossPlot("block")
        self._curves = panel(column((self.plot, 1), paragraph(CURVES, "caption"), spacing=2))
        self.panes = self._panes()
        size, kl, *others = self.figures
        figures = card(row(*((figure, 1) for figure in (size, kl, self.on_pictures, *others))))
        self.judge_other = button("Judge an export…", self._judge, tip=JUDGE)
        self._ways = self.link("Choose a model", "start", "primary"), self.link("Go to Run", "run", "primary")
        self._earlier = self.link("See earlier runs", "runs")
        nothing = Placeholder("flag", "No result yet", "", *self._ways, self._earlier, self.judge_other)
        self.where = paragraph("", "caption")
        self._lines = panel(column(self.serve, self.upload, self.where, spacing=6))
        commands = card(self.server, self._lines, spacing=6)
        self.panes.turned.connect(self._make_room_to_chat)
        self.lay_out(column(self.verdict, self.cautions, figures, (self.panes, 1), commands, spacing=10), nothing)
        self.report = button(
            "Save the report…", self._save_report, "primary", "One HTML file, with plots and settings."
        )
        self.duplicate = button("Duplicate and change", lambda: session.duplicate(session.shown or ""))
        self.folder = button("Open the folder", self._open_folder)
        self.copy_place = copy_button("Copy the folder's name", self._place, "As scp and rsync take it.")
        self.judge = button("Judge an export…", self._judge, tip=JUDGE)
        self.add_buttons(self.folder, self.copy_place, self.judge, self.duplicate, self.report)
        self.watch(session.runner.listed, session.runner.progressed)

    def _panes(self) -> Panes:
        titles = {
            self.answers: "Right answers",
            self.assessments: "Predictions",
            self.checks: "Checks",
            self.worst: "Worst layers",
            self.findings: "Findings",
            self.passages: "Where it differs most",
            self.prompt: "Chat",
            self.others: "Run it elsewhere",
            self._curves: "Error of each block",
        }
        scores, records = [self.answers, self.assessments], [self.checks, self.worst, self.findings]
        narrow = [[*scores, *records]], [[self.passages, self.prompt, self.others]]
        roomy: Arrangement = [scores, records], [[self.passages], [self._curves]], [[self.prompt, self.others]]
        return Panes("Details of the result", titles, narrow, roomy)

    def resizeEvent(self, event: QResizeEvent) -> None:
        roomy = self.width() >= ROOMY_WIDTH and self.height() >= ROOMY_HEIGHT
        if roomy != self.panes.roomy:
            self.panes.set_roomy(roomy)
            QTimer.singleShot(0, self, self._draw)

    def refresh(self) -> None:
        record = self.session.shown_record
        finished = record.finished if record else None
        self.show_body(finished is not None)
        self.buttons.setEnabled(finished is not None)
        remote = record is not None and record.host is not None
        self.folder.setVisible(not remote)
        self.copy_place.setVisible(remote)
        self.title.setText(record.name if record and finished else "Result")
        if record and finished:
            self._show(record, finished)
        elif self.placeholder:
            for way, applies in zip(self._ways, (record is None, record is not None), strict=True):
                way.setVisible(applies)
            self._earlier.setVisible(any(each.finished for each in self.session.runner.records.values()))
            self.about.setText("The export's size and quality, and the line that serves it.")
            self.placeholder.body.setText(
                f"{record.name} has not finished." if record else "It appears when a run ends."
            )

    def _show(self, record: RunRecord, finished: Finished) -> None:
        summary = self.session.runner.summary(record.id)
        self.report.setEnabled(summary.finished is not None)
        how = f"{describe_start(summary.started)}  ·  " if summary.started else ""
        host = f"Host {record.host}  ·  " if record.host else ""
        self.about.setText(f"{host}{how}took {duration(finished.seconds)}")
        state = record.id, self.session.runner.is_loading(record.id)
        if state == self._shown:
            return
        self._shown = state
        for figure, headline in zip(self.figures, headlines(finished), strict=True):
            figure.name.setText(headline.name)
            figure.setToolTip(tooltip(headline.meaning))
            figure.set(headline.value, headline.note)
        on_pictures = own_kl(finished, pictures=True)
        self.on_pictures.setVisible(on_pictures is not None)
        if on_pictures is not None:
            rows = sum(each.samples for each in finished.assessments if each.pictures)
            self.on_pictures.set(f"{on_pictures:.4f}", f"on {plural(rows, 'row')} of yours")
        warnings = [*finished.cautions, *_warnings(summary)]
        self.cautions.say("warning", "Before you serve it", "\n".join(warnings))
        self.cautions.setVisible(bool(warnings))
        self.serve.set(finished.serve_command, serve_heading(finished))
        replace_items(self.others, *(_command(*each) for each in finished.other_commands))
        self.upload.set(finished.upload_command)
        self.upload.setVisible(bool(finished.upload_command))
        replace_items(self.checks, *(with_icon("good", paragraph(check)) for check in finished.checks), spacing=5)
        self.where.setText(f"The export is on {record.host}, so these commands are for that machine.")
        self.where.setVisible(record.host is not None)
        self.assessments.set(finished)
        self.passages.set(finished)
        self.verdict.set(finished)
        self.answers.show_tasks(finished)
        has_passages = any(each.passages for each in finished.assessments)
        shown = {self.answers: finished.tasks, self.assessments: finished.assessments, self.passages: has_passages}
        shown |= {self.others: finished.other_commands, self._curves: summary.layers}
        self.panes.set_shown({page: bool(content) for page, content in shown.items()})
        QTimer.singleShot(0, self, self._draw)  # apart, as a large model's curves take a while
        self.worst.set_headings(layer_headings(summary))
        self.worst.set_rows(layer_row(layer) for layer in summary.worst_layers(WORST))
        findings = by_severity(summary.findings)
        self.findings.set(findings)
        if errors_among(findings):
            self.panes.raise_page(self.findings)
        self.panes.set_title(self.findings, f"Findings ({len(findings):,})")
        self.prompt.set(record.job, record.host, finished.takes_pictures)
        self.server.set(record)

    def add_pictures(self, paths: Sequence[str]) -> None:
        self._show_chat()
        self.prompt.add_pictures(paths)

    def _make_room_to_chat(self) -> None:
        """The commands give way only to a chat that was turned to, so that turning back shows them again."""
        self._lines.setVisible(self.panes.roomy or not self.panes.is_turned_to(self.prompt))

    def _show_chat(self) -> None:
        self.panes.raise_page(self.prompt)

    def _draw(self) -> None:
        if self.panes.roomy and (record := self.session.shown_record):
            summary = self.session.runner.summary(record.id)
            drawn = curves(summary, None)
            plain = Series(drawn.x, drawn.rtn_error, "baseline", "Plain rounding", DASHED, faint=True)
            self.plot.set([plain, Series(drawn.x, drawn.error, "accent", "This run", banded=True)], summary.block_count)

    def _judge(self) -> None:
        record = self.session.shown_record
        self.judging = self.judging or JudgeDialog(self)
        self.judging.offer(record if record and record.finished else None)

    def _place(self) -> str:
        return export_location(record) if (record := self.session.shown_record) else ""

    def _open_folder(self) -> None:
        if record := self.session.shown_record:
            output = record.job.output
            if not output.is_dir() or not QDesktopServices.openUrl(QUrl.fromLocalFile(output)):
                dialogs.tell(self, "The folder cannot be shown.", f"The export was written to {output}.")

    def _save_report(self) -> None:
        from bitlathe.core.report.page import write_report  # brings in the template engine

        record = self.session.shown_record
        assert record
        suggestion = (Path.home() if record.host else record.job.output.parent) / f"{record.name}-report.html"
        if path := dialogs.choose_new_file(self, "Save the report", suggestion, "Web page (*.html)"):
            with dialogs.refusals_shown(self, "The report was not saved."):
                write_report(self.session.runner.summary(record.id), path)


def _command(heading: str, command: str) -> CommandLine:
    line = CommandLine(heading)
    line.set(command)
    return line


def _warnings(summary: RunSummary) -> list[str]:
    """One line for the findings that must not be missed, and that no caution repeats."""
    kinds = dict.fromkeys(kind_of(finding.code) for finding in summary.alerts)
    titles = [kind.title for kind in kinds if not kind.caution]
    more = f"; and {len(titles) - WARNINGS} more" if len(titles) > WARNINGS else ""
    return [f"See Findings: {'; '.join(titles[:WARNINGS])}{more}."] if titles else []
