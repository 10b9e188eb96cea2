"""Work that yields events, done once for all who ask for it."""

from collections.abc import Callable, Generator, Hashable
from typing import Any, TypeVar, cast

from bitlathe.core.events import Event

T = TypeVar("T")


class Memo:
    def __init__(self, latest_only: bool = False) -> None:
        """With `latest_only`, a result is dropped before the next is made, as both may not fit."""
        self._latest_only = latest_only
        self._results: dict[Hashable, tuple[list[Event], Any]] = {}

    def get(self, key: Hashable, make: Callable[[], Generator[Event, None, T]]) -> Generator[Event, None, T]:
        """Whoever asks later gets the same events again."""
        if key in self._results:
            yield from self._results[key][0]
            return cast(T, self._results[key][1])
        if self._latest_only:
            self.clear()
        events, steps = [], make()
        while True:
            try:
                events.append(next(steps))
            except StopIteration as end:
                self._results[key] = events, end.value
                return cast(T, end.value)
            yield events[-1]

    def value(self, key: Hashable, make: Callable[[], T]) -> T:
        """The same for work with no events."""
        if key not in self._results:
            self._results[key] = [], make()
        return cast(T, self._results[key][1])

    def __contains__(self, key: Hashable) -> bool:
        return key in self._results

    def clear(self) -> None:
        self._results.clear()
