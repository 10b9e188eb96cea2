"""Pages in tabs, which are dealt out to more panes where there is room."""

from collections.abc import Mapping, Sequence

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QTabWidget, QWidget

from bitlathe.app.window.widgets.basics import card, column, fill, panel, row

SHARES = (3, 2)  # of a column's height, for its two panes
Pane = Sequence[QWidget]  # its pages
Arrangement = Sequence[Sequence[Pane]]  # columns, each with its panes from the top down


class Panes(QWidget):
    """A page that an arrangement leaves out is not shown in it. `narrow` has no more panes anywhere than `roomy`."""

    turned = Signal()  # other pages have come into view

    def __init__(self, name: str, titles: Mapping[QWidget, str], narrow: Arrangement, roomy: Arrangement) -> None:
        super().__init__()
        self._titles, self._arrangements = dict(titles), (narrow, roomy)
        self._frames = {page: panel(column(page)) for page in titles}
        self._hidden: set[QWidget] = set()
        self._raised: list[QWidget] = []  # the latest last
        self.roomy = False
        self._tabs = [[_tabs(name) for _ in panes] for panes in roomy]
        self._cards = {tabs: card((tabs, 1)) for each in self._tabs for tabs in each}
        self._columns = [
            panel(column(*zip(map(self._cards.__getitem__, each), SHARES, strict=False), spacing=12))
            for each in self._tabs
        ]
        self.setLayout(row(*((each, 1) for each in self._columns), spacing=12))
        for tabs in self._cards:
            tabs.currentChanged.connect(lambda: self.turned.emit())
        for frame in self._frames.values():
            frame.setParent(self)
            frame.hide()
            frame.setContentsMargins(0, 9, 0, 0)
        self._deal()

    def set_roomy(self, roomy: bool) -> None:
        if roomy != self.roomy:
            self.roomy = roomy
            self._deal()

    def set_shown(self, shown: Mapping[QWidget, bool]) -> None:
        """Each pane then shows its first page."""
        self._hidden, self._raised = {page for page, is_shown in shown.items() if not is_shown}, []
        self._deal()

    def set_title(self, page: QWidget, title: str) -> None:
        self._titles[page] = title
        for tabs in self._cards:
            tabs.setTabText(tabs.indexOf(self._frames[page]), title)

    def raise_page(self, page: QWidget) -> None:
        self._raised.append(page)
        self._raise()

    def is_turned_to(self, page: QWidget) -> bool:
        """Whether it is in view, and is not its pane's first."""
        return any(tabs.currentWidget() is self._frames[page] and tabs.currentIndex() > 0 for tabs in self._cards)

    def _raise(self) -> None:
        for page in self._raised:
            for tabs in self._cards:
                tabs.setCurrentIndex(tabs.indexOf(self._frames[page]))  # which passes over -1

    def _deal(self) -> None:
        wanted: dict[QTabWidget, list[QWidget]] = {tabs: [] for tabs in self._cards}
        for each, panes in zip(self._tabs, self._arrangements[self.roomy], strict=False):
            for tabs, pages in zip(each, panes, strict=False):
                wanted[tabs] = [page for page in pages if page not in self._hidden]
        for tabs, pages in wanted.items():
            frames = [self._frames[page] for page in pages]
            for index in reversed(range(tabs.count())):
                if tabs.widget(index) not in frames:
                    tabs.removeTab(index)
        for tabs, pages in wanted.items():
            for index, page in enumerate(pages):
                if tabs.indexOf(self._frames[page]) < 0:
                    tabs.insertTab(index, self._frames[page], self._titles[page])
            tabs.setCurrentIndex(0)
            self._cards[tabs].setVisible(bool(pages))
        for each, holder in zip(self._tabs, self._columns, strict=True):
            holder.setVisible(any(tabs.count() for tabs in each))
        self._raise()
        self.turned.emit()


def _tabs(name: str) -> QTabWidget:
    tabs = QTabWidget()
    tabs.setAccessibleName(name)
    tabs.setMinimumHeight(200)
    fill(tabs)
    return tabs
