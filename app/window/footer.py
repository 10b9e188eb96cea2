"""The strip that always shows what the draft comes to, and the buttons of the screen in view."""

from collections import Counter

from PySide6.QtWidgets import QFrame, QWidget

from bitlathe.app.window.state.session import Session
from bitlathe.app.window.widgets.basics import STRETCH, Icon, button, label, row
from bitlathe.app.window.widgets.readouts import UNKNOWN
from bitlathe.core.planning.budget import describe_bytes
from bitlathe.core.report.wording import SEVERITIES, plural


class Footer(QFrame):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.setObjectName("footer")
        self._session = session
        self._buttons: QWidget | None = None
        self.output, self.memory, self._icon = label("", "heading"), label("", "heading"), Icon(size=16)
        self.findings = button("", lambda: session.go("review"), "link", "Go to the findings on the Review screen.")
        self._row = row(
            row(label("Output", "muted"), self.output, spacing=6),
            row(label("Peak memory", "muted"), self.memory, spacing=6),
            row(self._icon, self.findings, spacing=1),
            STRETCH,
            spacing=20,
        )
        self._row.setContentsMargins(22, 0, 22, 0)
        self.setLayout(self._row)
        self.setFixedHeight(self.fontMetrics().height() + 38)
        session.changed.connect(self.refresh)
        self.refresh()

    def show_buttons(self, buttons: QWidget) -> None:
        if self._buttons:
            self._buttons.hide()
        if self._row.indexOf(buttons) < 0:
            self._row.addWidget(buttons)
        self._buttons = buttons
        buttons.show()

    def refresh(self) -> None:
        draft = self._session.draft
        self.output.setText(describe_bytes(draft.plan.size_bytes) if draft.plan else UNKNOWN)
        self.memory.setText(f"≈ {describe_bytes(draft.budget.memory_bytes)}" if draft.budget else UNKNOWN)
        counts = Counter(finding.severity for finding in draft.findings)  # the most severe first
        words = [plural(count, SEVERITIES[severity].lower()) for severity, count in counts.items()]
        self.findings.setText(", ".join(words[:2]) or "No findings")
        self._icon.set_tone(next(iter(counts), "good"))
        for part in (self._icon, self.findings):
            part.setVisible(bool(draft.plan or counts))
