"""Choosing samples from a stream of rows. Memory grows with the samples, not with the stream."""

import heapq
import random
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple, TypeVar

from bitlathe.core.calibration.chat_template import Chat
from bitlathe.core.calibration.data_source import CHARS_PER_TOKEN
from bitlathe.core.calibration.pictures.picture import BadPicture
from bitlathe.core.calibration.records import Content, TextPassage, TokenIds, check_pictures, keep_pictures, pictures_of
from bitlathe.core.calibration.tokens import Encoder, windows
from bitlathe.core.calibration.unused_rows import UnusedRows
from bitlathe.core.settings import Sampling

T = TypeVar("T")
SPARE_ROWS = 4  # for each sample, to stand in for rows whose pictures turn out bad


class Window(NamedTuple):
    """One sample's ids, and the row that they were cut from."""

    ids: list[int]
    row: int | None = None  # None: running text
    more: bool = False  # the row goes on after this window
    with_pictures: Chat | None = None  # the whole row, in place of ids


class _RankedRow(NamedTuple):
    rank: float  # the highest are drawn
    place: int
    content: Content


class _SpareRows:
    """The best of the rows with pictures that were not drawn.

    Only a drawn row's pictures are opened or fetched, so a bad one is found after the draw.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._heap: list[_RankedRow] = []

    def offer(self, row: _RankedRow) -> None:
        if not (self._most and pictures_of(row.content)):
            return
        if len(self._heap) < self._most:
            heapq.heappush(self._heap, row)
        elif heapq.heappushpop(self._heap, row) is row:
            return
        keep_pictures(row.content)

    def __iter__(self) -> Iterator[_RankedRow]:
        """Each row is given once, the best first."""
        self._heap.sort()
        while self._heap:
            yield self._heap.pop()


def take_turns(streams: Iterable[Iterator[T]]) -> Iterator[T]:
    """Yield one item of each stream in turn, until all have ended."""
    waiting = deque(streams)
    while waiting:
        stream = waiting.popleft()
        for item in islice(stream, 1):
            yield item
            waiting.append(stream)


def draw(contents: Iterator[Content], sampling: Sampling, encoder: Encoder, unused: UnusedRows) -> Iterator[Window]:
    """Yield windows in the order for taking them: one from every row before a second from any."""
    first = list(islice(contents, 1))
    contents = chain(first, contents)
    if not sampling.shuffle and first and isinstance(first[0], TextPassage):
        yield from _consecutive(contents, sampling, encoder, unused)
        return
    order = random.Random(sampling.seed) if sampling.shuffle else None
    spare = _SpareRows(SPARE_ROWS * sampling.sample_count if sampling.skip_bad_rows else 0)
    rows = _reservoir(contents, sampling, order, unused, spare)
    running_text = _running_text(rows, sampling, encoder, order)
    streams = []
    for row in rows:
        _, place, content = row
        if isinstance(content, TextPassage):
            unused.note_passage(content)
            streams.append(running_text)  # it gets a turn for each of its passages
        elif pictures_of(content):
            streams.append(_first_sound(chain([row], spare), sampling, encoder, unused))
        else:
            streams.append(_split(place, content, sampling, encoder))
    yield from take_turns(streams)


def _consecutive(
    contents: Iterator[Content], sampling: Sampling, encoder: Encoder, unused: UnusedRows
) -> Iterator[Window]:
    """Yield the first windows of running text, as perplexity benchmarks cut them, then any rows."""
    first_row: list[Content] = []

    def texts() -> Iterator[str]:
        for content in contents:
            if not isinstance(content, TextPassage):
                first_row.append(content)
                return
            unused.note_passage(content)
            yield content.text

    parts = texts()
    beginning = []
    for part in parts:
        beginning.append(part)
        if not part.isspace():
            ids = encoder.stream(chain(beginning, parts), sampling.sample_count * sampling.seq_len)
            yield from map(Window, windows(ids, sampling.seq_len))
            break
    yield from draw(chain(first_row, contents), sampling, encoder, unused)


def _reservoir(
    contents: Iterator[Content], sampling: Sampling, order: random.Random | None, unused: UnusedRows, spare: _SpareRows
) -> list[_RankedRow]:
    """Return a row for each sample, any row as likely as another; with no `order`, the first."""
    heap: list[_RankedRow] = []
    for place, content in enumerate(contents):
        if isinstance(content, TextPassage) and content.text.isspace():
            continue
        rank = order.random() if order else -place
        is_full = len(heap) == sampling.sample_count
        unused.offer(rank, content)
        if is_full and rank <= heap[0].rank:
            if sampling.skip_bad_rows:
                spare.offer(_RankedRow(rank, place, content))
            continue
        keep_pictures(content)
        unused.note_row(place, content)
        row = _RankedRow(rank, place, _usable_part(content, sampling, is_full))
        if is_full:
            spare.offer(heapq.heapreplace(heap, row))
        else:
            heapq.heappush(heap, row)
    return sorted(heap, reverse=True)


def _usable_part(content: Content, sampling: Sampling, enough_rows: bool) -> Content:
    """Cut off what no sample can reach. Once there are rows enough, each gives one sample."""
    if isinstance(content, str):
        samples = 4 if enough_rows else sampling.sample_count + 4
        return content[: CHARS_PER_TOKEN * (sampling.seq_len + 64) * samples]
    if isinstance(content, TokenIds):
        return TokenIds(content.ids[: sampling.seq_len * (sampling.sample_count + 1)])
    return content


def _first_sound(
    rows: Iterable[_RankedRow], sampling: Sampling, encoder: Encoder, unused: UnusedRows
) -> Iterator[Window]:
    """Yield the first of these rows whose pictures can be read."""
    for _, place, content in rows:
        assert isinstance(content, Chat)
        try:
            check_pictures(content)
        except BadPicture as problem:
            encoder.counts.bad_picture(problem, sampling)
        else:
            unused.note_row(place, content)
            yield Window([], place, with_pictures=content)
            return


def _split(place: int, row: str | Chat | TokenIds, sampling: Sampling, encoder: Encoder) -> Iterator[Window]:
    if isinstance(row, TokenIds):
        samples = windows(row.ids, sampling.seq_len)
    else:
        text = row if isinstance(row, str) else encoder.render(row)
        samples = encoder.samples(encoder.stream([text], 2 * sampling.seq_len), sampling.seq_len)
    sample = next(samples, None)
    while sample:
        following = next(samples, None)
        yield Window(sample, place, more=following is not None)
        sample = following


def _running_text(
    rows: list[_RankedRow], sampling: Sampling, encoder: Encoder, order: random.Random | None
) -> Iterator[Window]:
    """Join neighbouring passages again, so that a small file loses nothing at their edges."""
    passages = {place: each.text for _, place, each in rows if isinstance(each, TextPassage)}
    neighbours: list[list[str]] = []
    for place in sorted(passages):
        if place - 1 not in passages:
            neighbours.append([])
        neighbours[-1].append(passages[place])
    samples: list[list[int]] = []
    for texts in neighbours:
        samples += encoder.samples(encoder.encode("".join(texts)), sampling.seq_len)
    if order:
        order.shuffle(samples)
    yield from map(Window, sorted(samples, key=len, reverse=True))
