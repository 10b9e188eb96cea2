"""Where a path in a row leads: beside the data file, inside its archive, or into its data set on the Hub."""

import hashlib
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol
from unicodedata import normalize
from urllib.parse import unquote

from bitlathe.core.calibration.pictures.decoding import MAX_BYTES, TOO_LARGE, Undecodable
from bitlathe.core.calibration.pictures.picture import Picture, RemotePicture

SENT_FOLDER = ".pictures"  # on a host, beside the data file
Opener = Callable[[], IO[bytes]]


class Location(Protocol):
    def find(self, path: str, place: str) -> Picture | None:
        """Return the picture that the row at `place` names by `path`, or None if there is no such file."""


@dataclass(frozen=True)
class OnDisk:
    folder: Path  # of the data file

    def find(self, path: str, place: str) -> Picture | None:
        sent = self.folder / sent_name(path)
        if os.path.isfile(sent):  # noqa: PTH113 (pathlib raises on odd names)
            return Picture(sent if sent.stat().st_size else _not_sent, path, place)
        for spelling in _spellings(path):
            file = self.folder / os.path.expanduser(spelling)  # noqa: PTH111
            if os.path.isfile(file):  # noqa: PTH113
                return Picture(file.absolute(), path, place)
        return None


@dataclass(frozen=True)
class InArchive:
    """No path leads out of it."""

    members: Mapping[str, Opener] = field(repr=False)
    folder: str  # of the data file

    def find(self, path: str, place: str) -> Picture | None:
        for spelling in _spellings(path):
            if member := self.members.get(posixpath.normpath(posixpath.join(self.folder, spelling))):
                return Picture(partial(read_limited, member), path, place)
        return None


@dataclass(frozen=True)
class OnHub:
    """Its rows are a stranger's, so no path leads to this machine's files."""

    repository: str

    def find(self, path: str, place: str) -> Picture | None:
        *inner, file = path.split("::")  # `datasets` names a file in an archive as zip://NAME::hf://ARCHIVE
        is_own = file.startswith((f"hf://datasets/{self.repository}@", f"hf://datasets/{self.repository}/"))
        if not is_own or not all(step.startswith(("zip://", "tar://")) for step in inner):
            return None
        return RemotePicture(path, partial(read_limited, partial(_open_on_hub, path)), path, place)


def sent_name(path: str) -> str:
    """Return where a host finds the picture that rows name by `path`, which may lead anywhere."""
    return f"{SENT_FOLDER}/{hashlib.sha256(path.encode(errors='replace')).hexdigest()[:32]}"


def read_limited(opener: Opener) -> bytes:
    try:
        with opener() as stream:
            data = stream.read(MAX_BYTES + 1)
    except Exception as error:  # each kind of archive and transport has errors of its own
        raise Undecodable(f"cannot be read: {error}. Check the data, or copy it again") from None
    if len(data) > MAX_BYTES:
        raise Undecodable(TOO_LARGE)
    return data


def _spellings(path: str) -> Iterator[str]:
    """Rows may come from Windows, and LLaVA's leave out the folder that trainers are given apart."""
    if path.startswith("file://"):
        path = path.removeprefix("file://")
        yield unquote(path)
    yield path
    path = path.strip().replace("\\", "/")
    for folder in ("", "images"):
        for form in (path, normalize("NFC", path), normalize("NFD", path)):  # a Mac may split a name's accents off
            yield posixpath.join(folder, form)


def _not_sent() -> bytes:
    raise Undecodable("was not sent to the host, since it is not a picture or is too large. Check the file")


def _open_on_hub(path: str) -> Any:
    from datasets.utils.file_utils import xopen

    return xopen(path, "rb")
