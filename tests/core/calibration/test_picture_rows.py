import base64
import csv
import io
import json
import random
import shutil
import tracemalloc

import pyarrow.parquet
import pytest
from picture_files import number_of, numbered, picture_server

from bitlathe.core.calibration.chat_template import apply_template
from bitlathe.core.calibration.eval_rows import read_eval_rows
from bitlathe.core.calibration.picture_marks import REQUEST
from bitlathe.core.calibration.pictures import web
from bitlathe.core.calibration.pictures.locations import OnHub
from bitlathe.core.calibration.samples import draw_samples
from bitlathe.core.errors import Refused
from bitlathe.core.settings import Job, Sampling

ASKED, SAID = "What is shown here?", "A boat on the river."
BASE64 = base64.b64encode(numbered(1)).decode()
DATA_URL = f"data:image/png;base64,{BASE64}"


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def chat(*parts, **columns):
    turns = [
        {"role": "user", "content": [*parts, {"type": "text", "text": ASKED}]},
        {"role": "assistant", "content": SAID},
    ]
    return {"messages": turns, **columns}


def llava(question, **columns):
    return {
        "id": "7",
        "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": SAID}],
        **columns,
    }


def turns(conversation):
    """Each turn's parts, with a picture as its number."""
    return [
        [part if isinstance(part, str) else number_of(part) for part in each["content"]]
        for each in conversation.messages
    ]


def codes(drawn):
    return {finding.code.removeprefix("calibration-"): finding for finding in drawn.findings}


@pytest.fixture
def see(tokenizer, file):
    """Draws for a model that takes pictures. Two of them lie in data/."""
    for number in (1, 2):
        file(f"data/{number}.png", numbered(number))

    def see(*sources, **settings):
        sampling = Sampling(calibration=tuple(map(str, sources)), **{"shuffle": False, **settings})
        return draw_samples(sampling, tokenizer, pictures=True)

    return see


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with picture_server() as server:
        yield server


@pytest.mark.parametrize(
    "row",
    [
        chat({"type": "image", "path": "1.png"}),
        chat({"type": "image", "image": ".\\1.png"}),
        chat({"type": "image", "url": DATA_URL}),
        chat({"type": "image", "base64": BASE64}),
        chat({"image": "../data/1.png"}),
        chat({"type": "image_url", "image_url": {"url": DATA_URL, "detail": "low"}}),
        chat({"type": "input_image", "image_url": DATA_URL}),
        chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}),
        chat({"inline_data": {"mime_type": "image/png", "data": BASE64}}),
        chat({"type": "image", "text": None, "index": 0}, images=["1.png"]),
        chat({"type": "image", "path": "1.png"}, image="1.png"),
        chat(images=[{"bytes": None, "path": "1.png"}]),
        {"messages": [{"role": "user", "content": ASKED, "images": [BASE64]}, {"role": "assistant", "content": SAID}]},
        {"body": {"model": "m", **chat({"type": "image_url", "image_url": {"url": "1.png"}})}},
        llava(f"<image>\n{ASKED}", image="1.png"),
        llava(f"<image>{ASKED}", images=["1.png"]),
        llava(ASKED, image="1.png"),
        {"instruction": f"<image>{ASKED}", "input": "", "output": SAID, "images": ["1.png"]},
        {"question": ASKED, "answer": SAID, "Image Path": "1.png", "image_url": "http://127.0.0.1/1.png"},
        {"question": ASKED, "answer": SAID, "image_1": "1.png", "image_2": None},
        {"images": [DATA_URL], "texts": [{"user": ASKED, "assistant": SAID, "source": "s"}]},
    ],
)
def test_rows_as_people_keep_them(row, see, file):
    drawn = see(file("data/rows.jsonl", lines(row)))
    assert [turns(each) for each in drawn.with_pictures] == [[[1, ASKED], [SAID]]]
    assert not drawn.ids and "lost-text" not in codes(drawn)


def test_pictures_go_where_they_are_marked(see, file, tmp_path):
    file("data/images/cafe\u0301", numbered(3))
    absolute = tmp_path / "data/2.png"
    rows = [
        llava("Is <image> like\n<image>?", images=["1.png", str(absolute)]),
        llava(f"{ASKED}\n<image>", image=absolute.as_uri()),
        llava("<image>", image="caf\xe9"),
        {"text": "Before <image> after", "image": "1.png"},
    ]
    assert [turns(each)[0] for each in see(file("data/rows.json", json.dumps(rows))).with_pictures] == [
        ["Is ", 1, " like", 2, "?"],
        [ASKED, 2],
        [3],
        ["Before ", 1, " after"],
    ]


def test_a_template_gets_a_part_for_each_picture(see, file, tokenizer, monkeypatch):
    template = (
        "{% for m in messages %}{{ m.role }}:{% for p in m.content %}"
        "{{ '[P]' if p.type == 'image' else p.text }}{% endfor %};{% endfor %}"
    )
    monkeypatch.setattr(tokenizer, "chat_template", template)
    (row,) = see(file("data/rows.jsonl", lines(llava("a<image>b<image>", images=["1.png"] * 2)))).with_pictures
    assert apply_template(tokenizer, row) == (f"user:a[P]b[P];assistant:{SAID};", ())


