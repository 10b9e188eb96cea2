"""The few questions and messages that must be answered before going on.

Their text is always plain.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QInputDialog, QMessageBox, QWidget

from bitlathe.app.window.state.wording import in_window_words
from bitlathe.app.window.widgets.host_browser import HostBrowser
from bitlathe.core.errors import BitlatheError


def ask(parent: QWidget, question: str, detail: str, *answers: str) -> str:
    """The first answer is the default, and the last is what Escape gives."""
    box = QMessageBox(parent)
    box.setWindowTitle("bitlathe")
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.setText(f"{question}\n\n{detail}".strip())
    buttons = [box.addButton(answer, QMessageBox.ButtonRole.ActionRole) for answer in answers]
    box.setDefaultButton(buttons[0])
    box.setEscapeButton(buttons[-1])
    box.exec()
    box.deleteLater()
    for answer, button in zip(answers, buttons, strict=True):
        if button is box.clickedButton():
            return answer
    return answers[-1]


def ask_text(parent: QWidget, question: str) -> str:
    text, accepted = QInputDialog.getText(parent, "bitlathe", question)
    return text.strip() if accepted else ""


def tell(parent: QWidget, title: str, detail: str) -> None:
    ask(parent, title, detail, "OK")


@contextmanager
def refusals_shown(parent: QWidget, title: str) -> Iterator[None]:
    try:
        yield
    except BitlatheError as error:
        tell(parent, title, in_window_words(str(error)))


def choose_folder(parent: QWidget, title: str, host: str | None = None) -> str:
    if host:
        return next(iter(HostBrowser(parent, title, host, files=False).choose()), "")
    return QFileDialog.getExistingDirectory(parent, title)


def choose_files(parent: QWidget, title: str, host: str | None = None) -> list[str]:
    """On a host, folders can be chosen too."""
    if host:
        return HostBrowser(parent, title, host, files=True).choose()
    return QFileDialog.getOpenFileNames(parent, title)[0]


def choose_pictures(parent: QWidget) -> list[str]:
    from bitlathe.core.calibration.pictures.decoding import SUFFIXES  # brings in Pillow

    kinds = f"Pictures ({' '.join(f'*{suffix}' for suffix in SUFFIXES)});;All files (*)"
    return QFileDialog.getOpenFileNames(parent, "Choose pictures", "", kinds)[0]


def choose_file(parent: QWidget, title: str, kinds: str) -> Path | None:
    name = QFileDialog.getOpenFileName(parent, title, "", kinds)[0]
    return Path(name) if name else None


def choose_new_file(parent: QWidget, title: str, suggestion: Path, kinds: str) -> Path | None:
    """The suffix is added inside the dialog, so that it asks before replacing the file that will really be written."""
    dialog = QFileDialog(parent, title, str(suggestion), kinds)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setDefaultSuffix(suggestion.suffix)
    chosen = Path(dialog.selectedFiles()[0]) if dialog.exec() else None
    dialog.deleteLater()
    return chosen
