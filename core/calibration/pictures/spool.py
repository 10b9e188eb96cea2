"""Bytes set aside on disk. The file has no name, so even a killed process leaves no picture behind."""

import tempfile
import threading
import weakref
from functools import cache

from bitlathe.core.errors import Refused


class _Spool:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        self.lock = threading.Lock()
        self.end = 0
        self.gaps: list[tuple[int, int]] = []  # the size and the start of each
        weakref.finalize(self, self.file.close)

    def room_for(self, size: int) -> tuple[int, int]:
        """Drawing drops most of the rows that it has held, so their room is used again."""
        if gap := min((each for each in self.gaps if each[0] >= size), default=None):
            self.gaps.remove(gap)
            return gap
        self.end += size
        return size, self.end - size


@cache
def _spool() -> _Spool:
    return _Spool()


class Spooled:
    """Calling it gives the bytes back."""

    def __init__(self, data: bytes) -> None:
        try:
            spool = _spool()
            with spool.lock:
                room = spool.room_for(len(data))
                spool.file.seek(room[1])
                spool.file.write(data)
                spool.file.flush()
        except OSError as error:
            raise Refused(
                f"The rows' pictures cannot be kept in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a larger disk."
            ) from None
        self._spool, self._start, self._size = spool, room[1], len(data)
        weakref.finalize(self, spool.gaps.append, room)

    def __call__(self) -> bytes:
        with self._spool.lock:
            self._spool.file.seek(self._start)
            return self._spool.file.read(self._size)

    def __reduce__(self) -> tuple[type["Spooled"], tuple[bytes]]:
        return Spooled, (self(),)
