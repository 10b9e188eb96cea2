import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from real_models import MODEL_NAMES, real_model

from bitlathe.core.planning.estimate import estimate_run
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.sample_count import needs_extended, sample_count
from bitlathe.core.project.file import load_project, save_project
from bitlathe.core.settings import Job, Sampling, Target

SAMPLES = Path(__file__).parents[2] / "samples"


def note(model, **settings):
    target = Job(model="m", output="o", **settings) if settings else Target()
    return next((str(each) for each in make_plan(model, target).findings if each.code == "samples-grown"), None)


@pytest.mark.parametrize("name", ["SmolLM2-135M", "Granite-3.1-1B-A400M", "Qwen2.5-0.5B", "Llama-3.1-8B"])
def test_a_small_model_keeps_the_starter_text(name):
    model = real_model(name)
    for sampling in (Sampling(), Sampling(seq_len=32), Sampling(seq_len=4096)):
        assert sample_count(model, sampling) == 128 and not needs_extended(model, sampling)
    assert note(model) is None


def test_samples_grow_with_the_columns_up_to_a_limit():
    counts = {name: sample_count(real_model(name), Sampling()) for name in MODEL_NAMES}
    assert (
        128 < counts["DeepSeek-V2-Lite"] < counts["Qwen2-72B"] < counts["DeepSeek-V3"] == max(counts.values()) == 1024
    )
    assert min(counts.values()) == 128


def test_the_plan_names_the_download_and_counts_the_disk():
    model = real_model("Qwen2-72B")
    assert "smol-smoltalk at f73fe85" in note(model) and "89 MB" in note(model)
    assert "2.2 tokens for each column" in note(model)  # 65,536 over 29,568
    assert "about 3% more KL" in note(model) and "about 16% more KL" in note(real_model("DeepSeek-V3"))
    assert "download" not in note(model, calibration=("mine.txt",))
    assert note(model, samples=512) is None and note(model, method="rtn") is None
    assert not needs_extended(model, Sampling(seq_len=64))
    grown, usual = (estimate_run(make_plan(model, Job(model="m", output="o", samples=each))) for each in (None, 128))
    assert grown.disk_bytes > usual.disk_bytes


def test_a_stored_project_keeps_its_samples(tmp_path):
    path = Path(shutil.copy(SAMPLES / "version-2.bitlathe", tmp_path))
    newer = path.read_text()
    assert load_project(path).job.samples is None
    path.write_text(older := newer.replace("version = 2", "version = 1"))
    project = load_project(path)
    save_project(project, path)
    assert project.job.samples == 128 and path.read_text() == older
    save_project(replace(project, job=project.job.model_copy(update={"samples": None})), path)
    assert path.read_text() == newer
