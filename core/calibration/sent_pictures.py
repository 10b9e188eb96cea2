"""Which pictures must go to a host with a source of data."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bitlathe.core.calibration.eval_rows import QuestionSource
from bitlathe.core.calibration.files import COLUMNAR, PictureFile, decompressed, is_archive, kind_of, open_files
from bitlathe.core.calibration.pictures.decoding import MAX_BYTES, SUFFIXES, Undecodable, media_type
from bitlathe.core.calibration.pictures.locations import OnDisk, sent_name
from bitlathe.core.calibration.records import pictures_of
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.errors import Refused
from bitlathe.core.settings import Sampling

_FIRST_ROWS = 1000
_ANY_VOCABULARY = 1 << 62
_SUFFIX = re.compile(rf"\.(?i:{'|'.join(suffix[1:] for suffix in SUFFIXES)})".encode())
_BLOCK_BYTES = 1 << 20


def pictures_to_send(source: Path, sampling: Sampling, tick: Callable[[], None]) -> dict[Path, Path | None]:
    """Return the files that rows name, by the paths beside `source` at which a host looks for them.

    A row may name any file, so one that is no picture stays here, and None takes its place. The
    host's run tells of each fault in the data, since only it knows whether the model takes pictures.
    `source` is absolute, and `tick` may raise to cancel.
    """
    if not sampling.pictures or is_archive(source):
        return {}
    # As part of a mix, it need not have the column that was named.
    lenient = {"skip_bad_rows": True, "calibration": (str(source),) * 2}
    data = QuestionSource(str(source), sampling.model_copy(update=lenient), RowCounts(), _ANY_VOCABULARY, pictures=True)
    found: dict[Path, Path | None] = {}
    with suppress(Refused):
        for number, row in enumerate(data.rows()):
            for picture in pictures_of(row.content):
                if not picture.path:  # it lies in the row
                    continue
                location = row.finder.location if row.finder else None
                there = location.folder / sent_name(picture.name) if isinstance(location, OnDisk) else picture.path
                if there not in found:
                    found[there] = picture.path if _is_picture(picture.path) else None
                    tick()
            if number % _FIRST_ROWS == 0:
                tick()
            if number == _FIRST_ROWS and not found and not _may_name_pictures(source):
                break
    return found


def _is_picture(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return path.stat().st_size <= MAX_BYTES and bool(media_type(stream))
    except (OSError, Undecodable):
        return False


def _may_name_pictures(source: Path) -> bool:
    """Searching the bytes for a suffix is many times as quick as reading all the rows of a text."""
    for file in open_files(source, lambda _: None, pictures=True):
        if isinstance(file, PictureFile) or kind_of(file.name) in COLUMNAR:
            return True
        with suppress(Exception):  # the host's run says what is wrong with it
            stream, end = decompressed(file.stream), b""
            while block := stream.read(_BLOCK_BYTES):
                if _SUFFIX.search(end + block):
                    return True
                end = block[-8:]
    return False
