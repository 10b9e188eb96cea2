"""One source of `--eval-data`, sorted into questions and rows that have no answer."""

import heapq
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

from bitlathe.core.calibration.columns import ColumnNeeded, Row
from bitlathe.core.calibration.data_source import DataSource, PlacedRow, only_pictures
from bitlathe.core.calibration.extended import names_extended
from bitlathe.core.calibration.picture_references import PictureFinder
from bitlathe.core.calibration.pictures.decoding import is_picture_name
from bitlathe.core.calibration.pictures.picture import BadPicture
from bitlathe.core.calibration.questions import (
    LONG_ANSWER,
    NO_ANSWER,
    Conventions,
    Question,
    Unjudgeable,
    has_answer,
    question_column,
    read_question,
)
from bitlathe.core.calibration.records import BadRow, Content, FileRow, TextPassage, check_pictures, keep_pictures
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.starter import names_starter, starter_rows
from bitlathe.core.calibration.unused_rows import UnusedRows, fingerprint
from bitlathe.core.errors import Refused
from bitlathe.core.events import UnjudgedRow
from bitlathe.core.settings import Job, Sampling

NAMED_ROWS = 100
_SEED = 0  # not the run's, so that every run and `eval` draw the same rows


@dataclass
class UnjudgedRows:
    """All are counted, and the first are named."""

    count: int = 0
    named: list[UnjudgedRow] = field(default_factory=list)

    def add(self, place: str, reason: str) -> None:
        self.count += 1
        if len(self.named) < NAMED_ROWS:
            self.named.append(UnjudgedRow(place=place, reason=reason))

    def __add__(self, other: "UnjudgedRows") -> "UnjudgedRows":
        return UnjudgedRows(self.count + other.count, [*self.named, *other.named][:NAMED_ROWS])


@dataclass
class EvalRows:
    counts: RowCounts = field(default_factory=RowCounts)
    questions: list[Question] = field(default_factory=list)  # those drawn, in the source's order
    answered: int = 0  # all the rows that hold an answer
    with_answers: UnusedRows = field(default_factory=UnusedRows)
    answerless: int = 0
    without_answers: UnusedRows = field(default_factory=UnusedRows)
    unjudged: UnjudgedRows = field(default_factory=UnjudgedRows)
    seen: int = 0  # rows that calibration uses, and that are left out
    has_running_text: bool = False


class QuestionSource(DataSource):
    """Also reads what calibration would ask a column for, such as a question beside its choices and a label."""

    def _wanted(self, name: str, rows: list[Row]) -> str | None:
        try:
            return super()._wanted(name, rows)
        except ColumnNeeded:
            if column := next((question_column(row) for row in rows if has_answer(row)), None):
                return column
            raise

    def _content(self, record: FileRow, wanted: str | None, finder: PictureFinder | None) -> Content | None:
        try:
            return super()._content(record, wanted, finder)
        except BadRow:
            if isinstance(record.value, dict) and (column := question_column(record.value)):
                return super()._content(record, column, finder)  # its answer is missing, or is no text
            raise


def read_eval_rows(
    name: str, job: Job, vocabulary: int, used: Collection[int] = (), pictures: bool = False
) -> EvalRows:
    """`used` are the fingerprints of the rows that calibration uses. `pictures` says that the model takes them."""
    # As part of a mix, a source that lacks the calibration data's column is read by usual names.
    own = job.model_copy(update={"calibration": (*job.calibration, *job.eval_data)})
    usual = own.model_copy(update={"seq_len": Sampling.model_fields["seq_len"].default})
    rows = _read(name, usual, vocabulary, used, pictures)
    # Running text is cut by the length of samples. `eval` has only the usual one,
    # but calibration's passages are known only by the run's.
    if used and rows.has_running_text and own != usual:
        as_calibrated = _read(name, own, vocabulary, used, pictures)
        rows = as_calibrated if as_calibrated.seen else rows
    if not (rows.answered or rows.answerless or rows.seen):
        raise _no_text(name, job, rows.counts, pictures)
    return rows


