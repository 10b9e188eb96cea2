"""The ways in which a row names a picture or holds one, each turned into a `Picture`."""

import re
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from bitlathe.core.calibration.cells import parsed
from bitlathe.core.calibration.pictures.decoding import is_picture_name
from bitlathe.core.calibration.pictures.locations import Location
from bitlathe.core.calibration.pictures.picture import BadPicture, Picture, RemotePicture
from bitlathe.core.calibration.pictures.web import fetch, is_web_address, without_secrets

# Under which of these an object holds its picture, or another such object. Bytes come before a path.
_KEYS = (
    *("bytes", "data", "base64", "image", "image_url", "url", "path", "image_path"),
    *("src", "source", "inline_data", "inlineData"),
)
_COLUMN = re.compile(r"(?i)(?:image|img|picture|photo)s?(?:[ _]?(?:path|url|file|name|filename|base64|bytes|\d+)s?)?")
_FILE_COLUMN = re.compile(r"(?i)(?:file[ _]?(?:name|path)|file|path)s?")
_FILE_START = re.compile(
    rb"(?s)\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM....\0\0|II\*\0|MM\0\*|....ftyp(?:avi|hei|mif)"
)
_BASE64_START = re.compile(r"(?:/9j/|_9j_|iVBORw0KGgo|R0lGOD|UklGR)[\w+/\s-]{40}")
_LONGEST_NAME = 200  # in a message


class PictureFinder(NamedTuple):
    """Finds the pictures of the row at `place`."""

    location: Location
    place: str
    may_fetch: bool = False

    def find(self, reference: Any) -> Picture:
        """Nothing is decoded or fetched yet. Raises BadPicture."""
        if isinstance(reference, Picture):
            return reference
        if isinstance(reference, bytes):
            return Picture.from_bytes(reference, self.place)
        if not isinstance(reference, str):
            raise BadPicture(f"{self.place}: a picture is given as neither a path, an address nor bytes.")
        if _is_encoded(reference):
            return Picture.from_data_url(reference, self.place)
        if is_web_address(reference.strip()):
            return self._on_the_web(reference.strip())
        if picture := self.location.find(reference, self.place):
            return picture
        raise BadPicture(
            f"{self.place}: the picture {reference[:_LONGEST_NAME]} is missing. Paths are relative to the data file."
        )

    def _on_the_web(self, address: str) -> Picture:
        name = without_secrets(address)[:_LONGEST_NAME]
        if not self.may_fetch:
            raise BadPicture(
                f"{self.place}: the picture {name} is on the web. To let rows' addresses be fetched, "
                "add --fetch-pictures.",
                "fetch_pictures",
            )
        return RemotePicture(address, partial(fetch, address), name, self.place)


def reference_in(value: Any, depth: int = 4) -> Any:
    """Return the path, address or bytes in a content part or a cell; None if it has none."""
    if not isinstance(value, dict):
        return value if _is_filled(value) else None
    inner = (reference_in(value[key], depth - 1) for key in _KEYS if key in value and depth)
    return next((each for each in inner if each is not None), None)


def picture_columns(row: Mapping[str, Any], are_expected: bool = False) -> dict[str, list[Any]]:
    """Return the references in each of a flattened row's columns of pictures.

    An `image` may also name a container, so a cell must look like a picture, unless the row's
    text has marks and pictures `are_expected`. A row that holds its picture twice, as bytes and
    by its name, gives the bytes.
    """
    held, named, files = {}, {}, {}
    for name, value in row.items():
        is_named, is_file = _kind_of_name(name)
        if "." in name or not (is_named or is_file or _may_hold_bytes(value)):
            continue
        references = _references(value)
        if not references:
            continue
        if all(_is_held(each) or (is_named and isinstance(each, bytes)) for each in references):
            held[name] = references
        elif is_named and (are_expected or any(map(_looks_like_one, references))):
            named[name] = references
        elif is_file and all(isinstance(each, str) and is_picture_name(each) for each in references):
            files[name] = references
    found = held or named or files
    if len(found) < 2:
        return found
    numbered = [name for name in found if _COLUMN.fullmatch(name) and name[-1].isdigit()]
    best = sorted(found, key=lambda name: (not _COLUMN.fullmatch(name), _is_on_the_web(found[name]), len(name)))
    return {name: found[name] for name in numbered or best[:1]}


@lru_cache(maxsize=1024)
def _kind_of_name(name: str) -> tuple[bool, bool]:
    """Say whether it is a usual name for pictures, and for files."""
    return bool(_COLUMN.fullmatch(name)), bool(_FILE_COLUMN.fullmatch(name))


def _may_hold_bytes(value: Any) -> bool:
    if isinstance(value, (str, int)):
        return False
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, bytes | Picture) or (isinstance(first, dict) and "bytes" in first)


def _references(cell: Any) -> list[Any]:
    cell = parsed(cell)
    found = map(reference_in, cell if isinstance(cell, list) else [cell])
    return [each for each in found if each is not None]


def _is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "null", "None", "nan", "[]")
    return value is not None and value == value  # pandas' empty cell is NaN


def _is_encoded(text: str) -> bool:
    return text[:5].lower() == "data:" or bool(_BASE64_START.match(text))


def _is_held(reference: Any) -> bool:
    if isinstance(reference, bytes):
        return bool(_FILE_START.match(reference))
    return isinstance(reference, Picture) or (isinstance(reference, str) and _is_encoded(reference))


def _looks_like_one(reference: Any) -> bool:
    if not isinstance(reference, str):
        return isinstance(reference, bytes)
    return _is_held(reference) or is_picture_name(reference.strip()) or is_web_address(reference.strip())


def _is_on_the_web(references: list[Any]) -> bool:
    return any(isinstance(each, str) and is_web_address(each) for each in references)
