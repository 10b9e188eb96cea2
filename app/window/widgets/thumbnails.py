"""Small pictures in a row, and those that wait to go with the chat's next prompt."""

import base64
from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import QSize, Qt, Signal
from PySide6.QtGui import QPainter, QPaintEvent, QPixmap
from PySide6.QtWidgets import QSizePolicy, QWidget

from bitlathe.app.window.state.attachments import MOST_PICTURES, Attachment, read_attachment
from bitlathe.app.window.state.background import Background
from bitlathe.app.window.widgets.basics import button, one_line, row
from bitlathe.core.errors import Refused

GAP = 6


class Thumbnails(QWidget):
    """They shrink together if the row is too narrow for them."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.pixmaps: list[QPixmap] = []
        self._shown: Sequence[str] = ()
        self.setFixedHeight(side)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
        self.hide()

    def set(self, thumbnails: Sequence[str]) -> None:
        """Each is a JPEG in base64."""
        if thumbnails != self._shown:
            self._shown, self.pixmaps = thumbnails, [QPixmap() for _ in thumbnails]
            for pixmap, thumbnail in zip(self.pixmaps, thumbnails, strict=True):
                pixmap.loadFromData(base64.b64decode(thumbnail))
            self.setAccessibleName(f"Pictures: {len(thumbnails)}")
            self.updateGeometry()
            self.update()
        self.setVisible(bool(thumbnails))

    def sizeHint(self) -> QSize:
        return QSize(len(self.pixmaps) * (self.height() + GAP), self.height())

    def paintEvent(self, event: QPaintEvent) -> None:
        side, left = min(self.height(), self.width() // max(len(self.pixmaps), 1) - GAP), 0
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
            for pixmap in self.pixmaps:
                size = pixmap.size().scaled(side, side, Qt.AspectRatioMode.KeepAspectRatio)
                painter.drawPixmap(left, (self.height() - size.height()) // 2, size.width(), size.height(), pixmap)
                left += size.width() + GAP


class AttachedPictures(QWidget):
    changed = Signal()
    refused = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.pictures: tuple[Attachment, ...] = ()
        self._unread: list[str] = []
        self._reads = 0  # so that a file which is attached again is read again
        self._reader = Background(self)
        self._reader.finished.connect(self._read)
        self.thumbnails, self._names = Thumbnails(44), one_line("", "caption")
        self.remove = button("Remove", lambda: self.set(()), "link")
        self.setLayout(row(self.thumbnails, (self._names, 1), self.remove, spacing=4))
        self.hide()

    @property
    def is_reading(self) -> bool:
        return bool(self._unread)

    def add(self, paths: Sequence[str]) -> None:
        room = MOST_PICTURES - len(self.pictures) - len(self._unread)
        if len(paths) > room:
            self.refused.emit(f"At most {MOST_PICTURES} pictures go with one prompt. Ask, and then attach more.")
        self._unread += paths[:room]
        self._read()

    def set(self, pictures: tuple[Attachment, ...]) -> None:
        self.pictures, self._unread = pictures, []
        self._reads += 1
        self._show()

    def _read(self) -> None:
        while self._unread:
            found = self._reader.soon("picture", self._reads, partial(read_attachment, self._unread[0]))
            if found is None:
                break
            del self._unread[0]
            self._reads += 1
            if isinstance(found, Refused):
                self.refused.emit(str(found))
            else:
                self.pictures += (found,)
        self._show()

    def _show(self) -> None:
        self.thumbnails.set([each.thumbnail for each in self.pictures])
        self._names.setText("Reading the picture…" if self._unread else ", ".join(each.name for each in self.pictures))
        self.setVisible(bool(self.pictures or self._unread))
        self.changed.emit()
