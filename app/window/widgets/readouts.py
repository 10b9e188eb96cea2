"""Widgets that show figures, tables and commands."""

from collections.abc import Callable, Iterable, Sequence

from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import (
    QApplication,
    QHeaderView,
    QPlainTextEdit,
    QPushButton,
    QSizePolicy,
    QTreeWidget,
    QTreeWidgetItem,
    QWidget,
)

from bitlathe.app.window import theme
from bitlathe.app.window.state.glossary import meanings
from bitlathe.app.window.widgets.basics import button, column, fill, label, one_line, paragraph, row, tooltip

UNKNOWN = "–"


class FigureBox(QWidget):
    """A number with its name above it and a note under it."""

    def __init__(self, name: str, tip: str = "") -> None:
        super().__init__()
        self.name = label(name, "caption")
        self.value = label(UNKNOWN, "figure")
        self.note = one_line("", "caption")
        self.setLayout(column(self.name, self.value, self.note, spacing=2))
        self.setToolTip(tooltip(tip))

    def set(self, value: str = UNKNOWN, note: str = "") -> None:
        self.value.setText(value)
        self.note.setText(note)
        self.setAccessibleName(f"{self.name.text()}: {value} {note}")


class Table(QTreeWidget):
    """Rows of plain text. One column takes the spare room; those in `numbers` are aligned right."""

    def __init__(
        self,
        name: str,
        headings: Sequence[str],
        numbers: Sequence[int] = (),
        wide: int | None = 0,
    ) -> None:
        super().__init__()
        self._numbers, self._wide = numbers, wide
        self.setAccessibleName(name)
        self.setRootIsDecorated(False)
        self.setUniformRowHeights(True)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setMinimumHeight(80)
        fill(self)
        self.header().setStretchLastSection(False)
        self.header().setSectionsMovable(False)
        self.set_headings(headings)

    def set_headings(self, headings: Sequence[str]) -> None:
        self.setColumnCount(len(headings))
        self.setHeaderLabels(list(headings))
        self._align(self.headerItem())
        modes = QHeaderView.ResizeMode
        for index in range(len(headings)):
            stretches = self._is_wide(index)
            self.header().setSectionResizeMode(index, modes.Stretch if stretches else modes.ResizeToContents)

    def set_rows(self, rows: Iterable[Sequence[str]]) -> list[QTreeWidgetItem]:
        items = [self.make_item(cells) for cells in rows]
        self.set_items(items)
        return items

    def make_item(self, cells: Sequence[str]) -> QTreeWidgetItem:
        item = QTreeWidgetItem(list(cells))
        self._align(item)
        for index, text in enumerate(cells):
            if self._is_wide(index):  # it may be cut short
                item.setToolTip(index, tooltip("\n\n".join([text, *meanings(text)])))
        return item

    def set_items(self, items: Sequence[QTreeWidgetItem]) -> None:
        self.clear()
        self.addTopLevelItems(items)

    def fit_rows(self, most: int) -> None:
        """Be as tall as the rows, up to `most` of them, and leave the room to others."""
        rows = min(max(self.topLevelItemCount(), 1), most)
        line = max(self.sizeHintForRow(0), self.fontMetrics().height() + 9)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.setFixedHeight(self.header().sizeHint().height() + rows * line + 8)

    def _is_wide(self, index: int) -> bool:
        return self._wide is None or index == self._wide % self.columnCount()

    def _align(self, item: QTreeWidgetItem) -> None:
        for index in self._numbers:
            item.setTextAlignment(index, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)


def text_view(name: str, *, fixed: bool = False, placeholder: str = "") -> QPlainTextEdit:
    view = QPlainTextEdit()
    view.setReadOnly(True)
    view.setAccessibleName(name)
    view.setPlaceholderText(placeholder)
    view.setTabChangesFocus(True)
    view.setFont(theme.font(0.95 if fixed else 1.0, fixed=fixed))
    view.setMinimumHeight(48)
    fill(view)
    return view


def copy_button(text: str, content: Callable[[], str], tip: str = "") -> QPushButton:
    def copy() -> None:
        QApplication.clipboard().setText(content())
        made.setMinimumWidth(made.width())
        made.setText("Copied")
        QTimer.singleShot(1200, made, lambda: made.setText(text))

    made = button(text, copy, tip=tip)
    return made


class CommandLine(QWidget):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.line = paragraph("", "command")
        self.line.setFont(theme.font(fixed=True))
        self.copy = copy_button("Copy", self.line.text)
        self.name = label(name, "heading")
        self.setLayout(row(self.name, (self.line, 1), self.copy))

    def set(self, command: str, name: str = "") -> None:
        self.name.setText(name or self.name.text())
        self.line.setText(command)
