"""Answers that take too long to work out between two frames, such as the whole grid."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from PySide6.QtCore import QObject, QThread

T = TypeVar("T")
# The window waits this long for Python's lock at each call from Qt; 5 ms by default.
SWITCH_SECONDS = 0.0002
_LOCK = threading.Lock()
_intervals: list[float] = []  # as each thread at work found it


class Background(QThread):
    """It works on one answer at a time, and keeps the latest of each name.

    Ask again once it has `finished`.
    """

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._answers: dict[str, tuple[object, Any]] = {}
        self._question: tuple[str, object, Callable[[], object]] | None = None

    def known(self, name: str, key: object) -> Any:
        """`key` is all that the answer depends on."""
        held, answer = self._answers.get(name, (None, None))
        return answer if held == key else None

    def soon(self, name: str, key: object, work: Callable[[], T]) -> T | None:
        if self._question is None:
            self.wait()  # it has nothing left to do but end
            if name not in self._answers or self._answers[name][0] != key:
                self._question = name, key, work
                self.start()
                return None
        answer: T | None = self.known(name, key)
        return answer

    def now(self, name: str, key: object, work: Callable[[], T]) -> T:
        self.wait()
        if self.known(name, key) is None:
            self._answers[name] = key, work()
        answer: T = self.known(name, key)
        return answer

    def run(self) -> None:
        assert self._question
        name, key, work = self._question
        answer = None
        try:
            with _quick_switches():
                answer = work()
        finally:  # a question that raised is not asked again and again
            self._answers[name], self._question = (key, answer), None


@contextmanager
def _quick_switches() -> Iterator[None]:
    """The interval is the whole process's, so it goes back only when no such thread is left."""
    with _LOCK:
        _intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_SECONDS)
    try:
        yield
    finally:
        with _LOCK:
            sys.setswitchinterval(_intervals.pop())
