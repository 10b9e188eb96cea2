"""The changes with which a job that is refused would pass. One click makes one."""

from collections.abc import Sequence
from functools import partial

from PySide6.QtWidgets import QWidget

from bitlathe.app.window.state.remedies import describe_remedy
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.widgets.basics import button, column, panel, paragraph, row
from bitlathe.app.window.widgets.notices import with_icon
from bitlathe.core.planning.option_search import Settings

MOST = 2  # the least change, and the closest export that fits


class RemedyList(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.remedies: Sequence[Settings] = ()
        self.words = [paragraph() for _ in range(MOST)]
        self.use = [button("Use this", partial(self._use, place), "link") for place in range(MOST)]
        self._rows = [
            with_icon("good", panel(row((words, 1), use))) for words, use in zip(self.words, self.use, strict=True)
        ]
        self.setLayout(column(*self._rows, spacing=2))
        self.hide()

    def refresh(self, wanted: bool = True) -> None:
        draft = self._session.draft
        self.remedies = (self._session.remedies.changes(draft) if wanted else None) or ()
        for words, use, settings in zip(self.words, self.use, self.remedies, strict=False):
            words.setText(describe_remedy(draft.job, settings))
            use.setAccessibleName(f"Use this: {words.text()}")
        for place, line in enumerate(self._rows):
            line.setVisible(place < len(self.remedies))
        self.setVisible(bool(self.remedies))

    def _use(self, place: int) -> None:
        self._session.change(**self.remedies[place], measurements=None)
