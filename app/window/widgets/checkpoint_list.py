"""Quantized checkpoints that are at hand: the exports of earlier runs, and those in the Hub's cache."""

from collections.abc import Callable
from functools import partial

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from bitlathe.app.window.state.background import Background
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.widgets.basics import column
from bitlathe.app.window.widgets.notices import Placeholder
from bitlathe.app.window.widgets.readouts import Table
from bitlathe.core.checkpoint.files.finding_models import FoundModel, models_on_disk
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.system.disk import describe_bytes

HINT = "Give its folder or Hub id above, or drop a folder here. Your own exports and downloads are listed here too."


class CheckpointList(QWidget):
    def __init__(self, session: Session, choose: Callable[[str], None]) -> None:
        super().__init__()
        self._session = session
        self._looks = 0  # the disk is looked at anew whenever this comes into view
        self._listed: list[FoundModel] = []
        self.table = Table("Quantized checkpoints at hand", ("Checkpoint", "Size"), numbers=(1,))
        for signal in (self.table.itemClicked, self.table.itemActivated):
            signal.connect(lambda item: choose(item.text(0)))
        self._nothing = Placeholder("wrench", "No checkpoint yet", HINT)
        self._disk = Background(self)
        self._disk.finished.connect(self.refresh)
        self.setLayout(column((self.table, 1), (self._nothing, 1)))

    def showEvent(self, event: QShowEvent) -> None:
        self._looks += 1
        self.refresh()

    def refresh(self) -> None:
        found = self._found() if self.isVisible() else None
        if found is not None and found != self._listed:
            self._listed = found
            self.table.set_rows((each.name, describe_bytes(each.size_bytes)) for each in found)
        self.table.setVisible(bool(self._listed))
        self._nothing.setVisible(not self._listed)

    def _found(self) -> list[FoundModel] | None:
        """Of a host, only the exports that were made there are known."""
        host = self._session.draft.host
        sizes = {
            record.finished.output: record.finished.size_bytes
            for record in reversed(self._session.runner.records.values())
            if record.finished and record.host == host and Recipe(record.job).divisible
        }
        if host:
            return [FoundModel(name=name, size_bytes=size, on_disk=True) for name, size in sizes.items()]
        return self._disk.soon("disk", self._looks, partial(models_on_disk, list(sizes), quantized=True))
