"""The token ids that calibrate a model, and those that score it."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from bitlathe.core.calibration.chat_template import Chat
from bitlathe.core.calibration.data_source import DataSource, OnProgress, only_pictures
from bitlathe.core.calibration.drawing import Window, draw, take_turns
from bitlathe.core.calibration.extended import fetch_extended, names_extended
from bitlathe.core.calibration.picture_marks import is_bare
from bitlathe.core.calibration.pictures.decoding import is_picture_name
from bitlathe.core.calibration.records import Content, TokenIds
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.starter import names_starter, starter_samples
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.calibration.unused_rows import MOST_ROWS, UnusedRows
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.settings import Sampling
from bitlathe.core.system.locations import STARTER, is_local

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# How far to read on in running text, so that held-out text lies far from the samples at its start.
PASSAGES_PASSED = 4096
PICTURE_TOKENS = 256  # about what processors make of one, for telling whether there is data enough


@dataclass(frozen=True)
class DrawnSamples:
    """Running text has no rows: it is read in passages, and each sample counts as a row used."""

    ids: list[list[int]]  # each of 1 to seq_len tokens, never padded
    with_pictures: list[Chat]  # each counts as one sample, and is left for the model's processor
    findings: tuple[Finding, ...]
    rows_read: int
    rows_used: int
    rows_split: int  # gave several samples
    rows_cut: int  # gave only their beginning
    rows_blank: int
    rows_bad: int
    columns: tuple[str, ...]  # all that were found
    used_columns: tuple[str, ...]
    used: set[int] = field(compare=False, repr=False)  # the drawn rows' fingerprints
    unused: Iterator[Content] = field(compare=False, repr=False)  # others, read when asked for

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ids))

    @property
    def rows_left_out(self) -> int:
        """The rows that were blank, bad or not drawn."""
        return self.rows_read - self.rows_used


def holds_starter(name: str) -> bool:
    """Whether that source is the starter text, or begins with it."""
    return names_starter(name) or names_extended(name)


def draw_samples(
    sampling: Sampling,
    tokenizer: "PreTrainedTokenizerBase",
    progress: OnProgress | None = None,
    pictures: bool = False,
) -> DrawnSamples:
    """Draw from the sources in turn.

    `progress` is told the number of rows read, and may raise to cancel. `pictures` says that the model takes them.
    Raises Refused, or its subclass ColumnNeeded, whose `columns` the user must choose from.
    """
    counts = RowCounts()
    encoder = Encoder(tokenizer, counts, sampling.chat_template)
    names = list(dict.fromkeys(sampling.calibration)) or [STARTER]
    # Every name is looked up before any source is read, and each is read, even if it gets no turn.
    sources = [_SourceWindows(name, sampling, encoder, progress, pictures) for name in names]
    streams = [source.start() for source in sources]
    if not any(source.has_text for source in sources):
        counts.added_starter = True
        sources.append(_SourceWindows(STARTER, sampling.model_copy(update={"calibration": ()}), encoder))
        streams.append(sources[-1].start())
    taken = list(islice(take_turns(streams), sampling.sample_count))
    ids = [window.ids for window in taken if not window.with_pictures]
    with_pictures = [window.with_pictures for window in taken if window.with_pictures]
    tokens = sum(map(len, ids)) + PICTURE_TOKENS * sum(len(chat.pictures) for chat in with_pictures)
    _count_rows(sources, counts)
    used: set[int] = set()
    for source in sources:
        used |= source.fingerprints()
    return DrawnSamples(
        ids=ids,
        with_pictures=with_pictures,
        findings=tuple(counts.findings(sampling, len(taken), tokens)),
        rows_read=max(counts.read, counts.used + counts.blank + counts.bad),
        rows_used=counts.used,
        rows_split=counts.split,
        rows_cut=counts.cut,
        rows_blank=counts.blank,
        rows_bad=counts.bad,
        columns=tuple(counts.columns),
        used_columns=tuple(dict.fromkeys(chain.from_iterable(counts.used_columns))),
        used=used,
        unused=take_turns(source.unused(used) for source in sources),
    )


def scoring_samples(
    text: Path | None,
    tokenizer: "PreTrainedTokenizerBase",
    count: int,
    length: int,
    encoding: str | None = None,
    on_guess: Callable[[Finding], None] = lambda _: None,
) -> list[list[int]]:
    """Return the first windows of `text`, or of the starter text's scoring part.

    Short ones are taken only if there is no whole one.
    """
    if text is None:
        encoder = Encoder(tokenizer, RowCounts(), chat_template=False)
        ids = starter_samples("scoring", encoder, length, None)[:count]
    elif not is_local(str(text)):
        raise Refused(f"There is no file {text}. Check the path.")
    else:
        sampling = Sampling.checked(
            calibration=(str(text),),
            samples=count,
            seq_len=length,
            shuffle=False,
            encoding=encoding,
        )
        drawn = draw_samples(sampling, tokenizer)
        ids = drawn.ids
        for finding in drawn.findings:
            if finding.code == "calibration-column-unclear":
                raise Refused(f"{finding.message} Save that text in a file of its own.")
            if finding.code == "calibration-encoding":
                on_guess(finding)
    whole = [window for window in ids if len(window) == length]
    usable = whole or [window for window in ids if len(window) > 1]
    if not usable:
        raise Refused(f"{text} is too short to score on. Give a longer text.")
    return usable


class _SourceWindows:
    """One source's windows, with an account of those that were taken."""

    def __init__(
        self,
        name: str,
        sampling: Sampling,
        encoder: Encoder,
        progress: OnProgress | None = None,
        pictures: bool = False,
    ) -> None:
        self.has_text = True  # once it has started
        self.taken: defaultdict[int | None, list[Window]] = defaultdict(list)  # by row
        self._name = name
        self._pictures = pictures and sampling.pictures
        self._sampling = sampling
        self._counts = encoder.counts
        self._unused = UnusedRows(partial(self._counts.bad_picture, sampling=sampling))
        self._windows: Iterator[Window]
        self._contents: Iterator[Content] | None = None
        if not sampling.calibration or holds_starter(name):
            order = random.Random(sampling.seed) if sampling.shuffle else None
            samples = starter_samples("calibration", encoder, sampling.seq_len, order)
            self._counts.read += len(samples)
            self._windows = map(Window, samples)
            if names_extended(name):
                self._windows = chain(self._windows, _extended_windows(sampling, encoder))
                self._contents = iter(())  # its further windows are held out
        else:
            source = DataSource(name, sampling, self._counts, len(encoder.tokenizer), progress, pictures)
            self._contents = self._noting_text(source.contents()) if source.pictures else source.contents()
            self._windows = draw(self._contents, sampling, encoder, self._unused)

    def start(self) -> Iterator[Window]:
        """Read as far as the first window, and return them all. Refuses a source that has none."""
        first = next(self._windows, None)
        if first is None:
            bad = self._counts.first_bad
            if not bad and not self._pictures and any(map(is_picture_name, self._counts.ignored_files)):
                raise only_pictures(self._name, self._sampling)
            why = f" Its rows cannot be read; the first is {bad}." if bad else ""
            raise Refused(
                f"{self._name} holds no text.{why} "
                "Give a text, Markdown, JSON, JSONL, CSV, TSV or Parquet file with some."
            )
        return map(self._take, chain([first], self._windows))

    def fingerprints(self) -> set[int]:
        """Return those of the rows and passages that calibration has seen."""
        return self._unused.used([row for row in self.taken if row is not None])

    def unused(self, used: set[int]) -> Iterator[Content]:
        """Yield rows that gave no sample; failing those, the remaining windows of running text."""
        if self._contents is None:
            return
        with suppress(Refused):  # a flaw beyond what calibration reads only ends the search
            self._unused.offer_all(islice(self._contents, PASSAGES_PASSED))
        rows = self._unused.without(used)
        for first in rows:
            yield from chain([first], rows)
            return
        with suppress(Refused):
            for window in islice(self._windows, MOST_ROWS):
                if window.row is None:
                    yield TokenIds(window.ids)

    def _noting_text(self, contents: Iterator[Content]) -> Iterator[Content]:
        self.has_text = False
        for content in contents:
            self.has_text = self.has_text or not (isinstance(content, Chat) and is_bare(content))
            yield content

    def _take(self, window: Window) -> Window:
        self.taken[window.row].append(window)
        return window


