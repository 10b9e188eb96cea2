"""The pictures that `verify` is given: as files, or in rows of data."""

import sys
from collections.abc import Sequence
from pathlib import Path

from bitlathe.core.calibration.eval_rows import QuestionSource
from bitlathe.core.calibration.files import is_archive, kind_of
from bitlathe.core.calibration.picture_samples import has_pictures
from bitlathe.core.calibration.pictures.picture import Picture
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.errors import Refused
from bitlathe.core.serving.options import MOST_PICTURES
from bitlathe.core.settings import Sampling

FROM_ROWS = 4  # of each source: a server's fault shows in any picture


def data_urls(names: Sequence[str | Path]) -> tuple[str, ...]:
    """`VerifyOptions.pictures`, which can so go to a host and hold no file's name."""
    urls: list[str] = []
    for name in names:
        path = Path(name).expanduser()
        if path.is_dir() or (path.is_file() and (is_archive(path) or kind_of(path.name))):
            urls += _first_in_rows(str(name))
        else:
            urls.append(Picture.from_file(name).data_url())
        if len(urls) > MOST_PICTURES:
            raise Refused(f"verify takes at most {MOST_PICTURES} pictures. Give fewer.")
    return tuple(urls)


def _first_in_rows(name: str) -> list[str]:
    source = QuestionSource(name, Sampling.checked(), RowCounts(), vocabulary=sys.maxsize, pictures=True)
    urls: dict[str, str] = {}
    for chat in filter(has_pictures, source.contents()):
        for picture in chat.pictures:
            if picture.digest not in urls:
                urls[picture.digest] = picture.data_url()
            if len(urls) == FROM_ROWS:
                return list(urls.values())
    if not urls:
        raise Refused(f"{name} has no rows with pictures. Give --image a picture, or rows that have some.")
    return list(urls.values())
