import os
import pickle
import random
import struct
import zlib

import numpy
import pytest
from picture_files import encoded, number_of, numbered
from PIL import Image

from bitlathe.core.calibration.pictures import spool
from bitlathe.core.calibration.pictures.picture import BadPicture, Picture
from bitlathe.core.errors import SourceChanged

NOISE = numpy.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=numpy.uint8)
# What EXIF says to do with the stored rows and columns.
UPRIGHT = {
    1: lambda stored: stored,
    2: numpy.fliplr,
    3: lambda stored: numpy.rot90(stored, 2),
    4: numpy.flipud,
    5: lambda stored: stored.swapaxes(0, 1),
    6: lambda stored: numpy.rot90(stored, -1),
    7: lambda stored: numpy.rot90(stored, 2).swapaxes(0, 1),
    8: numpy.rot90,
}


def shown(image, kind="PNG", **options):
    opened = Picture.from_bytes(encoded(image, kind, **options)).open()
    assert opened.mode == "RGB" and not opened.info
    return numpy.asarray(opened).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_picture_is_turned_upright(kind):
    stored = shown(Image.fromarray(NOISE), kind)
    for orientation, turn in UPRIGHT.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        assert numpy.array_equal(shown(Image.fromarray(NOISE), kind, exif=exif), turn(stored))


def test_damaged_exif_data_is_passed_over():
    assert shown(Image.fromarray(NOISE), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f").shape == NOISE.shape


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
@pytest.mark.parametrize("options", [{}, {"icc_profile": b"no profile"}])
def test_inks_become_light(kind, options):
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert numpy.abs(shown(red, kind, **options) - (255, 0, 0)).max() <= 2


def test_what_is_transparent_lies_on_white():
    assert (shown(Image.new("RGBA", (2, 2), (0, 0, 0, 0))) == 255).all()
    assert (shown(Image.new("RGBA", (2, 2), (255, 0, 0, 51)), "WEBP", lossless=True) == (255, 204, 204)).all()
    assert (shown(Image.new("LA", (2, 2), (0, 51))) == 204).all()
    assert (shown(Image.new("RGB", (2, 2), (1, 2, 3)), transparency=(1, 2, 3)) == 255).all()
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([10, 20, 30, 40, 50, 60])
    for kind in ("PNG", "GIF"):
        assert shown(palette, kind).tolist() == [[[10, 20, 30], [40, 50, 60]]]
        assert shown(palette, kind, transparency=0).tolist() == [[[255, 255, 255], [40, 50, 60]]]


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "f4", 1)],
)
def test_deep_greys_keep_their_shades(kind, dtype, white):
    greys = NOISE[..., 0] // 2
    deep = Image.fromarray((greys.astype(float) * white / 255).astype(dtype))
    assert (shown(deep, kind) == greys[..., None]).all()


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (png_header(10_000, 9_000), "10000 x 9000 pixels, which is over the limit of 80 million pixels"),
        (png_header(100_000, 100_000), "over the limit of 80 million pixels"),
        (encoded(Image.fromarray(NOISE), "JPEG")[:-200], "cut short"),
        (encoded(Image.fromarray(NOISE))[:-200], "cut short"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"\0\0\0\x18ftypheic" + bytes(20), "HEIC"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a whole JPEG"),
    ],
    ids=range(8),
)
def test_a_bad_picture_is_named(data, words, file):
    picture = Picture(file("cat.png", data), "cat.png", "rows.jsonl, line 3")
    for use in (picture.check, picture.open):
        with pytest.raises(BadPicture, match=f"^rows.jsonl, line 3: the picture cat.png .*{words}"):
            use()


@pytest.mark.skipif(os.name == "nt", reason="no named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "cat.png")
    with pytest.raises(BadPicture, match="not a file"):
        Picture.from_file(tmp_path / "cat.png").open()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_any_damage_gives_a_picture_or_our_error(kind):
    order, sound = random.Random(0), encoded(Image.fromarray(NOISE), kind)
    refused = 0
    for _ in range(40):
        data = bytearray(sound[: order.choice([len(sound), order.randrange(1, len(sound))])])
        data[order.randrange(len(data))] ^= 1
        try:
            assert Picture.from_bytes(bytes(data)).open().mode == "RGB"
        except BadPicture:
            refused += 1
    assert refused


def test_a_change_during_a_run_is_noticed(file):
    picture = Picture.from_file(file("cat.png", numbered(1)))
    assert picture.digest == Picture.from_bytes(numbered(1)).digest
    file("cat.png", numbered(2))
    with pytest.raises(SourceChanged, match=r"cat\.png changed"):
        picture.open()


def test_kept_bytes_come_back_whole_and_their_room_is_used_again():
    order, kept, before = random.Random(0), {}, spool._spool().end
    for _ in range(2000):
        data = order.randbytes(order.randrange(1000))
        picture = Picture.from_bytes(data)
        picture.keep()
        kept[order.randrange(20)] = picture, data
    assert all(picture.read() == data for picture, data in kept.values())
    assert spool._spool().end - before < 60 * 1000


def test_a_picture_can_go_to_another_process():
    picture = Picture.from_data_url(Picture.from_bytes(numbered(5)).data_url())
    assert number_of(pickle.loads(pickle.dumps(picture))) == 5
