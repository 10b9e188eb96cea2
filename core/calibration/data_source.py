"""One source of data as a stream of texts and conversations, with counts of what was left out."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from bitlathe.core.calibration import columns
from bitlathe.core.calibration.cells import holds_prose, parsed
from bitlathe.core.calibration.chat_template import Chat
from bitlathe.core.calibration.columns import ColumnNeeded, Row
from bitlathe.core.calibration.files import PictureFile, kind_of, open_files, read_rows, reading
from bitlathe.core.calibration.hub import read_hub, repository_of
from bitlathe.core.calibration.picture_marks import MOST_PICTURES, described
from bitlathe.core.calibration.picture_references import PictureFinder, picture_columns
from bitlathe.core.calibration.pictures.locations import Location, OnHub
from bitlathe.core.calibration.pictures.picture import BadPicture
from bitlathe.core.calibration.records import BadRow, Content, FileRow, SeveralLists, TextPassage, TokenIds, pictures_of
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.rows import RowReader, read_value
from bitlathe.core.calibration.text import DAMAGED
from bitlathe.core.calibration.turns import PICTURES
from bitlathe.core.errors import Refused
from bitlathe.core.settings import Sampling
from bitlathe.core.system.locations import DATASET_PRESETS, could_be_named_data, is_local
from bitlathe.core.system.text import check_encoding

CHARS_PER_TOKEN = 8  # generous, so that a passage of running text nearly always fills a sample
HUB_ROWS = 10_000
_ROWS_TO_GUESS_FROM = 20
_BESIDE_A_PICTURE = ("caption", "captions", *columns.QUESTIONS, "description")
OnProgress = Callable[[int], None]


class PlacedRow(NamedTuple):
    place: str  # its file, and its line or its number
    value: Any  # as the file holds it, but flattened
    content: Content
    finder: PictureFinder | None = None  # None: pictures are left out


class DataSource:
    """`vocabulary` is the number of the tokenizer's tokens, and `pictures` says that the model takes them."""

    def __init__(
        self,
        name: str,
        sampling: Sampling,
        counts: RowCounts,
        vocabulary: int,
        progress: OnProgress | None = None,
        pictures: bool = False,
    ) -> None:
        if not is_local(name) and not could_be_named_data(name):
            raise Refused(
                f"There is no file or folder {name}. Check the path, or name a Hub data set as OWNER/NAME "
                f"or by a preset: {', '.join(DATASET_PRESETS)}."
            )
        if sampling.encoding is not None:
            check_encoding(sampling.encoding)
        self.name = name
        self.sampling = sampling
        self.counts = counts
        self.vocabulary = vocabulary
        self.progress = progress
        self.pictures = pictures and sampling.pictures
        self._opened_column = False

    def contents(self) -> Iterator[Content]:
        return (row.content for row in self.rows())

    def rows(self) -> Iterator[PlacedRow]:
        if not is_local(self.name):
            limit = max(HUB_ROWS, 10 * self.sampling.sample_count)
            yield from self._placed(self.name, "row", read_hub(self.name, limit), OnHub(repository_of(self.name)))
            return
        passage_chars = CHARS_PER_TOKEN * max(self.sampling.seq_len, 32)
        for file in open_files(Path(self.name).expanduser(), self.counts.ignored_files.append, self.pictures):
            if isinstance(file, PictureFile):
                self._count_row()
                self.counts.with_pictures += 1
                yield PlacedRow(file.name, None, described([file.picture], file.caption))
                continue
            name, stream, location = file
            guessed: list[str] = []
            with reading(name):
                records = read_rows(name, stream, passage_chars, self.sampling, guessed.append)
                unit = "row" if kind_of(name) in ("parquet", "arrow") else "line"
                for row in self._placed(name, unit, records, location):
                    if guessed:
                        self.counts.code_pages[name] = guessed.pop()
                    yield row

    def _placed(self, name: str, unit: str, records: Iterator[FileRow], location: Location) -> Iterator[PlacedRow]:
        records = self._rows(name, records)
        first = list(islice(records, 1))
        if first and isinstance(first[0].value, dict | None):
            first += islice(records, _ROWS_TO_GUESS_FROM)
        for record in first:
            if record.problem and not self.sampling.skip_bad_rows:  # before asking for a column that it may have had
                raise _torn(f"{name}, {unit} {record.number}: {record.problem}")
        rows = [record.value for record in first if isinstance(record.value, dict)]
        wanted = self._wanted(name, rows)
        of_pictures = _picture_columns(rows)
        prose = columns.prose_columns(_without(of_pictures, rows))
        if not self.sampling.column:
            self.counts.prose_columns.update(dict.fromkeys(prose))
        beginning: list[Content] = []
        for record in chain(first, records):
            self._count_row()
            place = f"{name}, {unit} {record.number}"
            finder = PictureFinder(location, place, self.sampling.fetch_pictures) if self.pictures else None
            try:
                content = self._content(record, wanted, finder)
                self._count_pictures(content, record.value if of_pictures else None)
            except BadRow as problem:
                if not self.sampling.skip_bad_rows:
                    raise _torn(f"{place}: {problem}") from None
                self.counts.leave_out(f"{place}: {problem}")
                continue
            except BadPicture as problem:
                self.counts.bad_picture(problem, self.sampling)
                continue
            if isinstance(content, TokenIds):
                self._check_ids(place, content.ids)
            if content is None:
                self.counts.blank += 1
                continue
            if len(beginning) < _ROWS_TO_GUESS_FROM:
                beginning.append(content)
            yield PlacedRow(place, record.value, content, finder)
        if wanted is None and not self._opened_column and _are_labels(beginning):  # a usual name was trusted
            self.counts.likelier_columns.update(dict.fromkeys(prose))

    def _count_row(self) -> None:
        self.counts.read += 1
        if self.progress and self.counts.read % 1024 == 0:
            self.progress(self.counts.read)

    def _count_pictures(self, content: Content | None, row: Any) -> None:
        """`row` is None where no column has shown a picture."""
        if not self.pictures:
            in_turns = isinstance(content, Chat) and PICTURES in content.left_out
            self.counts.unread_pictures += in_turns or (isinstance(row, dict) and bool(picture_columns(row)))
        elif content and (count := len(pictures_of(content))):
            if count > MOST_PICTURES:
                raise BadRow(f"it has {count} pictures, which is over the limit of {MOST_PICTURES}")
            self.counts.with_pictures += 1

    def _rows(self, name: str, records: Iterator[FileRow]) -> Iterator[FileRow]:
        """Yield the records that are rows, flattened, and count the notes."""
        try:
            for record in records:
                if record.note:
                    self.counts.note(f"{name}, line {record.number}: {record.note}")
                elif isinstance(row := self._object(record.value), dict):
                    yield FileRow(record.number, columns.flatten(row))
                else:
                    yield record
        except SeveralLists as unclear:
            raise _ask(f"It is not clear which list of {name} holds the rows", unclear.names) from None

    def _object(self, value: Any) -> Any:
        """Return an object that was saved as a string, or the inner one that --column names."""
        value = parsed(value)
        inner = value.get(self.sampling.column) if isinstance(value, dict) else None
        if isinstance(inner, dict):
            self._opened_column = True
            return inner
        return value

    def _wanted(self, name: str, rows: list[Row]) -> str | None:
        """Return the column to read in every row, or None where each row's usual names decide."""
        names = tuple(dict.fromkeys(chain.from_iterable(map(columns.column_names, rows))))
        self.counts.columns.update(dict.fromkeys(names))
        asked = self.sampling.column
        if not names:
            return None
        if asked and columns.match_columns(names, asked):
            return asked
        # In a mix, it may be meant for another source.
        if asked and len(self.sampling.calibration) < 2 and not self._opened_column:
            raise _ask(f"{name} has no column {asked!r}", names)
        if prompt := columns.prompt_column(rows):
            return prompt
        if columns.match_columns(names):
            return None
        if of_pictures := _picture_columns(rows):
            rows = _without(of_pictures, rows)
            usual = (found for each in _BESIDE_A_PICTURE for (found,) in columns.match_columns(names, each))
            if self.pictures and (beside := next(usual, None)):
                return beside
        if guess := columns.guess_column(rows):
            return guess
        if of_pictures and not columns.prose_columns(rows):
            if self.pictures:
                return None
            raise only_pictures(name, self.sampling)
        raise _ask(f"It is not clear which column of {name} is the text", names)

    def _content(self, record: FileRow, wanted: str | None, finder: PictureFinder | None) -> Content | None:
        if record.problem:
            raise BadRow(record.problem)
        if isinstance(record.value, TextPassage):
            return record.value
        if not isinstance(record.value, dict):
            return read_value(record.value, finder)
        choices = columns.match_columns(columns.column_names(record.value), wanted)
        is_open = not choices or wanted or isinstance(record.value[choices[0][0]], bytes)  # else it is text
        if finder and is_open and (found := picture_columns(record.value)) and (not choices or choices[0][0] in found):
            self.counts.used_columns[tuple(found)] = None
            return described([finder.find(each) for references in found.values() for each in references])
        if record.value and not choices:
            raise BadRow(f"it has no {wanted!r}" if wanted else "it lacks the text or messages of the other rows")
        for choice in sorted(choices, key=lambda choice: record.value[choice[0]] is None):
            reader = RowReader(record.value, choice, finder)
            if (content := reader.read()) is not None:
                self.counts.used_columns[tuple(dict.fromkeys(reader.used))] = None
                return content
        return None

    def _check_ids(self, place: str, ids: list[int]) -> None:
        """Refuse the whole source: if one id is another tokenizer's, those that fit are too."""
        outlier = min(ids) if min(ids) < 0 else max(ids)
        if not 0 <= outlier < self.vocabulary:
            raise Refused(
                f"{place}: the token id {outlier} is outside this model's vocabulary "
                f"of {self.vocabulary} tokens. Give the text itself, or ids from this model's tokenizer."
            )


