import io
import json
import shutil

import pytest
from bpe import bpe_tokenizer
from picture_files import number_of, numbered
from ssh_host import loopback_host
from vision_models import seeing_model

from bitlathe.app.cli.hosts import answers
from bitlathe.app.jobs import uploads
from bitlathe.app.jobs.messages import Preview, Previewed
from bitlathe.core.calibration.samples import draw_samples
from bitlathe.core.errors import Refused
from bitlathe.core.settings import Sampling

SECRET = b"not for the host"


@pytest.fixture
def here(tmp_path):
    for number, name in enumerate(("data/in/0.png", "elsewhere/1.png", "elsewhere/2", "data/unnamed.png")):
        (tmp_path / "here" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "here" / name).write_bytes(numbered(number))
    (tmp_path / "here/data/key.png").write_bytes(SECRET)
    return tmp_path / "here"


def write_rows(here, *paths, texts=0):
    rows = [{"text": "No picture here."}] * texts + [{"text": "<image> See?", "image": str(path)} for path in paths]
    (here / "data/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return here / "data/rows.jsonl"


def send(source, here, **settings):
    """Return the bytes that travel, and the host's copy. The host cannot reach this machine's files."""
    packed = uploads.pack(str(source), Sampling(**settings))
    sent, cache = b"".join(packed.contents()), uploads.UploadCache()
    cache.folder = here.with_name("host")
    cache.take(packed.upload, io.BytesIO(sent))
    shutil.rmtree(here)
    return sent, cache.path(packed.upload)


def seen(source, **settings):
    sampling = Sampling(calibration=(str(source),), shuffle=False, **settings)
    drawn = draw_samples(sampling, bpe_tokenizer(["See?"], 300), pictures=True)
    return [number_of(picture) for chat in drawn.with_pictures for picture in chat.pictures]


@pytest.mark.parametrize("name", ["data", "data/rows.jsonl"])
def test_the_pictures_that_rows_name_travel_and_no_other_file(name, here):
    write_rows(here, "in/0.png", "../elsewhere/1.png", here / "elsewhere/2", "key.png")
    sent, copy = send(here / name, here)
    assert SECRET not in sent and numbered(3) not in sent
    assert seen(copy, skip_bad_rows=True) == [0, 1, 2]
    with pytest.raises(Refused, match=r"line 4: the picture key\.png was not sent"):
        seen(copy)


def test_a_folder_of_pictures_travels(here):
    sent, copy = send(here / "data", here)
    assert SECRET not in sent and seen(copy, skip_bad_rows=True) == [0, 3]


def test_a_picture_after_much_text_travels(here):
    assert numbered(0) in send(write_rows(here, "in/0.png", texts=1500), here)[0]


def test_a_changed_picture_is_sent_again_and_none_is_if_they_are_off(here):
    source = write_rows(here, "in/0.png")
    before = uploads.pack(str(source), Sampling()).upload
    (here / "data/in/0.png").write_bytes(numbered(9))
    assert uploads.pack(str(source), Sampling()).upload.digest != before.digest
    assert list(uploads.pack(str(source), Sampling(pictures=False)).upload.sizes) == ["rows.jsonl"]


@pytest.mark.slow
def test_a_preview_over_ssh_shows_the_pictures_and_names_the_users_row(here, tmp_path):
    with loopback_host(tmp_path / "server") as host:
        seeing_model("llava", host.home / "model")
        source = write_rows(here, "in/0.png", "../elsewhere/1.png", "key.png")
        request = Preview(model="model", sampling=Sampling(calibration=(str(source),), skip_bad_rows=True))
        (previewed,) = [each for each in answers(request, host.name) if isinstance(each, Previewed)]
    assert previewed.pictures == 2 and "line 3: the picture key.png was not sent" in str(previewed.findings)
