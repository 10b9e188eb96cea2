"""The simple path's questions after the model: where it will run, what matters, and the user's own data."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import QSignalBlocker
from PySide6.QtWidgets import QComboBox, QLineEdit, QPushButton, QSpinBox, QWidget

from bitlathe.app.window.state.naming import located
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.state.simple_path import SimplePath
from bitlathe.app.window.widgets import dialogs
from bitlathe.app.window.widgets.basics import STRETCH, button, card, column, label, one_line, panel, row, tooltip
from bitlathe.core.engines.gpus import CPU, GPUS, gpu_label
from bitlathe.core.planning.places import Place
from bitlathe.core.settings import Target
from bitlathe.core.system.disk import describe_bytes

PLACES = {
    "here": ("This computer", "One file that llama.cpp runs here, on the processor or a graphics card."),
    "server": ("A server's cards", "For a server such as vLLM, which answers many people at once."),
    "ollama": ("Ollama or LM Studio", "One file that these apps can open on this computer."),
}
GOALS = {
    "balanced": ("A balance", "Much smaller than the original, and close to it. The usual choice."),
    "closest": ("Closest", "As near to the original's answers as will fit."),
    "smallest": ("Smallest", "As small as it can be while it stays usable."),
    "fastest": ("Fastest", "The most words a second."),
    "size": ("A size", "As close to the original as a size that you type allows."),
}
OWN_DATA = "Texts, chats or pictures like those that the model will see. It is fitted to them, and then judged on them."
MOST_CARDS = 64


class Questions(QWidget):
    def __init__(self, session: Session, path: SimplePath) -> None:
        super().__init__()
        self._session, self._path = session, path
        self.places = _chips(PLACES, lambda where: path.answer(where=where))
        self.goals = _chips(GOALS, self._aim)
        self.computer = one_line("", "muted")
        self.gpu, self.cards, self.size_field = QComboBox(), QSpinBox(), QLineEdit()
        for name in (name for names in GPUS.values() for name in names):
            self.gpu.addItem(gpu_label(name), name)
        self.gpu.setMaxVisibleItems(16)
        self.gpu.activated.connect(lambda: path.answer(gpu=self.gpu.currentData()))
        self.cards.setRange(1, MOST_CARDS)
        self.cards.setSuffix(" ×")
        self.cards.valueChanged.connect(lambda count: path.answer(cards=count))
        self.size_field.setPlaceholderText("Such as 4GB")
        self.size_field.editingFinished.connect(self._size_typed)
        for field, name in ((self.gpu, "The server's card"), (self.cards, "How many cards"), (self.size_field, "Size")):
            field.setAccessibleName(name)
            field.setToolTip(tooltip(name))
        self._server = panel(row(self.cards, (self.gpu, 1), spacing=6))
        self.goal = one_line("", "muted")
        self.data = one_line("", "muted")
        self.add_files = button("Add files…", self._add_files, tip=OWN_DATA)
        self.add_folder = button("Add a folder…", self._add_folder, tip=OWN_DATA)
        self.remove_data = button("Remove", lambda: session.change(calibration=()), "link")
        for line in (self.computer, self.goal):  # so that nothing moves when a field takes its place
            line.setFixedHeight(self.fontMetrics().height() + 16)
        for part in (self._server, self.size_field):
            part.setFixedHeight(self.computer.height())
        where = row(*self.places.values(), STRETCH, spacing=6), self.computer, self._server
        what = row(*self.goals.values(), STRETCH, spacing=6), self.goal, self.size_field
        own = column(label("4. Your data, if you like", "heading"), self.data, spacing=2)
        cards = (
            card(STRETCH, label("2. Where will it run?", "heading"), *where, STRETCH, spacing=6),
            card(STRETCH, label("3. What matters most?", "heading"), *what, STRETCH, spacing=6),
            card(row((own, 1), self.remove_data, self.add_files, self.add_folder, spacing=6)),
        )
        self.setLayout(column((cards[0], 3), (cards[1], 3), (cards[2], 2)))

    def refresh(self) -> None:
        answers, place = self._path.answers, self._path.place()
        for chips, chosen in ((self.places, answers.where), (self.goals, answers.goal)):
            for name, chip in chips.items():
                chip.setChecked(name == chosen)
        self._server.setVisible(answers.where == "server")
        self.computer.setVisible(answers.where != "server")
        self.computer.setText(_describe(place) if place else "Looking at this computer…")
        self.gpu.setCurrentIndex(self.gpu.findData(answers.gpu))
        with QSignalBlocker(self.cards):
            self.cards.setValue(answers.cards)
        self.size_field.setVisible(answers.goal == "size")
        self.goal.setVisible(answers.goal != "size")
        self.goal.setText(GOALS[answers.goal][1])
        sources = self._session.draft.job.calibration
        architecture = self._session.draft.architecture
        instead = "no picture is used" if architecture and architecture.takes_pictures else "general text is used"
        self.data.setText(", ".join(Path(each).name for each in sources) or f"Without it, {instead}.")
        self.remove_data.setVisible(bool(sources))

    def _aim(self, goal: str) -> None:
        self._path.answer(goal=goal)
        if goal == "size":
            self.size_field.setFocus()

    def _size_typed(self) -> None:
        size = self.size_field.text().strip() or None
        if size != self._path.answers.size:
            self._path.answer(size=size)

    def _add_files(self) -> None:
        self.add_data(*dialogs.choose_files(self, "Add your own data"))

    def _add_folder(self) -> None:
        self.add_data(dialogs.choose_folder(self, "Add a folder of your own data"))

    def add_data(self, *names: str) -> None:
        sources = (*self._session.draft.job.calibration, *filter(None, map(located, names)))
        self._session.change(calibration=tuple(dict.fromkeys(sources)))


def _describe(place: Place) -> str:
    memory = Target.checked(gpu_memory=place.memory).gpu_memory_bytes
    name = place.title[:1].upper() + place.title[1:]
    processor = "'s processor" if place.gpu == CPU else ""
    return f"{name}{processor}, with {describe_bytes(memory)} of memory" if memory else name


def _chips(choices: Mapping[str, tuple[str, str]], choose: Callable[[Any], None]) -> dict[str, QPushButton]:
    chips = {name: button(text, partial(choose, name), "chip", tip) for name, (text, tip) in choices.items()}
    for chip in chips.values():
        chip.setCheckable(True)
    return chips
