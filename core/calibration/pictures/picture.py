"""A picture, held by reference and decoded each time that it is needed."""

import base64
import hashlib
import io
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitlathe.core.calibration.pictures.decoding import MAX_BYTES, TOO_LARGE, Undecodable, check_whole, decode
from bitlathe.core.calibration.pictures.spool import Spooled
from bitlathe.core.errors import Refused, SourceChanged

if TYPE_CHECKING:
    from PIL.Image import Image

THUMBNAIL_SIDE = 160


class BadPicture(Refused):
    """A picture is missing, damaged or too large. The message names it, with its row."""


class Picture:
    """`source` is a file, or what gives the bytes of a picture that has no file of its own.

    `name` and `place`, which is its row, are for messages to the user alone.
    """

    def __init__(self, source: Path | Callable[[], bytes], name: str = "", place: str = "") -> None:
        self.name = name
        self.place = place
        self._source = source
        self._digest: str | None = None
        self._is_checked = False

    @classmethod
    def from_file(cls, path: str | Path) -> "Picture":
        return cls(Path(path).expanduser().absolute(), str(path))

    @classmethod
    def from_bytes(cls, data: bytes, place: str = "") -> "Picture":
        return cls(lambda: data, place=place)

    @classmethod
    def from_data_url(cls, url: str, place: str = "") -> "Picture":
        """Also takes base64 with no `data:` before it."""
        return cls(partial(_from_base64, url), place=place)

    def __repr__(self) -> str:
        return "Picture()"  # no name, so that none can reach a log this way

    def __reduce__(self) -> tuple[Any, ...]:
        Picture.keep(self)
        return Picture, (self._source, self.name, self.place), {"_digest": self._digest}

    def __deepcopy__(self, memo: object) -> "Picture":
        return self

    @property
    def path(self) -> Path | None:
        return self._source if isinstance(self._source, Path) else None

    @property
    def digest(self) -> str:
        """The SHA-256 of its bytes, when they were first read."""
        if self._digest is None:
            self.read()
        return str(self._digest)

    @property
    def identity(self) -> str:
        """What it shares with its copies."""
        try:
            return self.digest
        except BadPicture:  # which is told if its row is drawn
            return self.name

    def read(self) -> bytes:
        with self._named():
            data = _read_file(self._source) if isinstance(self._source, Path) else self._source()
        digest = hashlib.sha256(data).hexdigest()
        if self._digest not in (None, digest):
            raise SourceChanged(self._sentence("changed while it was in use. Put it back, or start again"))
        self._digest = digest
        return data

    def open(self) -> "Image":
        """Return it in RGB, as a viewer shows it. Raises BadPicture."""
        with self._named():
            return decode(self.read())

    def check(self) -> None:
        """Raise what `open` would."""
        if not self._is_checked:
            with self._named():
                check_whole(self.read())
            self._is_checked = True

    def keep(self) -> None:
        """Move bytes that lie in memory or in an open archive to disk, for as long as this lasts."""
        if not isinstance(self._source, Path | Spooled):
            try:
                self._source = Spooled(self._source())
            except Undecodable as problem:  # which is told if its row is drawn
                self._source = partial(_fail, str(problem))

    def data_url(self, longest_side: int | None = None) -> str:
        """Return what `open` gives as a PNG, so that a server sees the same pixels and no metadata."""
        image = self.open()
        if longest_side:
            image.thumbnail((longest_side, longest_side))
        return f"data:image/png;base64,{_in_base64(image, 'PNG')}"

    def thumbnail(self, side: int = THUMBNAIL_SIDE) -> str:
        """Return a small JPEG, in base64."""
        image = self.open()
        image.thumbnail((side, side))
        return _in_base64(image, "JPEG")

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except Undecodable as problem:
            raise BadPicture(self._sentence(str(problem))) from None

    def _sentence(self, problem: str) -> str:
        start = f"{self.place}: the picture" if self.place else "The picture"
        return " ".join(filter(None, (start, self.name, problem))) + "."


class RemotePicture(Picture):
    """It is fetched once, when it is first read: most rows are never drawn."""

    def __init__(self, address: str, fetch: Callable[[], bytes], name: str, place: str) -> None:
        super().__init__(fetch, name, place)
        self._address = address

    @property
    def identity(self) -> str:
        return self._address

    def keep(self) -> None:
        """Its address is enough."""

    def read(self) -> bytes:
        super().keep()
        return super().read()


def _read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device might never end
            raise Undecodable("is not a file. Check the path")
        if status.st_size > MAX_BYTES:
            raise Undecodable(TOO_LARGE)
        return path.read_bytes()
    except (FileNotFoundError, ValueError):
        raise Undecodable("is missing. Check the path") from None
    except OSError as error:
        raise Undecodable(f"cannot be read: {error.strerror}. Check the file") from None


def _from_base64(url: str) -> bytes:
    text = url.partition(",")[2] if url[:5].lower() == "data:" else url
    try:
        return base64.urlsafe_b64decode(text + "==")  # which reads either alphabet
    except ValueError:
        raise Undecodable("is not whole base64. Save the row again") from None


def _in_base64(image: "Image", kind: str) -> str:
    saved = io.BytesIO()
    image.save(saved, kind, compress_level=1)
    return base64.b64encode(saved.getvalue()).decode()


def _fail(problem: str) -> bytes:
    raise Undecodable(problem)
