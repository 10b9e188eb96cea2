import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bitlathe.core.errors import Refused
from bitlathe.core.project.file import Project, add_run, load_project, new_run_log, save_project
from bitlathe.core.settings import Job

SAMPLE = (Path(__file__).parents[2] / "samples/version-1.bitlathe").read_text(encoding="utf-8")
SMALLEST = 'version = 2\nmodel = "owner/name"\noutput = "out"\n'
quick = settings(derandomize=True, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my.bitlathe"


def loaded(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_project(path)


def changed(project, **settings):
    return replace(project, job=project.job.model_copy(update=settings))


def test_the_version_1_sample(path, tmp_path):
    job = Job(
        model="deepseek-ai/DeepSeek-V2-Lite",
        output=tmp_path / "exports/lite-awq",
        group_size=64,
        tp=4,
        skip=("self_attn.kv_b_proj",),
        method="awq+gptq",
        calibration=(str(tmp_path / "data/café.jsonl"), "wikitext"),
        samples=1024,
        seq_len=2048,
        shuffle=False,
    )
    assert loaded(path, SAMPLE) == Project(job, (tmp_path / "version-1.runs/20260105-093000.jsonl",))


def test_the_smallest_file_has_the_defaults_and_is_what_they_save_as(path, tmp_path):
    project = Project(Job(model="owner/name", output=tmp_path / "out"))
    save_project(project, path)
    assert path.read_text() == SMALLEST
    assert load_project(path) == project


@pytest.mark.parametrize(
    "form",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        SAMPLE.encode("cp1252"),
        SAMPLE.replace("group_size = 64", 'Group-Size = "64"').replace('"awq"', '"AWQ"'),
        SAMPLE.replace('["self_attn.kv_b_proj"]', '"self_attn.kv_b_proj"'),
        SAMPLE.replace("exports/lite-awq", "exports\\\\lite-awq\\\\").replace("data/", "data\\\\"),
        SAMPLE.replace('"exports/lite-awq"', "'.\\exports\\lite-awq'"),
    ],
    ids=["bom", "utf-16", "cp1252", "spelling", "one-string", "backslashes", "literal"],
)
def test_it_reads_and_saves_the_same_however_it_was_typed(path, form):
    expected = loaded(path, SAMPLE)
    assert loaded(path, form) == expected
    edited = changed(expected, group_size=32, skip=("a", "b"))
    save_project(edited, path)
    assert load_project(path) == edited


def test_a_backslash_is_a_separator_in_single_quotes_and_is_explained_in_double_ones(path, tmp_path):
    for typed in ('"new\\train.txt"', '"new\\data.txt"'):
        with pytest.raises(Refused, match=r"(with|and) / "):
            loaded(path, SMALLEST + f"calibration = {typed}\n")
    job = loaded(path, SMALLEST + "calibration = 'new\\train.txt'\n").job
    assert job.calibration == (str(tmp_path / "new/train.txt"),)


def test_a_project_moves_with_its_folder(tmp_path, monkeypatch):
    (tmp_path / "old/models/small").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "old")
    job = Job(model="models/small", output=Path("../out"), calibration=(str(tmp_path / "old/c4"), "c4"))
    save_project(Project(job), Path("a.bitlathe"))
    monkeypatch.chdir(tmp_path)
    new = Path(shutil.move(tmp_path / "old", tmp_path / "deep/new"))
    job = load_project(new / "a.bitlathe").job
    assert (job.model, job.output) == (str(new / "models/small"), tmp_path / "deep/out")
    assert job.calibration == (str(new / "c4"), "c4")


def test_a_folder_beside_the_project_comes_before_a_hub_id(path, tmp_path):
    (tmp_path / "owner/name").mkdir(parents=True)
    assert loaded(path, SMALLEST).job.model == str(tmp_path / "owner/name")


