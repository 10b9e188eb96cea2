"""Pictures for the chat. They are read on this machine, and go to a host or a server within the request. No Qt."""

from pathlib import Path
from typing import NamedTuple

from bitlathe.app.jobs.messages import Said
from bitlathe.core.calibration.pictures.parts import content_parts
from bitlathe.core.errors import Refused

LONGEST_SIDE = 2048  # pixels; every turn sends the whole chat again
MOST_PICTURES = 4  # with one prompt


class Attachment(NamedTuple):
    name: str  # which is only shown
    url: str  # its pixels alone, with none of the file's metadata
    thumbnail: str  # base64 JPEG


def read_attachment(path: str) -> Attachment | Refused:
    from bitlathe.core.calibration.pictures.picture import Picture

    try:
        url = Picture.from_file(path).data_url(LONGEST_SIDE)
    except Refused as error:
        return error
    return Attachment(Path(path).name, url, Picture.from_data_url(url).thumbnail())


def with_pictures(text: str, pictures: tuple[Attachment, ...]) -> Said:
    return content_parts((each.url for each in pictures), text) if pictures else text
