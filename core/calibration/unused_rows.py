"""Rows that calibration leaves over. They are noted on the way, so a source is read only once."""

import heapq
import random
from collections.abc import Callable, Collection, Iterator

from bitlathe.core.calibration.pictures.picture import BadPicture
from bitlathe.core.calibration.records import Content, TextPassage, TokenIds, check_pictures, keep_pictures, pictures_of

MOST_ROWS = 256
ROW_LENGTH = 8192  # characters or ids: more than is ever scored of one row


class UnusedRows:
    """The rows of the lowest rank.

    Calibration takes the highest, so these are the same whatever the number of samples.
    A row whose picture is bad is left out, unless `on_bad_picture` raises.
    """

    def __init__(self, on_bad_picture: Callable[[BadPicture], None] = lambda _: None) -> None:
        self._on_bad_picture = on_bad_picture
        self._heap: list[tuple[float, int, Content]] = []
        self._rows: dict[int, int] = {}  # fingerprints of rows that may be drawn, by place
        self._passages: set[int] = set()
        self._offered = 0

    def offer(self, rank: float, content: Content) -> None:
        self._offered += 1
        if len(self._heap) < MOST_ROWS:
            heapq.heappush(self._heap, (-rank, self._offered, _beginning(content)))
        elif -rank > self._heap[0][0]:
            heapq.heapreplace(self._heap, (-rank, self._offered, _beginning(content)))
        else:
            return
        keep_pictures(content)

    def offer_all(self, contents: Iterator[Content], order: random.Random | None = None) -> None:
        """Rank the rows at random; with no `order`, the last rank lowest."""
        for content in contents:
            self.offer(order.random() if order else -self._offered, content)

    def note_row(self, place: int, content: Content) -> None:
        self._rows[place] = fingerprint(content)

    def note_passage(self, passage: TextPassage) -> None:
        """Count a passage as used: passages are joined before they are cut into samples."""
        self._passages.add(fingerprint(passage))

    def used(self, places: Collection[int]) -> set[int]:
        """Return the fingerprints of the noted passages and of the rows at `places`."""
        return self._passages | {self._rows[place] for place in places}

    def __iter__(self) -> Iterator[Content]:
        return self.without(())

    def without(self, used: Collection[int]) -> Iterator[Content]:
        """Yield the rows that have none of these fingerprints. Pictures are checked as their rows are taken."""
        for *_, content in sorted(self._heap, reverse=True):
            if used and fingerprint(content) in used:
                continue
            try:
                check_pictures(content)
            except BadPicture as problem:
                self._on_bad_picture(problem)
            else:
                yield content


def fingerprint(content: Content) -> int:
    """Data sets repeat rows, and a copy of a row that was used is not held out."""
    return hash((repr(_beginning(content)), *(picture.identity for picture in pictures_of(content))))


def _beginning(content: Content) -> Content:
    match content:
        case str():
            return content[:ROW_LENGTH]
        case TextPassage():
            return TextPassage(content.text[:ROW_LENGTH])
        case TokenIds():
            return TokenIds(content.ids[:ROW_LENGTH])
    return content