def test_a_save_changes_only_the_lines_that_changed(path):
    project = loaded(path, SAMPLE.replace("\n", "\r\n"))
    calibration = (project.job.calibration[0], "c4")
    save_project(changed(project, group_size=32, method=None, seed=7, calibration=calibration), path)
    expected = SAMPLE.replace("= 64", "= 32").replace('method = "awq+gptq"\n', "").replace("wikitext", "c4")
    assert path.read_bytes() == (expected + "seed = 7\n").replace("\n", "\r\n").encode()


def test_runs_are_added_beside_the_project(path, tmp_path):
    loaded(path, SMALLEST)
    logs = []
    for _ in range(3):
        logs.append(new_run_log(path))
        logs[-1].parent.mkdir(exist_ok=True)
        logs[-1].touch(exist_ok=False)
        add_run(path, logs[-1])
    assert load_project(path).runs == tuple(logs)
    assert path.read_text().count('    "my.runs/') == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALLEST + "grup_size = 64", "did you mean 'group_size'"),
        (SMALLEST.replace("2", "3") + "[future]", "newer bitlathe"),
        (SMALLEST.replace("version = 2", ""), "no version"),
        (SMALLEST[:-4], "not valid TOML.*line 3"),
        (SMALLEST + "tp = 2\ntp = 4", "not valid TOML"),
        (SMALLEST + "seq_len = 8\nseq-len = 9", "given twice"),
        (SMALLEST + "[target]\ntp = 2", "no sections"),
        (SMALLEST + "samples = 1.000", "whole number"),
        (SMALLEST + "tp = true", "whole number"),
        (SMALLEST + "group_size = 100", "32, 64 or 128"),
        (SMALLEST + "calibration = [1]", "in quotes"),
        (SMALLEST + 'token = "hf_secret"', "no setting 'token'(?!.*secret)"),
        (SMALLEST + "skip = " + "[" * 5000, "not valid TOML"),
        (SMALLEST + "\0" * 9, "Line 4"),
        (SMALLEST + "#" * 300_000, "256 KiB"),
        ('version = 1\noutput = "out"', "'model' is missing"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_file_is_explained_and_left_alone(path, text, message):
    good = loaded(path, SMALLEST)
    with pytest.raises(Refused, match=f"my.bitlathe: .*{message}"):
        loaded(path, text)
    with pytest.raises(Refused, match=message):
        save_project(good, path)
    assert path.read_bytes() == text.encode()


@pytest.mark.skipif(os.name == "nt", reason="drives exist there")
def test_a_drive_of_another_machine_is_named(path):
    with pytest.raises(Refused, match=r"output is the Windows path D:\\new"):
        loaded(path, SMALLEST.replace('"out"', "'D:\\new'"))


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    project = loaded(path, SAMPLE)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Refused, match="No space left"):
        save_project(changed(project, tp=8), path)
    assert path.read_text(encoding="utf-8") == SAMPLE
    assert list(tmp_path.iterdir()) == [path]


awkward = st.text(st.sampled_from(list("an \"'#\\\t\n=[],é\xa0")), max_size=8)
names = st.text(st.sampled_from(list("an \"'#~=[],é")), max_size=6).map(lambda name: f"x{name}x")


@quick
@given(st.lists(st.tuples(names, st.lists(awkward, max_size=3), st.none() | awkward, st.integers(1, 8)), max_size=3))
def test_any_series_of_edits_round_trips(path, tmp_path, edits):
    project = loaded(path, SAMPLE)
    for name, skip, column, tp in edits:
        project = changed(project, output=tmp_path / name, skip=tuple(skip), column=column, tp=tp)
        save_project(project, path)
        assert load_project(path) == project
    assert path.read_text(encoding="utf-8").count(" # ") >= 2


@quick
@given(st.integers(0, len(SAMPLE)), st.integers(0, 40), st.binary(max_size=3))
def test_damage_never_crashes(path, start, length, noise):
    data = SAMPLE.encode()
    try:
        assert loaded(path, data[:start] + noise + data[start + length :]).job.output.is_absolute()
    except Refused as error:
        assert str(path) in str(error)