def _extended_windows(sampling: Sampling, encoder: Encoder) -> Iterator[Window]:
    """Return windows of the pinned files in turn. Their rows are not the user's, so no finding tells of them."""
    plain = Sampling.checked(
        samples=sampling.sample_count + MOST_ROWS,
        seq_len=sampling.seq_len,
        seed=sampling.seed,
        shuffle=sampling.shuffle,
        encoding="utf-8",
        skip_bad_rows=True,
    )
    quiet = Encoder(encoder.tokenizer, RowCounts(), encoder.chat_template)
    fewest = 4 * min(sampling.seq_len, 512)  # characters: most web pages would fill only part of a sample

    def windows(path: Path) -> Iterator[Window]:
        contents = DataSource(str(path), plain, quiet.counts, len(quiet.tokenizer)).contents()
        long = (each for each in contents if len(each.plain_text() if isinstance(each, Chat) else each) >= fewest)
        return (Window(window.ids) for window in draw(long, plain, quiet, UnusedRows()))

    return take_turns([windows(path) for path in fetch_extended()])


def _count_rows(sources: list[_SourceWindows], counts: RowCounts) -> None:
    """Count the rows that were used, split into several samples, and cut to one."""
    beginnings = []
    for source in sources:
        for row, windows in source.taken.items():
            counts.used += len(windows) if row is None else 1
            if row is not None and len(windows) > 1:
                counts.split += 1
            elif windows[0].more:
                beginnings.append(tuple(windows[0].ids))
    counts.cut = len(beginnings)
    counts.repeated = len(beginnings) - len(set(beginnings))
