"""Runs the queue, one run at a time, and keeps each run's record and summary up to date."""

from functools import partial
from pathlib import Path

from filelock import FileLock
from PySide6.QtCore import QObject, QTimer, Signal

from bitlathe.app.worker.messages import Run
from bitlathe.app.worker.relay import Follow, Relay, Replay, Worker
from bitlathe.core.errors import Refused
from bitlathe.core.events import Event
from bitlathe.core.project.output import moved_log
from bitlathe.core.project.runs import INTERRUPTED, RunRecord, RunStore
from bitlathe.core.report.summary import RunSummary

REDRAW_MS = 250


class Runner(QObject):
    listed = Signal()  # a record was added, changed or removed
    progressed = Signal()  # a summary grew; at most every REDRAW_MS, however fast events come
    began = Signal(str)  # a run's id
    ended = Signal()
    succeeded = Signal(str, str)  # a followed run was resumed where it runs: its id, and that of the new run
    troubled = Signal(str)  # the history or a project could not be written

    def __init__(self, parent: QObject, store: RunStore) -> None:
        super().__init__(parent)
        self.store = store
        self.records = {record.id: record for record in store.load()}
        self.active: str | None = None
        self.worker: Worker | None = None
        self.followed: dict[str, Follow] = {}  # runs that go on elsewhere
        self.diagnostics: dict[str, str] = {}
        self._summaries: dict[str, RunSummary] = {}
        self._filling: dict[QObject, RunSummary] = {}
        self._lock: FileLock | None = None
        self._redraw = QTimer(self, singleShot=True, interval=REDRAW_MS)
        self._redraw.timeout.connect(self.progressed)

    @property
    def queued(self) -> list[RunRecord]:
        return [record for record in self.records.values() if record.state == "queued"]

    def summary(self, run_id: str) -> RunSummary:
        """At once, and empty at first if the log is yet to be read."""
        if run_id not in self._summaries:
            self._summaries[run_id] = RunSummary()
            if self.records[run_id].started is not None:
                replay = Replay(self, self.store.log(self.records[run_id]))
                self._fill(replay, self._summaries[run_id])
        return self._summaries[run_id]

    def is_loading(self, run_id: str) -> bool:
        live = run_id == self.active or run_id in self.followed
        return not live and any(each is self._summaries.get(run_id) for each in self._filling.values())

    def enqueue(self, record: RunRecord) -> None:
        record = record.changed(state="queued", ending=None)
        self.store.save(record)
        self.keep(record)

    def start(self, run_id: str) -> None:
        """Start or resume a run. While another is active, it waits its turn."""
        record, stored = self.records[run_id], self.store.read(run_id)
        if stored and stored.state in ("running", "finished"):  # another window has taken it
            self.keep(stored)
        elif not self.active and (lock := self.store.claim(record)):
            self._launch(record, lock)
        else:
            self.enqueue(record)

    def _launch(self, record: RunRecord, lock: FileLock) -> None:
        run_id, self._lock = record.id, lock
        self.active, self.worker = run_id, Worker(self, Run(job=record.job), self.store.log(record))
        self._summaries[run_id] = RunSummary()
        self.worker.finished.connect(self._finish)
        self._fill(self.worker, self._summaries[run_id])
        self._save(record.changed(state="running", started=None, ending=None))
        self.began.emit(run_id)

    def start_queue(self) -> None:
        for record in self.queued:
            if self.active is None:
                self.start(record.id)

    def pause(self, paused: bool) -> None:
        if self.worker:
            self.worker.pause(paused)
            self.listed.emit()

    def stop(self) -> None:
        if self.worker:
            self.worker.stop()

    def shut_down(self) -> None:
        while self.followed:
            self.followed.popitem()[1].shut_down()
        if self.worker:
            self.worker.shut_down()
            self._close_record()

    def remove(self, run_id: str) -> None:
        self.store.remove(self.records.pop(run_id))
        self._summaries.pop(run_id, None)
        self.listed.emit()

    def adopt(self, log: Path) -> RunRecord:
        record = self.store.adopt(log, list(self.records.values()))
        if record.state in ("stopped", "failed") or record != self.records.get(record.id):
            self._summaries.pop(record.id, None)  # its log may have grown
        self.keep(record)
        return record

    def follow(self, log: Path) -> str:
        """Adopt a run made anywhere and, if its log has not ended, show it as it goes on."""
        record = self.adopt(log)
        if record.ending is INTERRUPTED:
            self.followed[record.id] = follower = Follow(self, log)
            self._summaries[record.id] = RunSummary()
            follower.finished.connect(partial(self._stop_following, record))
            self._fill(follower, self._summaries[record.id])
            self.keep(record.changed(state="running", ending=None))
        return record.id

    def _stop_following(self, record: RunRecord) -> None:
        if follower := self.followed.pop(record.id, None):
            self.keep(record)
            try:
                log = moved_log(follower.log)
                latest = self.adopt(log).id if follower.dismissed else self.follow(log)
            except Refused as error:
                self.troubled.emit(str(error))
            else:
                self.succeeded.emit(record.id, latest)

    def keep(self, record: RunRecord) -> None:
        self.records[record.id] = record
        self.listed.emit()

    def _save(self, record: RunRecord) -> None:
        """A run goes on even if its record cannot be written."""
        try:
            self.store.save(record)
            if record.project and record.ending:
                record = self.store.file_in_project(record, record.project)
        except Refused as error:
            self.troubled.emit(str(error))
        self.keep(record)

    def _fill(self, relay: Relay, summary: RunSummary) -> None:
        self._filling[relay] = summary
        relay.received.connect(self._receive)
        relay.finished.connect(self._filled)
        relay.start()

    def _receive(self, events: list[Event]) -> None:
        summary = self._filling[self.sender()]
        for event in events:
            summary.add(event)
        if self.active and self.sender() is self.worker and summary.started and not self.records[self.active].started:
            self._save(self.records[self.active].changed(started=summary.started.time))
        if not self._redraw.isActive():
            self._redraw.start()

    def _filled(self) -> None:
        del self._filling[self.sender()]
        self.sender().deleteLater()
        self.progressed.emit()

    def _finish(self) -> None:
        if self.active:
            record = self._close_record()
            self.ended.emit()
            if record.state != "stopped":  # the queue goes on after a failure, but Stop means stop
                self.start_queue()

    def _close_record(self) -> RunRecord:
        assert self.active and self.worker and self._lock
        summary, lock = self._summaries[self.active], self._lock
        record = self.records[self.active].ended(summary.finished or summary.failed or INTERRUPTED)
        self.diagnostics[record.id] = self.worker.diagnostics
        self.active = self.worker = self._lock = None
        self._save(record)
        lock.release()
        return record
