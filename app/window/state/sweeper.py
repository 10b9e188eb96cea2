"""The window's sweep. Like a run it is detached, so the next window finds it again."""

import uuid
from contextlib import suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from PySide6.QtCore import QObject, QTimer, Signal

from bitlathe.app.jobs.follower import ConnectionLost, RunFollower
from bitlathe.app.jobs.messages import Message
from bitlathe.app.window.state.runner import REDRAW_MS, Runner
from bitlathe.app.window.threads.relay import LogReader
from bitlathe.app.window.threads.sweep_follower import SweepFollowerThread
from bitlathe.core.errors import Refused
from bitlathe.core.events import Failed, LayerDone, Phase
from bitlathe.core.project.runs import INTERRUPTED
from bitlathe.core.project.sweeps import Candidate, CandidateEvent, SweepFinished
from bitlathe.core.report.summary import RunSummary
from bitlathe.core.settings import Job
from bitlathe.core.system.disk import write_atomically


class StoredSweep(BaseModel):
    """The latest sweep, as `sweep.json` in the data folder holds it."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    version: Literal[1] = 1
    job: Job  # its output is the sweep's folder
    host: str | None
    candidates: tuple[Candidate, ...]
    attempt: str | None = Field(default=None, pattern="^[0-9a-f]{32}$")  # while its worker may be at work
    ending: SweepFinished | Failed | None = None


class Sweeper(QObject):
    """Queued runs wait for a sweep, as they would compete with it for the device."""

    changed = Signal()

    def __init__(self, parent: QObject, folder: Path, runner: Runner) -> None:
        super().__init__(parent)
        self._file, self._runner = folder / "sweep.json", runner
        self._lock = FileLock(folder / "sweep.lock", blocking=False)
        self.sweep = self._load()
        self.worker: SweepFollowerThread | None = None
        self.stop_on_exit: bool | None = None  # None: unless it is on a host
        self.progress: dict[str, RunSummary] = {}  # by candidate; without the layers
        self.latest: Phase | ConnectionLost | None = None  # of the sweep as a whole
        self._reader: LogReader | None = None
        self._redraw = QTimer(self, singleShot=True, interval=REDRAW_MS)
        self._redraw.timeout.connect(self.changed)

    def find_left_sweep(self) -> None:
        if self.sweep and self.sweep.attempt and not self.sweep.ending:
            with suppress(Refused):  # another window has it
                self._follow(self.sweep, begin=False)
        elif self.can_resume:
            self._reader = LogReader(self, self._file.with_suffix(".jsonl"))  # how far it had come
            self._reader.received.connect(self._receive)
            self._reader.start()

    @property
    def can_resume(self) -> bool:
        return self.sweep is not None and isinstance(self.sweep.ending, Failed)

    def start(self, sweep: StoredSweep) -> None:
        """The same sweep again resumes."""
        if self._runner.active or self.worker:
            raise Refused("Something is running. Wait for it to end, or stop it first.")
        self._follow(sweep, begin=True)

    def stop(self) -> None:
        if self.worker:
            self.worker.stop()
            self.changed.emit()

    def shut_down(self) -> None:
        if worker := self.worker:
            follower = worker.follower
            if self.stop_on_exit or (self.stop_on_exit is None and not (follower.host and follower.begun)):
                worker.stop_and_wait()
            worker.shut_down()
            if follower.over or not follower.begun:
                self._close(worker)
            self._release()

    def _follow(self, sweep: StoredSweep, begin: bool) -> None:
        attempt, copy = sweep.attempt or uuid.uuid4().hex, self._file.with_suffix(".jsonl")
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            if begin:
                copy.unlink(missing_ok=True)
            self._save(sweep.model_copy(update={"attempt": attempt, "ending": None}))
        except Timeout:
            raise Refused("Another window is running a sweep. Wait for it to end, or stop it there.") from None
        except OSError as error:
            self._lock.release()
            raise Refused(f"Cannot write to {self._file.parent}: {error.strerror}. Check the free space.") from None
        history = self._runner.store.folder.absolute()
        folder = None if sweep.host else history / "attempts"
        job = sweep.job if begin else None
        follower = RunFollower(sweep.host, attempt, job, bool(sweep.attempt), folder, sweep.candidates)
        self.progress, self.latest, self._reader = {}, None, None
        self._runner.held = True
        self.worker = worker = SweepFollowerThread(self, follower, copy, sweep.job, history)
        worker.received.connect(self._receive)
        worker.finished.connect(self._finish)
        worker.start()
        self.changed.emit()

    def _receive(self, batch: list[Message]) -> None:
        if self.sender() not in (self.worker, self._reader):
            return
        for message in batch:
            if isinstance(message, Phase | ConnectionLost):
                self.latest = message
            elif isinstance(message, CandidateEvent) and not isinstance(message.event, LayerDone):
                self.latest = None
                self.progress.setdefault(message.name, RunSummary()).add(message.event)
        if not self._redraw.isActive():
            self._redraw.start()

    def _finish(self) -> None:
        if worker := self.worker:
            self._close(worker)
            self._release()
            self._runner.take_news()
            self.changed.emit()
            if not worker.stopping:
                self._runner.start_queue()

    def _close(self, worker: SweepFollowerThread) -> None:
        assert self.sweep
        unsettled = worker.follower.begun and not worker.follower.over  # Resume then looks for it first
        ending = worker.result or (worker.ending if isinstance(worker.ending, Failed) else INTERRUPTED)
        with suppress(OSError):
            attempt = self.sweep.attempt if unsettled else None
            self._save(self.sweep.model_copy(update={"attempt": attempt, "ending": ending}))

    def _release(self) -> None:
        self.worker, self._runner.held = None, False
        self._lock.release()

    def _save(self, sweep: StoredSweep) -> None:
        self.sweep = sweep
        write_atomically(self._file, sweep.model_dump_json(indent=1))

    def _load(self) -> StoredSweep | None:
        """Its exports are on Runs and its table is in its folder, so a damaged file costs little."""
        try:
            return StoredSweep.model_validate_json(self._file.read_bytes())
        except (OSError, ValidationError):
            return None
