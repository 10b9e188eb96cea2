"""What passes from a file's reader to the sampler."""

from typing import Any, NamedTuple

from bitlathe.core.calibration.chat_template import Chat
from bitlathe.core.calibration.pictures.picture import Picture

MAX_ROW_CHARS = 1 << 26
TOO_LONG = f"it is longer than the limit of {MAX_ROW_CHARS // 10**6} million characters"


class UnreadableFile(Exception):
    """The message completes "this file cannot be read: ...", with the remedy."""


class SeveralLists(Exception):
    """A file holds several lists of rows, and the user must choose one of `names`."""

    def __init__(self, names: list[str]) -> None:
        self.names = names


class BadRow(Exception):
    """The message completes "this row cannot be used: ..."."""


class FileRow(NamedTuple):
    """One row as its file holds it. Where it cannot be read, `problem` says why."""

    number: int  # its first line, or its place among the rows where there are no lines
    value: Any = None
    problem: str = ""
    note: str = ""  # on lines that were passed over or joined; such a record is no row


class TextPassage(NamedTuple):
    """A stretch of running text. Neighbours can be joined again."""

    text: str


class TokenIds(NamedTuple):
    ids: list[int]


Content = str | Chat | TextPassage | TokenIds


def pictures_of(content: Content) -> tuple[Picture, ...]:
    return content.pictures if isinstance(content, Chat) else ()


def keep_pictures(content: Content) -> None:
    """Whoever holds a row after the next is read calls this, since its archive may be closed by then."""
    for picture in pictures_of(content):
        picture.keep()


def check_pictures(content: Content) -> None:
    for picture in pictures_of(content):
        picture.check()
