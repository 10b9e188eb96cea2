"""A picture file's bytes as the RGB image that a viewer would show."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import IO

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 80_000_000
MAX_BYTES = 256 << 20
TOO_LARGE = f"is larger than the limit of {MAX_BYTES >> 20} MiB. Scale it down"
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif")
# Pillow knows many more, and hands some of them to other programs, such as EPS to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")
_PIXEL_LIMIT = f"the limit of {MAX_PIXELS // 10**6} million pixels. Scale it down"


class Undecodable(Exception):
    """The message completes "the picture ...", with the remedy."""


def is_picture_name(name: str) -> bool:
    return PurePath(name).suffix.lower() in SUFFIXES


def media_type(stream: IO[bytes]) -> str:
    """Return such as image/png. Only the header is read."""
    with _opened(stream) as image:
        return "image/jpeg" if image.format == "MPO" else Image.MIME[str(image.format)]


def check_whole(data: bytes) -> None:
    """Fail as `decode` would, but sooner: a JPEG can be read at an eighth of its size."""
    with _opened(io.BytesIO(data)) as image:
        image.draft(None, (1, 1))
        image.load()


def decode(data: bytes) -> Image.Image:
    """Return the first frame, upright and on white, with none of the file's metadata."""
    with _opened(io.BytesIO(data)) as image:
        image.load()
        with suppress(Exception):  # a viewer passes over damaged EXIF data too
            ImageOps.exif_transpose(image, in_place=True)
        shown = _in_rgb(image)
    shown.info.clear()
    return shown


@contextmanager
def _opened(stream: IO[bytes]) -> Iterator[Image.Image]:
    start = stream.read(32)
    stream.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(stream, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Undecodable(f"has {image.width} x {image.height} pixels, which is over {_PIXEL_LIMIT}")
            yield image
    except (Undecodable, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Undecodable(f"is over {_PIXEL_LIMIT}") from None
    except UnidentifiedImageError:
        raise Undecodable(_what_it_is(start)) from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise Undecodable(f"is cut short or damaged ({error}). Copy it again") from None


def _what_it_is(start: bytes) -> str:
    if not start:
        return "is empty. Copy it again"
    if start.startswith(b"version https://git-lfs"):
        return "is only a Git LFS pointer. Fetch it with `git lfs pull`"
    if start[4:12] in _HEIC_BRANDS:
        return "is in HEIC, which cannot be read. Save it as JPEG or PNG"
    return "is not a whole JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file. Save it as one"


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _in_eight_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # a damaged profile is passed over
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of deep greys clips them at 255, which leaves a white page."""
    import numpy

    values = numpy.asarray(image)
    white = 1.0 if image.mode == "F" else 65535.0
    levels = numpy.nan_to_num(values.astype(numpy.float32), copy=False)
    levels *= 255 / max(white, float(levels.max()))
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels.clip(0, 255).round().astype(numpy.uint8))
