"""Judging any export against its original: one made last week, or by someone else."""

from itertools import pairwise
from pathlib import Path

from PySide6.QtWidgets import QDialog, QLineEdit, QTabWidget, QWidget

from bitlathe.app.jobs.messages import Evaluate, Evaluated, Message
from bitlathe.app.window.threads.task import Task
from bitlathe.app.window.widgets import dialogs
from bitlathe.app.window.widgets.assessments import Assessments
from bitlathe.app.window.widgets.basics import button, card, column, fill, panel, paragraph, row
from bitlathe.app.window.widgets.form import Form
from bitlathe.app.window.widgets.notices import Busy, FindingList
from bitlathe.app.window.widgets.passages import Passages
from bitlathe.app.window.widgets.right_answers import RightAnswers, VerdictBanner
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.findings import by_severity
from bitlathe.core.project.runs import RunRecord
from bitlathe.core.settings import Job

FINDINGS = 3  # the place of its tab
HOW = "Rows that hold an answer are asked of both models. With none, general text decides."


class JudgeDialog(QDialog):
    """It stays beside the window, which can be used while it works. Closing it stops the work."""

    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Judge an export")
        self.resize(820, 640)
        self._record: RunRecord | None = None
        self._found: list[Finding] = []
        self.task = Task(self)
        self.task.answered.connect(self._take)
        self.task.changed.connect(self._refresh)
        self.finished.connect(self.task.cancel)

        self.export = _field("Export", "A folder, a .gguf file or a Hub id")
        self.original = _field("Original", "The model that it was made from: a folder or a Hub id")
        self.export.textChanged.connect(self._refresh)
        self.original.textChanged.connect(self._refresh)
        self.form = Form("eval_data", "task", "fetch_pictures")
        self._rows, self._tasks = self.form.editors["eval_data"], self.form.editors["task"]
        assert isinstance(self._rows.widget, QLineEdit)
        self._rows.widget.setPlaceholderText("Files of your own questions and answers")
        folder = button("Folder…", lambda: self._choose_folder(self.export))
        file = button("File…", self._choose_gguf)
        browse = button("Folder…", lambda: self._choose_folder(self.original))
        self.form.add_first("Original", panel(row((self.original, 1), browse, spacing=8)))
        self.form.add_first("Export", panel(row((self.export, 1), file, folder, spacing=8)))
        self.where = paragraph(HOW, "caption")
        self.judge = button("Judge", self._start, "primary")
        self.judge.setDefault(True)
        actions = row((self.where, 1), button("Add rows…", self._choose_rows), self.judge, spacing=8)

        self.verdict = VerdictBanner()
        self.answers, self.assessments, self.passages = RightAnswers(), Assessments(), Passages()
        self.findings = FindingList("There is nothing to note.")
        self.tabs = QTabWidget()
        self.tabs.setAccessibleName("Details of the verdict")
        fill(self.tabs)
        pages = self.answers, self.assessments, self.passages, self.findings
        for title, page in zip(("Right answers", "Predictions", "Where it differs most", ""), pages, strict=True):
            self.tabs.addTab(panel(column(page), margins=(0, 8)), title)
        self._details = card((self.tabs, 1))
        self._details.hide()
        parts = column(card(self.form, actions), Busy(self.task, "Starting…"), self.verdict, (self._details, 100), None)
        self.setLayout(column(panel(parts, "page", (16, 14))))
        order = self.export, file, folder, self.original, browse, self._rows.widget
        for first, second in pairwise(order):
            self.setTabOrder(first, second)
        self.export.setFocus()
        self._refresh()

    def offer(self, record: RunRecord | None) -> None:
        """Open it. A finished run fills in the fields."""
        if record and record != self._record and not self.task.busy:
            self._record = record
            self.export.setText(_export_of(record))
            self.original.setText(record.job.model)
            self.form.show_values(record.job)
            self.verdict.hide()
            self._details.hide()
        self.show()
        self.raise_()

    @property
    def _host(self) -> str | None:
        """A run's export is judged where it lies, and any other on this machine."""
        record = self._record
        return record.host if record and self.export.text().strip() == _export_of(record) else None

    def _job(self) -> Job:
        """The run's revision, adapter and consent go with its own original alone."""
        values = {"model": self.original.text().strip(), "eval_data": self._rows.read(), "task": self._tasks.read()}
        values["fetch_pictures"] = self.form.editors["fetch_pictures"].read()
        record = self._record
        if record and record.job.model == values["model"] and record.host == self._host:
            return record.job.model_copy(update=values)
        return Job.checked(output=Path(), **values)

    def _start(self) -> None:
        self._found = []
        self.verdict.hide()
        self._details.hide()
        try:
            self.task.start(Evaluate(export=self.export.text().strip(), job=self._job()), self._host)
        except Refused as error:
            self.verdict.say("error", "It cannot be judged", str(error))

    def _take(self, message: Message) -> None:
        if isinstance(message, Finding):
            self._found.append(message)
        elif isinstance(message, Evaluated):
            self.verdict.set(message)
            self.answers.show_tasks(message)
            self.assessments.set(message)
            self.passages.set(message)
            self.findings.set(by_severity(self._found))
            self.tabs.setTabText(FINDINGS, f"Findings ({len(set(self._found)):,})")
            shown = [bool(message.tasks), bool(message.assessments), bool(message.assessments), True]
            for place, is_shown in enumerate(shown):
                self.tabs.setTabVisible(place, is_shown)
            self.tabs.setCurrentIndex(shown.index(True))
            self._details.show()

    def _refresh(self) -> None:
        is_filled = bool(self.export.text().strip() and self.original.text().strip())
        self.judge.setEnabled(is_filled and not self.task.busy)
        self.where.setText(f"It runs on {self._host}, where this export is. {HOW}" if self._host else HOW)
        if self.task.failure:
            self.verdict.say("error", "It cannot be judged", self.task.failure.message)

    def _choose_folder(self, field: QLineEdit) -> None:
        if folder := dialogs.choose_folder(self, f"Choose the {field.accessibleName().lower()}'s folder"):
            field.setText(folder)

    def _choose_gguf(self) -> None:
        if path := dialogs.choose_file(self, "Choose a GGUF", "GGUF (*.gguf)"):
            self.export.setText(str(path))

    def _choose_rows(self) -> None:
        added = dialogs.choose_files(self, "Choose the rows to score on")
        self._rows.write(tuple(dict.fromkeys([*self._rows.read(), *added])))


def _field(name: str, hint: str) -> QLineEdit:
    field = QLineEdit()
    field.setAccessibleName(name)
    field.setPlaceholderText(hint)
    return field


def _export_of(record: RunRecord) -> str:
    return record.job.output.as_posix() if record.host else str(record.job.output)
