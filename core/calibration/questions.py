"""The rows of `--eval-data` that hold an answer, as questions to put to a model."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import Any

from bitlathe.core.calibration.answers import calls_in, read_choices
from bitlathe.core.calibration.cells import parsed, read_integers, read_text
from bitlathe.core.calibration.chat_template import Chat, texts_of
from bitlathe.core.calibration.columns import CHATS, QUESTIONS, Row, plain_name
from bitlathe.core.calibration.picture_marks import is_bare, is_described
from bitlathe.core.calibration.picture_references import PictureFinder
from bitlathe.core.calibration.records import BadRow, Content
from bitlathe.core.calibration.rows import RowReader
from bitlathe.core.calibration.turns import MEDIA, PICTURES, Transcript, is_chat
from bitlathe.core.events import TaskKind

MOST_WORDS, MOST_CHARACTERS = 6, 60  # of an answer that can be matched
MOST_LABELS = 200
MOST_SCORED_LABELS = 20  # each costs a pass, so more are written by the model instead
NO_ANSWER, LONG_ANSWER = "it has no answer", "its answer is too long to match"
_PASSAGES = ("text", "sentence", "content", "review", "document", "article", "body", "ctx", "goal")
_ANSWERS = (
    *("answer", "answers", "answerkey", "answer key", "answer index", "answer idx", "correct answer", "gold"),
    *("expected", "expected answer", "expected output", "ground truth", "target", "targets", "ideal", "reference"),
)
_LABELS = ("label text", "label name", "label", "class", "category", "intent", "sentiment", "target")
_REPLIES = ("output", "response", "completion", "solution")
_CHOICES = ("choices", "options", "endings")
_LETTERED = tuple([prefix + letter for letter in "abcdefghij"] for prefix in ("", "option ", "choice "))
_FINAL = re.compile(r"(?m)^####\s*(\S.*)\s*\Z|\\boxed\{([^{}]+)\}[^{}]{0,20}\Z")  # GSM8K's and MATH's
_NUMBER = re.compile(r"[$€£]?[-+−]?(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})?(?:\.\d{1,30}|/[1-9]\d{0,8})?(?<=\d)\s?%?")


@dataclass(frozen=True)
class Question:
    """One row. A kind that has `choices` is judged by likelihood, and any other by what the model writes."""

    place: str
    kind: TaskKind
    chat: Chat  # up to the answer
    answers: tuple[str, ...] = ()  # any of them is right
    choices: tuple[str, ...] = ()
    calls: tuple[dict[str, Any], ...] = ()  # each has a name and arguments
    labels: tuple[str, ...] = ()  # all that the source has
    readings: dict[str, int] = field(default_factory=dict)  # the choices that the answer may mean, by convention


class Unjudgeable(Exception):
    """The message completes "this row cannot be judged: ..."."""


class _Cells:
    """A flattened row's columns, by their plain names."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.names = {plain_name(name): name for name in row}

    def first(self, *plain: str) -> str | None:
        """The first of these columns that is filled."""
        found = (self.names[name] for name in plain if name in self.names)
        return next((name for name in found if not _is_empty(self.row[name])), None)

    def choice_columns(self) -> list[str]:
        if column := self.first(*_CHOICES):
            return [column]
        for letters in _LETTERED:
            if self.first(letters[0]) and self.first(letters[1]):
                return [self.names[name] for name in letters if name in self.names]
        return []


def _is_empty(value: Any) -> bool:
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def question_column(row: Row) -> str | None:
    return _Cells(row).first(*CHATS, *QUESTIONS, *_PASSAGES)


def has_answer(row: Row) -> bool:
    return bool(_Cells(row).first(*_ANSWERS, *_LABELS))


def read_question(
    place: str, row: Any, content: Content, column: str | None = None, finder: PictureFinder | None = None
) -> Question | None:
    """`content` is the row as calibration reads it, and `column` the one that the user named.

    Returns None for plain text, and for a picture's caption.
    """
    cells = _Cells(row if isinstance(row, dict) else {})
    asked = cells.first(plain_name(column or ""), *CHATS, *QUESTIONS, *_PASSAGES)
    try:
        question = _from_columns(place, cells, asked, finder) if asked else None
        if question is None and isinstance(content, Chat):
            is_picture = is_described(content)
            question = _picture_label(place, cells, content) if is_picture else _from_last_turn(place, content)
    except BadRow as problem:
        raise Unjudgeable(str(problem)) from None
    if question is None and asked and plain_name(asked) in QUESTIONS:
        raise Unjudgeable(NO_ANSWER)
    if question and MEDIA in question.chat.left_out:
        raise Unjudgeable("its question has a sound, a video or a file")
    if question and PICTURES in question.chat.left_out:
        raise Unjudgeable("its question has a picture, which is not given to the model")
    return question