def test_a_table_names_pictures_too(see, file):
    table = io.StringIO()
    csv.writer(table).writerows([("file_name", "caption"), ("1.png", SAID), ("2.png", "")])
    folder = file("data/metadata.csv", table.getvalue()).parent
    drawn = see(folder)
    assert [turns(each) for each in drawn.with_pictures] == [[[1, REQUEST], [SAID]], [[2, REQUEST]]]
    assert "ignored-files" not in codes(drawn)


@pytest.mark.parametrize("beside", [{"label": 3}, {"text": SAID}])
def test_a_data_sets_image_column(beside, see, tmp_path):
    import datasets

    rows = [{"scan": {"bytes": numbered(number), "path": "gone.png"}, **beside} for number in (4, 5)]
    data = datasets.Dataset.from_list(rows).cast_column("scan", datasets.Image())
    data.to_parquet(tmp_path / "rows.parquet")
    data.save_to_disk(tmp_path / "saved")
    answer = [[SAID]] if "text" in beside else []
    for name in ("rows.parquet", "saved"):
        assert [turns(each) for each in see(tmp_path / name).with_pictures] == [[[n, REQUEST], *answer] for n in (4, 5)]


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
@pytest.mark.parametrize("has_rows", [False, True])
def test_folders_and_archives(packing, has_rows, see, file, tmp_path):
    file("data/README.md", "These pictures are of the river.")
    file("data/._1.png", "a Mac's notes")
    if has_rows:
        file("data/rows/a.jsonl", lines(llava("<image>", image="../2.png"), llava("<image>", image="../1.png")))
        expected = [[[2], [SAID]], [[1], [SAID]]]
    else:
        file("data/2.txt", SAID)
        for number in (1, 2):
            file(f"data/{number}.png.json", '{"width": 8}')
        expected = [[[1, REQUEST]], [[2, REQUEST], [SAID]]]
    source = shutil.make_archive(tmp_path / "all", packing, tmp_path, "data") if packing else tmp_path / "data"
    drawn = see(source, samples=1)
    assert [turns(each) for each in (*drawn.with_pictures, *drawn.unused)] == expected and not drawn.ids


def test_no_path_leads_from_an_archive_or_the_hub_to_this_machine(see, file, tmp_path):
    outside = str(tmp_path / "data/1.png")
    file("packed/rows.jsonl", lines(llava("<image>", image=outside)))
    with pytest.raises(Refused, match="is missing"):
        see(shutil.make_archive(tmp_path / "rows", "zip", tmp_path / "packed"))
    for path in (outside, "hf://datasets/a/bc/1.png", f"file://{outside}::hf://datasets/a/b/1.zip"):
        assert OnHub("a/b").find(path, "row 1") is None
    assert OnHub("a/b").find("zip://1.png::hf://datasets/a/b@main/1.zip", "row 1")


def test_pictures_take_turns_with_text_and_alone_get_the_starter_text(see, draw, tmp_path, file):
    mixed = see("starter", tmp_path / "data", samples=6)
    assert len(mixed.with_pictures) == 2 and mixed.ids == draw(samples=4, shuffle=False).ids
    alone = see(tmp_path / "data", samples=6)
    assert alone.ids == mixed.ids and "only-pictures" in codes(alone).keys() - codes(mixed).keys()
    assert len(see(file("a.txt", SAID), tmp_path / "data/1.png").with_pictures) == 1


def test_text_is_drawn_alike_whether_or_not_the_model_takes_pictures(see, draw, file):
    rows = [{"text": f"Row {number} builds a container.", "image": "python:3.11"} for number in range(40)]
    source = file("rows.jsonl", lines(*rows, chat()))
    assert see(source, samples=9, shuffle=True) == draw(source, samples=9)


@pytest.mark.parametrize("row", [llava("<image>", image="gone.png"), {"text": SAID, "image": "gone.png"}])
def test_a_text_model_reads_the_text_and_says_so(row, see, draw, file):
    source = file("rows.jsonl", lines(row))
    assert "cannot be given to this model" in codes(draw(source))["unread-pictures"].message
    by_choice = see(source, pictures=False)
    assert by_choice.ids == draw(source).ids and "unread-pictures" not in codes(by_choice)


