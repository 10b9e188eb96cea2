"""Rows of CSV and TSV files as spreadsheets save them: any usual separator, blank rows, a title above the header."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final, NamedTuple

from bitlathe.core.calibration.columns import is_known, plain_name
from bitlathe.core.calibration.records import MAX_ROW_CHARS, Record
from bitlathe.core.calibration.text import split_lines

_ONE_COLUMN = "\x1f"  # a separator that never occurs, so that commas in a lone column stay text
_MAX_TITLE_ROWS = 20
_NOT_A_NAME = re.compile(r"^[\d\s.,:/+-]+$|[.!?。]$|\n|(\S+\s+){4}|.{49}")


class NoHeader(Exception):
    pass


class _Layout(NamedTuple):
    separator: str
    quoted: bool = True
    spaced: bool = True  # a space follows each separator, and is not part of the cell


_LAYOUTS = [_Layout(separator) for separator in (",", ";", "\t", "|", _ONE_COLUMN)]


def read_table(head: str, blocks: Iterable[str], column: str | None) -> Iterator[Record]:
    """`head` is the beginning of `blocks`, and `column` a name that the header is likely to hold."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    if not head.strip():
        return
    layout, header = _find_header(head.split("\n"), column)
    names = _distinct(header.value)
    for row in _rows(split_lines(blocks), layout):
        if row.number <= header.number or row.value == header.value:  # files that were joined repeat their header
            continue
        if row.problem:
            yield row
        elif len(row.value) < _width(header.value) or _width(row.value) > len(names):
            yield Record(row.number, problem=f"the header has {len(names)} cells and this row has {len(row.value)}")
        else:
            yield Record(row.number, dict(zip(names, row.value, strict=False)))


def _rows(lines: Iterable[str], layout: _Layout) -> Iterator[Record]:
    """The rows that are not blank, as lists of cells."""
    quoting: Final = csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE
    ended = (line.lstrip("\ufeff") + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=layout.separator, quoting=quoting, strict=True, skipinitialspace=layout.spaced)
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


def _find_header(lines: list[str], column: str | None) -> tuple[_Layout, Record]:
    """Of all the ways to read the first rows, the first whose header is the most convincing."""
    # Many programs write tab-separated text with no quoting, which shows where a cell goes on after a quotation.
    unquoted = any(re.search(r'(^|\t)"[^"\t]*"[^"\t]', line) for line in lines[:1000])
    candidates = []
    for layout in _LAYOUTS:
        layout = layout._replace(quoted=not (unquoted and layout.separator == "\t"))
        rows = list(islice(_rows(lines, layout), 200))
        for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
            if not row.problem and (len(row.value) == 1) == (layout.separator == _ONE_COLUMN):
                candidates.append((_header_score(row.value, rows[index + 1 :], column), layout, row))
    score, layout, header = max(candidates, key=lambda each: each[0], default=((), _LAYOUTS[0], Record(0)))
    if not score:
        raise NoHeader
    spaced = f"{layout.separator} " in lines[header.number - 1]
    return layout._replace(spaced=spaced), header


def _header_score(cells: list[str], under: list[Record], column: str | None) -> tuple[int, ...]:
    """Empty if it cannot be a header. Coarse, so that one torn row does not make a later row look better."""
    names = [cell.strip() for cell in cells if cell.strip()]
    known = any(is_known(name) or plain_name(name) == plain_name(column or "") for name in names)
    if sum(bool(_NOT_A_NAME.search(name)) for name in names) > ((len(names) - 1) // 3 if known else 0):
        return ()
    whole = [row.value for row in under if row.value and _width(cells) <= len(row.value)]
    fits = 2 * sum(_width(row) <= len(cells) for row in whole) >= max(len(under), 1)
    return known, fits and len(names) > 1, fits, len(names)
