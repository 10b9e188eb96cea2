"""Rows of JSON: one on each line, in an array, or in a list inside one object. The content decides, not the name."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from bitlathe.core.calibration.columns import is_chat, is_known
from bitlathe.core.calibration.records import MAX_ROW_CHARS, TOO_LONG, Record
from bitlathe.core.calibration.text import split_lines

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string can mean only one thing
_SPACE = re.compile(r"[\s\ufeff]*")
# A first line that goes on: it ends by opening a bracket, or with a comma inside a list or before an indented line.
_OPENING = re.compile(r"[^\n]*[\[{] *\n|\[[^\n]*, *\n|[^\n]*, *\n[ \t]")


def read_json(head: str, blocks: Iterable[str]) -> Iterator[Record]:
    """`head` is the beginning of `blocks`."""
    start = head.strip()
    if "\n" in start and not _OPENING.match(start):
        return _by_line(blocks)
    return _by_value(_Scanner(iter(blocks)))


def _by_line(blocks: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(split_lines(blocks), 1):
        line = line.strip().lstrip("\ufeff")  # files that were joined keep their marks
        if not line:
            continue
        try:
            yield Record(number, _DECODER.decode(line.removesuffix(",")))
        except (ValueError, RecursionError) as error:
            yield Record(number, problem=_explain(error))


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    reason = error.msg.removesuffix(" at").removesuffix(" starting") if isinstance(error, json.JSONDecodeError) else ""
    return f"it is not whole JSON ({reason or 'a number is too long'})"


class _Scanner:
    """Takes one value after another from text that may not fit in memory."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks, self.text, self.at, self.line = blocks, "", 0, 1

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            space = _SPACE.match(self.text, self.at)
            self._move(space.end() if space else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> Record:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except (ValueError, RecursionError) as error:
                stop = getattr(error, "pos", self.at)
                problem = Record(self.line + self.text.count("\n", self.at, stop), problem=_explain(error))
                if len(self.text) - stop > 16 and "Unterminated" not in problem.problem:
                    return problem  # more text would not mend it
                if len(self.text) - self.at > MAX_ROW_CHARS:
                    return Record(self.line, problem=TOO_LONG)
                if not self._read_more():
                    return problem
            else:
                record = Record(self.line, value)
                self._move(end)
                return record

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """At least double what is unread, so that a long value is parsed only a few times."""
        parts, wanted = [self.text[self.at :]], len(self.text) - self.at
        for block in self.blocks:
            parts.append(block)
            wanted -= len(block)
            if wanted < 0:
                break
        self.text, self.at = "".join(parts), 0
        return len(self.text) > len(parts[0])


def _by_value(scanner: _Scanner) -> Iterator[Record]:
    """No line marks where the next row begins, so reading ends at the first problem."""
    while scanner.peek():
        for record in _array(scanner) if scanner.take("[") else _unwrap(scanner.value()):
            if record.problem:
                more = ", and nothing after it can be read" if "\n" in scanner.text[scanner.at :].strip() else ""
                yield record._replace(problem=record.problem + more)
                return
            yield record


def _array(scanner: _Scanner) -> Iterator[Record]:
    while not scanner.take("]"):
        yield scanner.value()
        if not scanner.take(",") and scanner.peek() != "]":
            yield Record(scanner.line, problem="the list of rows lacks a comma or its closing ]")


def _unwrap(record: Record) -> Iterator[Record]:
    """The rows of {"data": [...]} or {"text": [...]}; any other value is itself a row."""
    fields: dict[str, Any] = record.value if isinstance(record.value, dict) else {}
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and value}
    tables = [value for value in lists.values() if isinstance(value[0], dict)]
    if any(map(is_chat, lists.values())) or any(is_known(name) and type(fields[name]) is str for name in fields):
        yield record
    elif tables:
        yield from (Record(record.number, row) for row in lists.get("train", max(tables, key=len)))
    elif len({len(value) for value in lists.values()}) == 1:
        columns = zip(*lists.values(), strict=True)
        yield from (Record(record.number, dict(zip(lists, cells, strict=True))) for cells in columns)
    else:
        yield record