def test_a_text_model_refuses_pictures_alone(see, draw, file, tmp_path):
    for source in (tmp_path / "data", tmp_path / "data/1.png", file("a.jsonl", lines({"image": "1.png", "label": 1}))):
        with pytest.raises(Refused, match="holds only pictures, and they cannot be given to this model"):
            draw(source)
        with pytest.raises(Refused, match="which --no-pictures leaves out"):
            see(source, pictures=False)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (llava("<image>", image="gone.png"), "the picture gone.png is missing"),
        (llava("<image>", image="a\0b" * 999), "is missing"),
        (llava("<image>", image="cut.png"), "the picture cut.png is cut short"),
        (llava("<image>", image=DATA_URL[:-40]), "the picture is"),
        (llava("<image>", image="rows.jsonl"), "is not a whole JPEG"),
        (llava("<image>", image=7), "neither a path"),
        (llava("<image><image>", image="1.png"), r"marks \(2\) and its pictures \(1\)"),
        (llava(ASKED, images=["1.png"] * 65), "over the limit of 64"),
        (chat({"type": "image"}), "but no picture"),
    ],
)
def test_a_bad_row_is_named_or_left_out(row, words, see, file):
    file("data/cut.png", numbered(1)[:-25])
    good = [llava("<image>", image=f"{number}.png") for number in (1, 2)]
    source = file("data/rows.jsonl", lines(good[0], row, good[1]))
    with pytest.raises(Refused, match=f"rows.jsonl, line 2: .*{words}.*--skip-bad-rows"):
        see(source)
    drawn = see(source, samples=2, skip_bad_rows=True)
    assert [turns(each)[0] for each in drawn.with_pictures] == [[1], [2]] and drawn.rows_bad == 1


def test_an_address_is_fetched_only_with_leave_and_only_if_drawn(see, file, server):
    server.files = {f"/a%20{number}.png": numbered(number) for number in range(1, 30)}
    rows = [llava("<image>", image=f"{server.address}/a {number}.png?key=secret") for number in range(30)]
    source = file("rows.jsonl", lines(*rows))
    with pytest.raises(Refused, match=r"line 1: .*/a 0.png is on the web.*--fetch-pictures") as refusal:
        see(source)
    assert refusal.value.setting == "fetch_pictures" and not server.asked
    assert not Job(model="m", output="o", fetch_pictures=True).without_consent().fetch_pictures
    with pytest.raises(Refused, match=r"a 0\.png cannot be fetched: the server answers 404"):
        see(source, fetch_pictures=True)
    server.asked.clear()
    drawn = see(source, fetch_pictures=True, skip_bad_rows=True, samples=3)
    assert sorted(turns(each)[0][0] for each in drawn.with_pictures) == [1, 2, 3]
    assert len(server.asked) == 4 and "secret" not in str(drawn.findings)


def test_a_server_cannot_send_too_much_or_lead_elsewhere(see, file, server, monkeypatch, tmp_path):
    monkeypatch.setattr(web, "MAX_BYTES", 1000)
    server.files = {"/large": bytes(2000), "/file": (tmp_path / "data/1.png").as_uri(), "/on": "/1", "/1": numbered(1)}

    def fetch(path):
        return see(file("rows.jsonl", lines(llava("<image>", image=server.address + path))), fetch_pictures=True)

    assert turns(fetch("/on").with_pictures[0])[0] == [1]
    for path, words in (("/large", "larger than the limit"), ("/file", "cannot be fetched")):
        with pytest.raises(Refused, match=words):
            fetch(path)


def test_a_copy_of_a_picture_is_not_held_out(see, file, tmp_path):
    file("data/copy.png", numbered(1))
    assert [turns(each)[0][0] for each in see(tmp_path / "data", samples=1).unused] == [2]


def test_questions_about_pictures(see, file, tmp_path):
    rows = [
        {"question": "Which is it?", "options": ["boat", "car"], "answer": "A", "image": "1.png"},
        llava("<image>\nHow many?", image="2.png") | {"answer": 3},
        {"image": "1.png", "label": "boat"},
        {"image": "2.png", "text": "A boat."},
    ]
    file("data/rows.jsonl", lines(*rows))
    source = shutil.make_archive(tmp_path / "rows", "zip", tmp_path / "data")
    job = Job(model="m", output="o", eval_data=(source,))
    read = read_eval_rows(source, job, 400, pictures=True)
    assert [(each.kind, turns(each.chat)) for each in read.questions] == [
        ("choice", [[1, "Which is it?"]]),
        ("number", [[2, "How many?"]]),
        ("label", [[1, "What is in this picture?"]]),
    ]
    assert [turns(each) for each in read.without_answers] == [[[2, REQUEST], ["A boat."]]]

    file("data/1.png", numbered(1)[:-25])
    source = str(file("data/rows.jsonl", lines(*rows[:2])))
    with pytest.raises(Refused, match=r"--eval-data cannot be used.*line 1: the picture 1\.png is cut"):
        read_eval_rows(source, job, 400, pictures=True)
    unread = read_eval_rows(source, job, 400)
    assert not unread.questions and "has a picture" in unread.unjudged.named[0].reason


def test_ten_times_the_pictures_take_no_more_memory(see, tmp_path):
    peaks = []
    for count in (12, 120):
        order = random.Random(0)
        table = pyarrow.table(
            {"image": [numbered(n) + order.randbytes(200_000) for n in range(count)], "text": [SAID] * count}
        )
        pyarrow.parquet.write_table(table, tmp_path / "rows.parquet", row_group_size=4)
        tracemalloc.start()
        drawn = see(tmp_path / "rows.parquet", samples=count)
        peaks.append(tracemalloc.get_traced_memory())
        tracemalloc.stop()
        assert len(drawn.with_pictures) == count
    (few_held, _), (held, peak) = peaks
    assert held - few_held < 108 * 5000 and peak < 40 * 200_000  # the rows that are read ahead
