"""Pictures in the window: as data, in the figures and in the chat."""

import base64
import io
import json
import os

import pytest
import stand_in_server
from exports import quantized
from made_up_run import made_up_assessment, made_up_run, write_log
from PIL import Image
from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent
from ssh_host import loopback_host
from vision_models import picture_bytes, seeing_model

from bitlathe.app.window.state.attachments import LONGEST_SIDE, MOST_PICTURES
from bitlathe.core.evaluation.generation import generate
from bitlathe.core.project.output import LOG_NAME


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing_model("llava", tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def export(model, tmp_path_factory):
    return quantized(model, tmp_path_factory.mktemp("seeing-export") / "export")


@pytest.fixture
def host(tmp_path):
    with loopback_host(tmp_path / "server") as host:
        yield host


def drop(desk, *paths):
    dropped = QMimeData()
    dropped.setUrls([QUrl.fromLocalFile(path) for path in paths])
    action, button = Qt.DropAction.CopyAction, Qt.MouseButton.LeftButton
    desk.window.dropEvent(QDropEvent(QPointF(), action, dropped, button, Qt.KeyboardModifier(0)))


def result(desk, log, host=None):
    desk.open()
    record = desk.runner.adopt(log, host)
    desk.session.show_run(record.id, "result")
    desk.until(lambda: not desk.runner.is_loading(record.id))
    return desk.page


def made_up_log(folder, **changes):
    *events, finished = made_up_run(folder / "out")
    return write_log(folder / "log.jsonl", [*events, finished.model_copy(update=changes)])


def test_figures_on_pictures_stand_apart_from_those_on_text(desk, tmp_path):
    text = made_up_assessment("unused-rows")
    pictures = made_up_assessment("unused-rows", pictures=True, export=text.rounded)
    page = result(desk, made_up_log(tmp_path, assessments=(made_up_assessment("general"), text, pictures)))
    assert page.on_pictures.isVisible() and page.on_pictures.value.text() == "0.1250"
    table = desk.go("runs").table
    cells = {table.headerItem().text(each): table.topLevelItem(0).text(each) for each in range(table.columnCount())}
    assert (cells["KL, your rows"], cells["KL, pictures"]) == ("0.0625", "0.1250")


@pytest.mark.parametrize("takes_pictures", [True, False])
def test_what_cannot_be_attached_says_why(desk, tmp_path, takes_pictures):
    chat = result(desk, made_up_log(tmp_path, takes_pictures=takes_pictures)).prompt
    (cut := tmp_path / "cut.png").write_bytes(picture_bytes(0)[:200])
    drop(desk, cut)
    desk.until(chat.problem.isVisible)
    assert ("cut.png" if takes_pictures else "text alone") in chat.problem.body.text()
    assert not chat.attached.pictures and chat.attach.isVisible() == takes_pictures
    if takes_pictures:
        cut.write_bytes(picture_bytes(0))
        drop(desk, *[cut] * (MOST_PICTURES + 1))
        desk.until(lambda: not chat.attached.is_reading)
        assert len(chat.attached.pictures) == MOST_PICTURES and "At most" in chat.problem.body.text()


def test_a_server_gets_a_dropped_pictures_pixels_upright_and_nothing_else_of_it(desk, export, tmp_path, monkeypatch):
    programs = stand_in_server.install(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010E: "at home"})  # turned by a quarter, and a description
    Image.new("RGB", (2 * LONGEST_SIDE, 64), "red").save(photo := tmp_path / "holiday.jpg", exif=exif)
    page = result(desk, export / LOG_NAME)
    chat = page.prompt
    desk.click(page.server.start)
    drop(desk, photo)
    for count, prompt in enumerate(("What is it?", "And its colour?"), 1):
        desk.type(chat.prompt, prompt)
        desk.until(lambda count=count: len(chat.turns) == count and chat.turns[-1].whole)
    sent = (programs / "chats.jsonl").read_text().splitlines()[-1]
    (picture, text), _, second = (message["content"] for message in json.loads(sent))
    data = base64.b64decode(picture["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert Image.open(io.BytesIO(data)).size == (32, LONGEST_SIDE) and b"at home" not in data and "holiday" not in sent
    assert (text["text"], second) == ("What is it?", "And its colour?")
    assert chat.export.toPlainText().startswith("[holiday.jpg] What is it?") and not chat.attached.isVisible()


@pytest.mark.slow
def test_both_models_on_a_host_answer_about_a_picture_from_here(host, desk, model, export, tmp_path):
    (photo := tmp_path / "photo.png").write_bytes(picture_bytes(3))
    chat = result(desk, export / LOG_NAME, host.name).prompt
    assert chat.ask.text() == "Ask"  # the export's log does not name the original's folder
    chat.set(desk.session.shown_record.job.model_copy(update={"model": str(model)}), host.name, takes_pictures=True)
    drop(desk, photo)
    desk.until(lambda: chat.attached.pictures)
    url = f"data:image/png;base64,{base64.b64encode(photo.read_bytes()).decode()}"
    photo.unlink()  # the loopback host has this machine's disk
    desk.type(chat.prompt, "What is it?")
    desk.until(lambda: chat.turns and not chat.task.busy)
    (turn,) = chat.turns
    assert turn.whole, chat.problem.body.text()
    prompt = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    for answer, each in ((turn.export, export), (turn.original, model)):
        assert answer.startswith("".join(generate(str(each), prompt, 8)))
    assert not turn.original.startswith("".join(generate(str(model), "What is it?", 8)))


@pytest.mark.slow
def test_a_dropped_folder_of_pictures_is_previewed_and_an_address_needs_consent(desk, model, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    Image.new("RGB", (300, 200), "blue").save(folder / "sky.png")
    desk.open()
    desk.choose_model(model)
    desk.session.change(samples=4, seq_len=32)
    desk.go("start")
    drop(desk, folder)
    page = desk.go("calibration")
    desk.until(lambda: desk.session.draft.previewed)
    (thumbnail,) = page.thumbnails.pixmaps
    assert thumbnail.toImage().pixelColor(5, 5).blue() > 250 and page.figures["Pictures"].value.text() == "1"
    page.number.setValue(2)
    assert page.text.toPlainText() and not page.thumbnails.isVisible()

    parts = [{"type": "image_url", "image_url": {"url": "https://pictures.invalid/a.png"}}]
    row = {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "A bridge."}]}
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    page.add(str(rows))
    desk.until(page.allow_fetching.isVisible)
    assert not desk.session.draft.can_run and "--" not in page.problem.body.text()
    desk.session.preview.want = lambda *_: None  # nothing is to be fetched here
    desk.click(page.allow_fetching)
    assert desk.session.draft.job.fetch_pictures and page.form.editors["fetch_pictures"].widget.isVisible()