def only_pictures(name: str, sampling: Sampling) -> Refused:
    if not sampling.pictures:
        return Refused(f"{name} holds only pictures, which --no-pictures leaves out. Give text.", "pictures")
    return Refused(f"{name} holds only pictures, and they cannot be given to this model. Give text instead.")


def _picture_columns(rows: list[Row]) -> set[str]:
    return {name for row in rows for name in picture_columns(row)}


def _without(names: set[str], rows: list[Row]) -> list[Row]:
    """A picture's name or its base64 may look like text."""
    if not names:
        return rows
    return [{name: value for name, value in row.items() if name.partition(".")[0] not in names} for row in rows]


def _are_labels(contents: list[Content]) -> bool:
    """Say whether these are nearly all ids or labels: plain texts with no phrase in them."""
    labels = sum(isinstance(content, str) and not holds_prose(content) for content in contents)
    return 4 * labels > 3 * len(contents)


def _ask(problem: str, names: Sequence[str]) -> ColumnNeeded:
    return ColumnNeeded(f"{problem}. Set --column to one of: {', '.join(map(repr, names[:30]))}.", names)


def _torn(description: str) -> Refused:
    advice = "Mend or remove that row, or leave such rows out with --skip-bad-rows."
    if description.endswith(DAMAGED):
        advice += " If the file is sound, name its encoding with --encoding."
    return Refused(f"{description}. {advice}")
