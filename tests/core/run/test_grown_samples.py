"""A tiny model stands in for a large one, and files on a stand-in Hub for the pinned ones."""

import gzip
import hashlib
import io
import json
import shutil

import pyarrow.parquet
import pytest
from runs import findings, of_type, run_until_block
from stand_in_hub import MODEL, stand_in_hub, unplug
from transformers import AutoTokenizer

from bitlathe.core.calibration import extended, starter
from bitlathe.core.calibration.samples import draw_samples
from bitlathe.core.errors import Refused
from bitlathe.core.planning import sample_count
from bitlathe.core.project.output import PROGRESS_NAME, work_folder
from bitlathe.core.project.sweeps import Begun, SweepRecord
from bitlathe.core.run.pipeline import run
from bitlathe.core.run.sampling import settle_samples
from bitlathe.core.settings import Job, Sampling

GROWN, LENGTH = 192, 16


def pinned_files():
    chats = [[{"role": "user", "content": f"Chat {number}. " * 20}] for number in range(300)]
    table = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"messages": chats, "source": ["a"] * 300}), table)
    pages = [f"Page {number}. " * 20 if number % 2 else "Short." for number in range(600)]
    lines = "".join(json.dumps({"text": page, "timestamp": "2019", "url": "u"}) + "\n" for page in pages)
    return {"data/chats.parquet": table.getvalue(), "en/pages.json.gz": gzip.compress(lines.encode(), mtime=0)}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    with stand_in_hub(tmp_path / "empty", tmp_path) as hub:
        revision = hub.commit(files := pinned_files())
        hub.commit(dict.fromkeys(files, b"a later revision"))
        pinned = [
            extended.PinnedFile(MODEL, revision, name, len(data), hashlib.sha256(data).hexdigest(), "MIT")
            for name, data in files.items()
        ]
        monkeypatch.setattr(extended, "FILES", pinned)
        yield hub


@pytest.fixture
def job(shared_model, tmp_path, monkeypatch):
    """All sizes are scaled down, the starter text's too."""
    passages = {"prose": ["The river turned north, and nobody followed it. " * 150]}
    monkeypatch.setattr(starter, "starter_passages", lambda _: passages)
    monkeypatch.setattr(sample_count, "USUAL_LENGTH", LENGTH)
    monkeypatch.setattr(sample_count, "USUAL_TOKENS", 128 * LENGTH)
    monkeypatch.setattr(sample_count, "wanted_tokens", lambda _: GROWN * LENGTH)
    settings = {"seq_len": LENGTH, "method": "awq", "eval": False, "threads": 1, "device": "cpu"}
    return Job(model=str(shared_model("llama")), output=tmp_path / "out", **settings)


def settled(job):
    with pytest.raises(StopIteration) as end:
        steps = settle_samples(job, None)
        while True:
            next(steps)
    return end.value.value.settings


def test_the_extended_text_is_the_starter_and_then_each_file_in_turn(hub, shared_model, job):
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    first = draw_samples(Sampling(samples=9999, seq_len=32), tokenizer).ids
    drawn = draw_samples(Sampling(calibration=("extended",), samples=len(first) + 20, seq_len=32), tokenizer)
    assert drawn.ids[: len(first)] == first and {each.code for each in drawn.findings} <= {"calibration-few-tokens"}
    more = [tokenizer.decode(ids) for ids in drawn.ids[len(first) :]]
    assert all("Chat" in text for text in more[::2]) and all("Page" in text for text in more[1::2])
    assert len(set(more)) == 20 and next(drawn.unused).ids not in drawn.ids


def test_a_run_names_its_text_fetches_it_and_resumes_without_the_hub(hub, job, monkeypatch):
    events = run(job)
    assert MODEL in next(event for event in events if event.type == "finding").message and not hub.sent
    events.close()
    run_until_block(job, 0)
    unplug(hub)
    monkeypatch.setattr(sample_count, "wanted_tokens", lambda _: 2 * GROWN * LENGTH)
    (started,) = of_type(list(run(job)), "started")
    assert started.resumed_blocks and (started.job.samples, started.job.calibration) == (GROWN, ("extended",))
    assert f"starter text, `{MODEL}`; up to {GROWN} samples" in (job.output / "README.md").read_text()


@pytest.mark.parametrize("fault", ["gone", "changed"])
def test_without_the_text_a_run_says_so_and_keeps_to_the_starter(fault, hub, job, monkeypatch):
    sound = extended.FILES
    wrong = {"revision": "0" * 40} if fault == "gone" else {"sha256": "0" * 64}
    monkeypatch.setattr(extended, "FILES", [sound[0], sound[1]._replace(**wrong)])
    with pytest.raises(Refused, match="cannot be had"):
        list(run(job.model_copy(update={"calibration": ("extended",)})))
    events = run(job)
    seen = [next(events)]
    while seen[-1].type != "block":
        seen.append(next(events))
    events.close()
    assert "tokens for each column" in findings(seen, "starter-only")[-1].message
    monkeypatch.setattr(extended, "FILES", sound)
    assert settled(job) == {"samples": 128}

    # So does a candidate of the same sweep.
    SweepRecord(begun={"out": Begun(inputs="", time=0)}).save(job.output.parent)
    assert settled(job.model_copy(update={"output": job.output.with_name("other")})) == {"samples": 128}


def test_what_is_asked_for_wins_and_needs_no_hub(hub, job, tmp_path):
    (tmp_path / "a.txt").write_text("Words of my own. " * 2000)
    for settings, count in (({"samples": 150}, 150), ({"calibration": (str(tmp_path / "a.txt"),)}, GROWN)):
        events = run(job.model_copy(update=settings))
        assert next(event for event in events if event.type == "started").job.samples == count
        events.close()
        assert not work_folder(job.output).exists()
    assert not hub.sent


def test_an_earlier_releases_run_keeps_its_samples_and_gets_no_pictures(job, request):
    old = shutil.copytree(request.config.rootpath / "tests/samples/work-folder-2/work", work_folder(job.output))
    begun = json.loads((old / PROGRESS_NAME).read_text())["inputs"]["samples"]
    assert settled(job.model_copy(update={"calibration": ("rows.jsonl",)})) == {"samples": begun, "pictures": False}
