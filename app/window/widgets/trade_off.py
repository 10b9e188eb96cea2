"""For the first screen, where there is room: every export that fits, by size and loss, with each goal's marked."""

from PySide6.QtWidgets import QWidget

from bitlathe.app.window.state.simple_path import SimplePath
from bitlathe.app.window.widgets.basics import column, paragraph
from bitlathe.app.window.widgets.charts import AgainstSize
from bitlathe.app.window.widgets.notices import Placeholder
from bitlathe.app.window.widgets.other_goals import COMPARED
from bitlathe.app.window.widgets.questions import GOALS
from bitlathe.core.planning.recommendation import Recommendation

KEY = "Each dot is an export that fits. Loss is an estimate of how far it is from the original; 4-bit AWQ has about 1."


class TradeOff(QWidget):
    def __init__(self, path: SimplePath) -> None:
        super().__init__()
        self._path = path
        self._points: list[tuple[int, float, str, str]] = []
        self.plot = AgainstSize("Size against expected loss", "loss (lower is closer)", from_zero=True)
        self._key = paragraph(KEY, "caption")
        self._nothing = Placeholder("scales", "Smaller or closer?", "Each export that fits is plotted here.")
        self.setLayout(column((self.plot, 1), self._key, (self._nothing, 1), spacing=2))

    def refresh(self) -> None:
        if self._path.pending and self._points:  # the plot before stays, so that nothing flickers
            return
        points = self._found()
        for part in (self.plot, self._key):
            part.setVisible(bool(points))
        self._nothing.setVisible(not points)
        if points != self._points:
            self._points = points
            self.plot.set(points)

    def _found(self) -> list[tuple[int, float, str, str]]:
        answers = {goal: self._path.recommendation(goal) for goal in COMPARED}
        chosen = {goal: answer for goal, answer in answers.items() if isinstance(answer, Recommendation)}
        losses: dict[int, float] = {}  # the least at each size
        for option in (option for answer in chosen.values() for option in answer.options if option.loss):
            losses[option.size_bytes] = min(option.loss, losses.get(option.size_bytes, option.loss))
        points = []
        for size, loss in losses.items():
            goals = [goal for goal, answer in chosen.items() if answer.size_bytes == size]
            role = "accent" if self._path.answers.goal in goals else "text" if goals else "baseline"
            points.append((size, loss, role, "\n".join(GOALS[goal][0] for goal in goals)))
        return sorted(points, key=lambda point: bool(point[3]))  # the marked ones are drawn last
