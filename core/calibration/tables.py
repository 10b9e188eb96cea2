"""Rows of CSV and TSV files as spreadsheets save them: any usual separator, blank rows, a title above the header."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from bitlathe.core.calibration.columns import is_known, plain_name
from bitlathe.core.calibration.records import MAX_ROW_CHARS, Record
from bitlathe.core.calibration.text import split_lines

_ONE_COLUMN = "\x1f"  # a separator that never occurs, so that commas in a lone column stay text
_SEPARATORS = (",", ";", "\t", "|", _ONE_COLUMN)
_MAX_TITLE_ROWS = 20
_NOT_A_NAME = re.compile(r"^[\d\s.,:/+-]+$|[.!?。]$|\n|(\S+\s+){4}|.{49}")


class NoHeader(Exception):
    pass


class _Layout(NamedTuple):
    separator: str
    quoted: bool
    header: Record


def read_table(head: str, blocks: Iterable[str], column: str | None) -> Iterator[Record]:
    """`head` is the beginning of `blocks`, and `column` a name that the header is likely to hold."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    if not head.strip():
        return
    separator, quoted, header = _find_layout(head.split("\n"), column)
    names = _distinct(header.value)
    for row in _rows(split_lines(blocks), separator, quoted):
        if row.number <= header.number or row.value == header.value:  # files that were joined repeat their header
            continue
        if row.problem:
            yield row
        elif len(row.value) < _width(header.value) or _width(row.value) > len(names):
            yield Record(row.number, problem=f"the header has {len(names)} cells and this row has {len(row.value)}")
        else:
            yield Record(row.number, dict(zip(names, row.value, strict=False)))


def _rows(lines: Iterable[str], separator: str, quoted: bool) -> Iterator[Record]:
    """The rows that are not blank, as lists of cells."""
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    ended = (line.lstrip("\ufeff") + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)
    while True:
        number = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            yield Record(number, problem="a quoted cell is not closed, or has a stray quote in it")
        else:
            if _width(cells):
                yield Record(number, cells)


def _width(cells: list[str]) -> int:
    """Without the empty cells at the end."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _distinct(cells: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for index, cell in enumerate(map(str.strip, cells), 1):
        names[f"{cell or 'column'} ({index})" if cell in names or not cell else cell] = None
    return list(names)


def _find_layout(lines: list[str], column: str | None) -> _Layout:
    """Of all the ways to read the first rows, the one whose header fits the rows under it best."""
    best, best_score = None, (False, False, 0.0, 0)
    # Many programs write tab-separated text with no quoting at all.
    for separator, quoted in [*((each, True) for each in _SEPARATORS), ("\t", False)]:
        rows = list(islice(_rows(lines, separator, quoted), 200))
        for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
            names = [cell.strip() for cell in row.value or () if cell.strip()]
            known = any(is_known(name) or plain_name(name) == plain_name(column or "") for name in names)
            odd = sum(bool(_NOT_A_NAME.search(name)) for name in names)
            if not names or odd > (len(names) - 1) // 3 * known or (len(row.value) == 1) != (separator == _ONE_COLUMN):
                continue
            under = rows[index + 1 :]
            fitting = [each for each in under if each.value and _width(row.value) <= len(each.value)]
            fit = sum(_width(each.value) <= len(row.value) for each in fitting) / len(under) if under else 0.0
            # Coarse, so that one torn row does not make a later row look like the better header.
            score = (known, len(names) > 1 and fit >= 0.5, float(fit >= 0.5), len(names))
            if score > best_score or (not quoted and score == best_score and _stray_quotes(lines)):
                best, best_score = _Layout(separator, quoted, row), score
                if not quoted:
                    break
    if best is None:
        raise NoHeader
    return best


def _stray_quotes(lines: list[str]) -> bool:
    """Whether a cell begins with a quotation and goes on after it, as no quoting program writes."""
    return any(re.search(r'(^|\t)"[^"\t]*"[^"\t]', line) for line in lines[:1000])
