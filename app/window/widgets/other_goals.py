"""What each answer to "What matters most?" would give, side by side. A click takes one."""

from PySide6.QtWidgets import QTreeWidgetItem

from bitlathe.app.window.state.simple_path import SimplePath
from bitlathe.app.window.widgets.questions import GOALS
from bitlathe.app.window.widgets.readouts import UNKNOWN, Table
from bitlathe.app.window.widgets.recommended import FITS, describe_speed
from bitlathe.core.planning.recommendation import Goal, Recommendation
from bitlathe.core.system.disk import describe_bytes

COMPARED: tuple[Goal, ...] = ("balanced", "closest", "smallest", "fastest")
HEADINGS = ("If you choose", "You get", "Size", "Fits", "Tokens a second", "In words")


class OtherGoals(Table):
    def __init__(self, path: SimplePath) -> None:
        super().__init__("What each choice would give", HEADINGS, numbers=(2, 4), wide=5)
        self._path = path
        self._rows: list[tuple[str, ...]] = []
        self.itemClicked.connect(self._choose)
        self.itemActivated.connect(self._choose)

    def refresh(self) -> None:
        rows = [self._cells(goal) for goal in COMPARED]
        if rows != self._rows:
            self._rows = rows
            self.set_rows(rows)
        self.fit_rows(len(rows))
        for index, goal in enumerate(COMPARED):
            if item := self.topLevelItem(index):
                item.setSelected(goal == self._path.answers.goal)

    def _cells(self, goal: Goal) -> tuple[str, ...]:
        name, meaning = GOALS[goal]
        answer = None if self._path.pending else self._path.recommendation(goal)
        if not isinstance(answer, Recommendation):
            return (name, *[UNKNOWN] * 4, meaning)
        speed = describe_speed(answer.rate) if answer.rate else UNKNOWN
        return name, answer.title, describe_bytes(answer.size_bytes), FITS[answer.fits], speed, meaning

    def _choose(self, item: QTreeWidgetItem) -> None:
        self._path.answer(goal=COMPARED[self.indexOfTopLevelItem(item)])