def _picture_label(place: str, cells: _Cells, chat: Chat) -> Question | None:
    """A class's number tells a model nothing, so only a name is asked for."""
    column = cells.first(*_LABELS)
    label = cells.row[column] if column else None
    if not (is_bare(chat) and isinstance(label, str)) or label.strip().isdigit():
        return None
    asked = Chat([{"role": "user", "content": [*chat.pictures, "What is in this picture?"]}])
    return Question(place, "label", asked, (read_text(label).strip(),))


def _from_columns(place: str, cells: _Cells, asked: str, finder: PictureFinder | None) -> Question | None:
    row, choice_columns = cells.row, cells.choice_columns()
    if len(choice_columns) == 1:
        labels, choices = read_choices(_listed(row[choice_columns[0]]))
    else:
        labels, choices = read_choices({plain_name(name)[-1].upper(): row[name] for name in choice_columns})
    if choices:
        column = cells.first(*_ANSWERS, *_LABELS, *_REPLIES)
    elif plain_name(asked) in _PASSAGES:  # its `reference` may be where it came from, and its `target` is a label
        column = cells.first("answer", "answers")
    else:
        column = cells.first(*_ANSWERS)
    is_label = column is None and not cells.first(*_REPLIES) and not _ends_in_answer(row[asked])
    if is_label:
        column = cells.first(*_LABELS)
    if column is None or column == asked:
        if choices:
            raise Unjudgeable(NO_ANSWER)
        return None
    chat, answer = _prompt(row, asked, choice_columns, finder), parsed(row[column])
    if choices:
        return _multiple_choice(place, chat, labels, choices, answer)
    if is_label:
        if isinstance(answer, dict | list):
            raise Unjudgeable("it has several labels")
        return Question(place, "label", chat, (read_text(answer).strip(),))
    if calls := calls_in(answer):
        turn = Transcript([{"role": "assistant", "tool_calls": calls}]).messages[0]
        return _tool_call(place, chat, turn)
    return _written(place, chat, _accepted(answer))


def _listed(cell: Any) -> Any:
    """A table keeps a list of numbers as text."""
    return read_integers(cell) or cell


def _ends_in_answer(value: Any) -> bool:
    turns = parsed(value)
    return is_chat(turns) and any(turn["role"] == "assistant" for turn in Transcript(turns).messages[-1:])


def _prompt(row: Row, asked: str, choice_columns: Sequence[str], finder: PictureFinder | None) -> Chat:
    """The question with its system prompt, context and tools, but without its choices."""
    others = {name: value for name, value in row.items() if name not in choice_columns}
    chat = RowReader(others | {"answer": "?"}, (asked, "answer"), finder).read()
    if not isinstance(chat, Chat):
        raise Unjudgeable("its question is not text")
    return _before_answer(chat)


