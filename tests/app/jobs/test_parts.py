"""What remote runs are made of, with no server."""

import io
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from bitlathe.app.jobs import uploads
from bitlathe.app.jobs.detached import DetachedRun
from bitlathe.app.jobs.messages import Run, parse_message
from bitlathe.app.jobs.ssh import configured_hosts, ssh_command
from bitlathe.core.errors import Refused
from bitlathe.core.project.file import load_project, save_project
from bitlathe.core.project.runs import RunStore
from bitlathe.core.settings import Job, Sampling

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture
def cache(tmp_path):
    cache = uploads.UploadCache()
    cache.folder = tmp_path / "received"
    return cache


def test_the_hosts_of_a_config_and_of_what_it_includes(tmp_path, monkeypatch):
    (tmp_path / "more.conf").write_text(f'host=c "d"\nInclude "{tmp_path}/config"\n')
    (tmp_path / "config").write_text(f"Host a b # e\n HostName f\nHost *.g !h i?\nInclude {tmp_path}/*.conf\nHost '\n")
    monkeypatch.setenv("BITLATHE_SSH_CONFIG", str(tmp_path / "config"))
    assert configured_hosts() == ["a", "b", "c", "d"]


@pytest.mark.parametrize("name", ["", "-V", "me@-V", "a b", "a;b", "$(a)", "a\n", "%h"])
def test_a_name_that_ssh_or_a_shell_could_misread_is_refused(name):
    with pytest.raises(Refused, match="not the name of a host"):
        ssh_command(name, "_host")


def test_a_folder_arrives_whole_without_what_is_not_data(tmp_path, cache):
    for name in ("a.txt", "deep/b.jsonl", "model.bin", ".git/c.txt"):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    packed = uploads.pack(source := str(tmp_path / "data"), Sampling())
    upload, sent = packed.upload, b"".join(packed.contents())
    for damaged, words in ((sent[:-1], "did not arrive whole"), (sent[::-1], "changed while")):
        with pytest.raises(Refused, match=words):
            cache.take(upload, io.BytesIO(damaged))
        assert not cache.holds(upload) and not list(cache.folder.iterdir())
    cache.take(upload, io.BytesIO(sent))
    arrived = {path.name: path.read_text() for path in cache.path(upload).rglob("*") if path.is_file()}
    assert arrived == {"a.txt": "a.txt", "b.jsonl": "deep/b.jsonl", "model.bin": ""} and cache.holds(upload)
    (tmp_path / "data/a.txt").write_text("b.txt")
    assert not cache.holds(uploads.pack(source, Sampling()).upload)
    with pytest.raises(Refused, match="not a name within"):
        cache.take(upload.model_copy(update={"sizes": {"../out.txt": 0}}), io.BytesIO())


def test_both_kinds_of_data_are_sent_unless_they_are_the_hosts(tmp_path):
    (mine := tmp_path / "a.txt").touch()
    (scored := tmp_path / "b.txt").touch()
    job = Job(model="m", output="o", calibration=(str(mine), f"box:{mine}", "wikitext"), eval_data=(str(scored),))
    assert uploads.local_sources(Run(job=job), "box") == [str(mine), str(scored)]
    there = uploads.as_on_host(Run(job=job), "box", {str(mine): "/1", str(scored): "/2"}).job
    assert (there.calibration, there.eval_data) == (("/1", str(mine), "wikitext"), ("/2",))


def test_a_project_keeps_the_hosts_paths_as_they_are(tmp_path):
    project = load_project(path := Path(shutil.copy(SAMPLES / "hosted-1.bitlathe", tmp_path)))
    job = project.job
    assert (project.host, job.model, job.output) == ("gpu-box", "models/chat", Path("~/exports/chat-awq"))
    assert job.calibration == (str(tmp_path / "data/chats.jsonl"), "gpu-box:/data/more.jsonl")
    assert job.eval_data == (str(tmp_path / "data/task.jsonl"),)
    save_project(project, other := tmp_path / "other.bitlathe")
    assert load_project(other) == project
    save_project(replace(project, host=None), path)
    assert load_project(path).host is None


def test_a_stored_attempt_is_found_and_read_from_where_it_was_left(tmp_path):
    store = RunStore(shutil.copytree(SAMPLES / "left-running-1", tmp_path / "runs"))
    (record,) = store.load()
    assert record.state == "running"
    written = bytearray()
    DetachedRun(store.folder / "attempts" / record.attempt).follow(1, written.extend)
    phase, ended = map(parse_message, written.splitlines())  # its last line is torn, and its pid is another's
    assert phase.name == "quantize" and "worker process is gone" in ended.failure.message
