"""A chat, answered by the original and by the export side by side, with a mark where their answers part.

While the export's real server runs, that answers for the export, and the original only if it is asked for.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QCheckBox, QPlainTextEdit, QWidget

from bitlathe.app.jobs.messages import AskServer, Generate, GeneratedText, ServerReady
from bitlathe.app.window.state.attachments import with_pictures
from bitlathe.app.window.state.conversation import Turn, history
from bitlathe.app.window.threads.task import Task
from bitlathe.app.window.widgets import dialogs
from bitlathe.app.window.widgets.basics import button, column, label, one_line, panel, row, tooltip
from bitlathe.app.window.widgets.marked_text import MarkedText, TextSpan
from bitlathe.app.window.widgets.notices import Banner, Busy
from bitlathe.app.window.widgets.thumbnails import AttachedPictures
from bitlathe.core.events import Finding
from bitlathe.core.project.privacy import WITHHELD
from bitlathe.core.report.quality import readable
from bitlathe.core.report.titles import finding_title
from bitlathe.core.settings import Job

MAX_TOKENS = 96
SERVED_TOKENS = 1024  # for a server alone, which is quick
MAX_LINES = 4  # that a field grows to
PARTED_SHADE = 0.22
WAITING = "The answer appears here."
HOW = (
    f"Greedy answers of up to {MAX_TOKENS} tokens, the export's first. Both go on from the original's earlier answers."
)
HOW_ALONE = f"The server's greedy answer, of up to {SERVED_TOKENS:,} tokens."
NO_ORIGINAL = f"The export's greedy answer, of up to {MAX_TOKENS} tokens. Its log does not name the original."


class Field(QPlainTextEdit):
    """Grows with its text."""

    def __init__(self, name: str, placeholder: str) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setPlaceholderText(placeholder)
        self.setTabChangesFocus(True)
        self.setAcceptDrops(False)  # the window takes a picture, whose path would be typed in here
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self._fit()

    def _fit(self) -> None:
        lines = min(max(self.document().lineCount(), 1), MAX_LINES)
        self.setFixedHeight(lines * self.fontMetrics().lineSpacing() + 22)


class PromptField(Field):
    entered = Signal()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() not in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            super().keyPressEvent(event)
        elif event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.insertPlainText("\n")
        else:
            self.entered.emit()


class PromptBox(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._job: Job | None = None
        self._host: str | None = None
        self._other: Path | None = None  # a GGUF that answers in the original's place
        self.turns: list[Turn] = []
        self._open: Turn | None = None  # the one being answered
        self._serving = False  # a server runs, or is starting
        self._server: ServerReady | None = None
        self._asks_when_ready = False
        self._next: Generate | None = None  # for the original, once the server has answered
        self._first_model = 0  # 1 while the task's first model is the original
        self.task = Task(self)
        self.task.answered.connect(self._append)
        self.task.finished.connect(self._ask_original)
        self.task.changed.connect(self._settle)
        self.system = Field("System prompt", "System prompt, if any")
        self.prompt = PromptField("Prompt", "Enter asks. Shift+Enter begins a new line.")
        self.prompt.setPlainText("Why is the sky blue?")
        self.prompt.entered.connect(self._ask)
        self.prompt.textChanged.connect(self._enable)
        self.ask = button("Ask both", self._ask)
        self._takes_pictures = False
        self.problem = Banner()
        self.attached = AttachedPictures()
        self.attached.changed.connect(self._attached_changed)
        self.attached.refused.connect(lambda why: self.problem.say("error", "Not attached", why))
        self.attach = button("Picture…", self._choose_pictures, tip="Show it a picture. You can also drop one here.")
        self.attach.hide()
        self.clear = button("New chat", self._clear, tip="Forget the turns so far. The system prompt stays.")
        self.export = MarkedText("The export's answers", WAITING)
        self.original = MarkedText("The original's answers", WAITING)
        self.parting = one_line("", "caption")
        self.parting.setToolTip(tooltip(HOW))
        self.busy = Busy(self.task, "Answering…")
        # A task alone does not tell a cancelled answer from a whole one.
        self.busy.cancel.clicked.disconnect()
        self.busy.cancel.clicked.connect(self._cancel)
        self.compare = QCheckBox("With the original")
        self.compare.setToolTip(tooltip("The original answers too, which is slower. This begins a new chat."))
        self.compare.toggled.connect(self._clear)
        self._export_name = label("", "caption")
        self.other = button("", self._swap_other, tip="Choose what answers beside the export. This begins a new chat.")
        self._original_name = one_line("", "caption")
        self._original_side = panel(column(self._original_name, (self.original, 1), spacing=2))
        answers = row((self._original_side, 1), (column(self._export_name, (self.export, 1), spacing=2), 1))
        setting = row((self.system, 1), self.compare, self.other, self.clear, spacing=8)
        asking = row((self.prompt, 1), self.attach, self.ask, spacing=8)
        below = self.parting, self.busy, self.attached, asking
        self.setLayout(column(setting, self.problem, (answers, 1), *below, spacing=6))
        self._show()

    def set(self, job: Job, host: str | None = None, takes_pictures: bool = False) -> None:
        self._takes_pictures = takes_pictures
        self.attach.setVisible(takes_pictures)
        if (job, host) != (self._job, self._host):
            self._job, self._host, self._other = job, host, None
            self._asks_when_ready = False
            self.attached.set(())
            self._clear()

    def add_pictures(self, paths: Sequence[str]) -> None:
        self.problem.hide()
        if self._takes_pictures:
            self.attached.add(paths)
            self.prompt.setFocus()
        else:
            self.problem.say("error", "Not attached", "This export takes text alone.")

    def _choose_pictures(self) -> None:
        if paths := dialogs.choose_pictures(self):
            self.add_pictures(paths)

    def _attached_changed(self) -> None:
        if self._asks_when_ready and not self.attached.is_reading:
            self._asks_when_ready = False
            self._ask()

    def use_server(self, serving: bool, server: ServerReady | None) -> None:
        """`server` is None while it starts. What has been said stays on show after it has stopped."""
        began, ended = serving and not self._serving, self._serving and not serving
        self._serving, self._server = serving, server
        if began:
            self._clear()
        elif ended:
            self._asks_when_ready = False
            self._cancel()
        elif server and self._asks_when_ready:
            self._asks_when_ready = False
            self._ask()
        self._show()

    def begin_typing(self) -> None:
        self.prompt.selectAll()
        self.prompt.setFocus()

    @property
    def _alone(self) -> bool:
        return not self._has_other or (self._serving and not self.compare.isChecked())

    @property
    def _has_other(self) -> bool:
        """An export's own log does not say in which folder its original lay."""
        return bool(self._other) or self._job is None or self._job.model != WITHHELD

    def _swap_other(self) -> None:
        chosen = None if self._other else dialogs.choose_file(self, "Choose a GGUF", "GGUF (*.gguf)")
        if chosen != self._other:
            self._other = chosen
            self._clear()

    def _clear(self) -> None:
        self.turns, self._open, self._next = [], None, None
        self.task.cancel()
        self.problem.hide()
        self._show()

    def _ask(self) -> None:
        job, prompt = self._job, self.prompt.toPlainText()
        if job is None or self.task.busy or not prompt.strip():
            return
        if self.attached.is_reading or (self._serving and self._server is None):
            self._asks_when_ready = True
            self._show()
            return
        self.turns = [turn for turn in self.turns if turn.whole and turn.alone == self._alone]
        said = history(self.system.toPlainText(), self.turns)
        pictures = self.attached.pictures
        asked = with_pictures(prompt, pictures)
        beside = str(self._other or job.model)
        both = Generate(
            models=(job.output.as_posix() if self._host else str(job.output), beside),
            prompt=asked,
            history=said,
            max_tokens=MAX_TOKENS,
            trust_tokenizer_code=job.trust_tokenizer_code,
            revision=None if self._other else job.revision,
            adapter=None if self._other else job.adapter,
        )
        self._open, self._first_model = Turn(prompt, alone=self._alone, pictures=pictures), 0
        self.turns.append(self._open)
        self.prompt.clear()
        self.attached.set(())
        self.problem.hide()
        if self._server is None:
            only_export = {"models": both.models[:1], "revision": None, "adapter": None}
            self.task.start(both.model_copy(update=only_export) if self._alone else both, self._host)
            return
        self._next = None if self._alone else both.model_copy(update={"models": (beside,)})
        request = AskServer(
            url=self._server.url,
            turns=(*said, ("user", asked)),
            max_tokens=SERVED_TOKENS if self._alone else MAX_TOKENS,
            key_variable=self._server.key_variable,
        )
        self.task.start(request)

    def _append(self, piece: GeneratedText | Finding) -> None:
        if isinstance(piece, Finding):
            self.problem.say(piece.severity, finding_title(piece), piece.message)
        elif turn := self._open:
            if self._first_model + piece.model == 0:
                turn.export += piece.text
            else:
                turn.original += piece.text
            self._show()

    def _cancel(self) -> None:
        self._next = None
        self._close(whole=False)
        self.task.cancel()

    def _settle(self) -> None:
        if not self.task.busy:
            if self.task.failure:
                self.problem.say("error", "No answer", self.task.failure.message)
            self._next = None
            self._close(whole=self.task.failure is None)
        self._show()

    def _ask_original(self) -> None:
        following, self._next = self._next, None
        if following and not self.task.failure:
            self._first_model = 1
            self.task.start(following, self._host)

    def _close(self, whole: bool) -> None:
        """A turn that was cut short is no part of the chat, and its prompt goes back to be asked again."""
        if turn := self._open:
            turn.whole, self._open = whole, None
            if not whole and not self.prompt.toPlainText():
                self.prompt.setPlainText(turn.prompt)
                self.attached.set(self.attached.pictures or turn.pictures)

    def _show(self) -> None:
        for view in (self.original, self.export):
            view.set(list(self._pieces(view is self.export)))
            view.show_end()
        alone = self.turns[-1].alone if self.turns else self._alone
        self._original_side.setVisible(not alone)
        self._export_name.setText(f"Export, in {self._server.server}" if self._server else "Export")
        self._original_name.setText(self._other.name if self._other else "Original")
        self.other.setText("Without the GGUF" if self._other else "Beside a GGUF…")
        self.other.setVisible(not self._host and not (self._serving and self._alone))
        self.compare.setVisible(self._serving and self._has_other)
        self.ask.setText("Ask" if self._alone else "Ask both")
        self.ask.setToolTip(tooltip(HOW if not self._alone else HOW_ALONE if self._serving else NO_ORIGINAL))
        note = self.turns[-1].describe() if self.turns else ""
        awaited = "the picture is read" if self.attached.is_reading else "the server answers"
        self.parting.setText(f"It will be asked as soon as {awaited}." if self._asks_when_ready else note)
        self.parting.setVisible(bool(self.parting.text()) and not self.task.busy)
        self._enable()

    def _enable(self) -> None:
        self.ask.setEnabled(not self.task.busy and bool(self.prompt.toPlainText().strip()))
        self.clear.setEnabled(bool(self.turns))

    def _pieces(self, of_export: bool) -> Iterator[TextSpan]:
        for index, turn in enumerate(self.turns):
            answer = turn.export if of_export else turn.original
            parting = turn.parting
            asked = "".join(f"[{each.name}] " for each in turn.pictures) + turn.prompt
            yield TextSpan(("\n\n" if index else "") + readable(asked) + "\n", "muted", bold=True)
            yield TextSpan(readable(answer[:parting]))
            if parting is not None:
                yield TextSpan(readable(answer[parting:]), shade=PARTED_SHADE)