def _before_answer(chat: Chat) -> Chat:
    messages = list(chat.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    asked = replace(chat, messages=messages)
    if not (asked.pictures or any("".join(texts_of(message)).strip() for message in messages)):
        raise Unjudgeable("it has no question")
    return asked


def _from_last_turn(place: str, chat: Chat) -> Question:
    last = chat.messages[-1]
    if last["role"] != "assistant":
        raise Unjudgeable(NO_ANSWER)
    if "tool_calls" in last:
        return _tool_call(place, _before_answer(chat), last)
    return _written(place, _before_answer(chat), ["\n".join(texts_of(last)).rpartition("</think>")[2]])


def _tool_call(place: str, chat: Chat, turn: dict[str, Any]) -> Question:
    return Question(place, "tool-call", chat, calls=tuple(call["function"] for call in turn["tool_calls"]))


def _accepted(answer: Any) -> list[str]:
    """SQuAD keeps its right answers under `text`, and TriviaQA under `aliases`."""
    if isinstance(answer, dict):
        answer = answer.get("text") or answer.get("aliases") or answer.get("value")
    entries = answer if isinstance(answer, list) else [answer]
    if any(isinstance(each, dict | list) for each in entries):
        raise Unjudgeable("its answer is neither a text nor a call of a tool")
    return [read_text(each) for each in entries]


def _written(place: str, chat: Chat, answers: Sequence[str]) -> Question:
    finals = []
    for answer in filter(None, map(str.strip, answers)):
        final = _FINAL.search(answer)
        finals.append((final[1] or final[2]).strip() if final else answer)
    if not finals:
        raise Unjudgeable(NO_ANSWER)
    short = tuple(each for each in finals if len(each) <= MOST_CHARACTERS and len(each.split()) <= MOST_WORDS)
    if not short:
        raise Unjudgeable(LONG_ANSWER)
    are_numbers = all(_NUMBER.fullmatch(each.removesuffix(".")) for each in short)
    return Question(place, "number" if are_numbers else "short-answer", chat, short)


def _multiple_choice(place: str, chat: Chat, labels: Sequence[Any], choices: Sequence[Any], answer: Any) -> Question:
    texts = [read_text(each).strip() for each in choices]
    while texts and not texts[-1]:  # a table has as many columns as its longest row needs
        texts.pop()
    if len(texts) < 2 or not all(texts):
        raise Unjudgeable("it has an empty choice, or only one")
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    if isinstance(answer, list | dict):
        raise Unjudgeable("it has several right choices")
    readings = _readings(answer, texts, [read_text(each) for each in labels])
    return Question(place, "choice", chat, (read_text(answer),), tuple(texts), readings=readings)


def _readings(answer: Any, choices: Sequence[str], labels: Sequence[str]) -> dict[str, int]:
    """The likeliest convention comes first."""
    given = read_text(answer).strip()
    mark = given.strip("().: ").upper()
    folded = [each.casefold() for each in choices]
    found = {}
    if given.casefold() in folded:
        found["text"] = choices.index(given) if given in choices else folded.index(given.casefold())
    if mark in (marks := [each.upper() for each in labels[: len(choices)]]):
        found = {"label": marks.index(mark)} | found
    if whole := re.fullmatch(r"([0-9]{1,4})(?:\.0)?", given):  # pandas writes 2.0 in a column with gaps
        number = int(whole[1])
        if number < len(choices):
            found = found | {"index": number} if isinstance(answer, str) else {"index": number} | found
        if 0 < number <= len(choices):
            found["from one"] = number - 1
    if len(mark) == 1 and mark in ascii_uppercase[: len(choices)]:
        found["letter"] = ascii_uppercase.index(mark)
    both = re.fullmatch(r"(?s)\(?([A-Z])[.):]\s+(.+)", given)
    if both and both[2].casefold() in folded:
        found.setdefault("text", folded.index(both[2].casefold()))
    return found


class Conventions:
    """What only a whole source tells: its labels, and whether an answer of 2 is an index or a choice's text."""

    def __init__(self) -> None:
        self._labels: dict[str, None] = {}
        self._fits: Counter[str] = Counter()  # how many rows each convention explains

    def note(self, question: Question) -> None:
        self._fits.update(question.readings.keys())
        if question.kind == "label" and len(self._labels) <= MOST_LABELS:
            self._labels[question.answers[0]] = None
        if question.readings.get("index") == 0:
            self._fits["zero"] += 1

    def settled(self, question: Question) -> Question:
        """The question with its choices, and with its answer as one of them."""
        if question.kind == "label":
            return self._labelled(question)
        if question.kind != "choice":
            return question
        # One answer past the last choice is a slip, and no sign of counting from 1.
        from_one = not self._fits["zero"] and self._fits["from one"] > self._fits["index"] + 1
        readings = [name for name in question.readings if name != ("index" if from_one else "from one")]
        if not readings:
            raise Unjudgeable("its answer is none of its choices")
        best = max(readings, key=lambda name: self._fits[name])
        return replace(question, answers=(question.choices[question.readings[best]],))

    def _labelled(self, question: Question) -> Question:
        labels = tuple(sorted(self._labels))
        if len(labels) > MOST_LABELS:
            raise Unjudgeable(f"its source has more than {MOST_LABELS} labels")
        return replace(question, labels=labels, choices=labels if len(labels) <= MOST_SCORED_LABELS else ())