def check_readable(sampling: Sampling, vocabulary: int, pictures: bool = False) -> None:
    """Refuse as a run would, if `sampling`'s sources were its rows to score on."""
    mix = sampling.model_copy(update={"calibration": sampling.calibration * 2})  # as in read_eval_rows
    for name in sampling.calibration:
        counts = RowCounts()
        if not sum(1 for _ in _placed(name, mix, counts, vocabulary, pictures)):
            raise _no_text(name, sampling, counts, pictures)


def _no_text(name: str, sampling: Sampling, counts: RowCounts, pictures: bool) -> Refused:
    if not (pictures and sampling.pictures) and any(map(is_picture_name, counts.ignored_files)):
        return _unusable(only_pictures(name, sampling))
    return Refused(f"{name} holds no text to score on. Give --eval-data a file with some.", "eval_data")


def _read(name: str, job: Job, vocabulary: int, used: Collection[int], pictures: bool) -> EvalRows:
    counts, conventions, prose = RowCounts(), Conventions(), UnjudgedRows()
    on_bad_picture = partial(_bad_picture, counts, job)
    rows = EvalRows(counts, with_answers=UnusedRows(on_bad_picture), without_answers=UnusedRows(on_bad_picture))
    order = random.Random(_SEED)
    drawn: list[tuple[float, int, Question]] = []
    for number, (place, row, content, finder) in enumerate(_placed(name, job, counts, vocabulary, pictures)):
        rank = order.random()
        if used and fingerprint(content) in used:
            rows.seen += 1
            continue
        rows.has_running_text |= isinstance(content, TextPassage)
        place = place.removeprefix(f"{name}, ")
        try:
            question = read_question(place, row, content, job.column, finder)
        except BadPicture as problem:
            on_bad_picture(problem)
            continue
        except Unjudgeable as reason:
            question = None
            (prose if str(reason) in (NO_ANSWER, LONG_ANSWER) else rows.unjudged).add(place, str(reason))
        if question is None:
            rows.answerless += 1
            rows.without_answers.offer(rank, content)
            continue
        rows.answered += 1
        rows.with_answers.offer(rank, content)
        conventions.note(question)
        if len(drawn) < job.eval_rows or rank > drawn[0][0]:
            keep_pictures(question.chat)
        (heapq.heappush if len(drawn) < job.eval_rows else heapq.heappushpop)(drawn, (rank, number, question))
    for *_, question in sorted(drawn, key=lambda each: each[1]):
        try:
            check_pictures(question.chat)
            rows.questions.append(conventions.settled(question))
        except BadPicture as problem:
            on_bad_picture(problem)
        except Unjudgeable as reason:
            rows.unjudged.add(question.place, str(reason))
    if rows.answered >= prose.count:  # in a source of prose, a long answer is no fault
        rows.unjudged += prose
    return rows


def _placed(name: str, sampling: Sampling, counts: RowCounts, vocabulary: int, pictures: bool) -> Iterator[PlacedRow]:
    if names_starter(name):
        yield from (PlacedRow("", None, content) for content in starter_rows("scoring"))
        return
    if names_extended(name):
        raise Refused("The extended text serves only to calibrate. Give --eval-data rows of your own.", "eval_data")
    try:
        for row in QuestionSource(name, sampling, counts, vocabulary, pictures=pictures).rows():
            if not (isinstance(row.content, TextPassage) and row.content.text.isspace()):
                yield row
    except Refused as error:
        raise _unusable(error) from None


def _bad_picture(counts: RowCounts, sampling: Sampling, problem: BadPicture) -> None:
    try:
        counts.bad_picture(problem, sampling)
    except BadPicture as error:
        raise _unusable(error) from None


def _unusable(error: Refused) -> Refused:
    setting = "fetch_pictures" if error.setting == "fetch_pictures" else "eval_data"
    return Refused(f"--eval-data cannot be used. {error}", setting)
