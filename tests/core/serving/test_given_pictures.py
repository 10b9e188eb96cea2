"""`verify --image` with rows, folders and archives."""

import json
import shutil

import pytest
from PIL import Image

from bitlathe.core.calibration.pictures.picture import Picture
from bitlathe.core.errors import Refused
from bitlathe.core.serving.given_pictures import data_urls


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(6):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / f"photos/{number}.png")
    return tmp_path / "photos"


def reds(*names):
    return [Picture.from_data_url(url).open().getpixel((0, 0))[0] for url in data_urls(names)]


def rows_file(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_rows_give_their_first_four_different_pictures(photos, tmp_path):
    rows = [{"question": "What?", "answer": "Red", "image": f"photos/{number}.png"} for number in (5, 5, 3, 1, 0, 2)]
    assert reds(rows_file(tmp_path / "rows.jsonl", rows), photos / "4.png") == [5, 3, 1, 0, 4]


def test_a_folder_and_its_archive_give_the_same(photos, tmp_path):
    assert reds(photos) == reds(shutil.make_archive(tmp_path / "all", "zip", photos)) == [0, 1, 2, 3]


def test_what_gives_no_picture_or_too_many_is_refused(photos, tmp_path):
    with pytest.raises(Refused, match="no rows with pictures"):
        data_urls([rows_file(tmp_path / "text.jsonl", [{"text": "Some words, and no picture."}])])
    with pytest.raises(Refused, match=r"line 1.*gone\.png"):
        data_urls([rows_file(tmp_path / "gone.jsonl", [{"question": "What?", "answer": "Red", "image": "gone.png"}])])
    with pytest.raises(Refused, match="is missing"):
        data_urls([tmp_path / "cat.jpg"])
    with pytest.raises(Refused, match="at most 16"):
        data_urls([photos] * 5)
