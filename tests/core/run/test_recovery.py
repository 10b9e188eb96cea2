"""A work folder that is damaged, old, or of a model that has been copied again."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from runs import calibrate_on, edit_weights, findings, of_type, run_small, run_until_block, small_job, weight_files

from bitlathe.core.errors import BadWeights, Refused, RunFailed
from bitlathe.core.planning.measurements import MEASUREMENTS_NAME
from bitlathe.core.project.contents import LIST_NAME
from bitlathe.core.run.block import quantize
from bitlathe.core.run.pipeline import run

SAMPLES = Path(__file__).parents[2] / "samples"
OLD = SAMPLES / "work-folder-1"
MODEL = OLD / "model"  # three small blocks
TINY = {"calibration": (str(OLD / "text.txt"),), "samples": 2, "seq_len": 16, "shuffle": False, "group_size": 32}


def zero(path, chance):
    data = bytearray(path.read_bytes())
    start = chance.randrange(max(len(data) - 64, 1))
    data[start : start + 4096] = bytes(len(data[start : start + 4096]))
    path.write_bytes(data)


def cut(path, chance):
    data = path.read_bytes()
    path.write_bytes(data[: chance.choice([0, chance.randrange(len(data) or 1)])])


def delete(path, _chance):
    path.unlink()


@pytest.fixture
def solved(monkeypatch):
    """The blocks that are solved from now on."""
    blocks, solve = [], quantize.solve
    monkeypatch.setattr(quantize, "solve", lambda block, *rest: blocks.append(block.index) or solve(block, *rest))
    return blocks


def stop_at(job, where):
    events = run(job)
    next(
        event
        for event in events
        if where in (getattr(event, "detail", ""), f"{event.type} {getattr(event, 'block', '')}")
    )
    events.close()


@pytest.mark.parametrize(
    ("settings", "where"),
    [
        pytest.param({"method": "awq"}, "block 0", id="awq"),
        pytest.param({"method": "rtn"}, "block 1", id="rtn", marks=pytest.mark.slow),
        pytest.param({"method": "best"}, "block 1", id="best", marks=pytest.mark.slow),
        pytest.param({"format": "exl2", "group_size": "auto"}, "block 0", id="exl2", marks=pytest.mark.slow),
        pytest.param(
            {"format": "exl2", "group_size": "auto"}, "back through block 2", id="measuring", marks=pytest.mark.slow
        ),
    ],
)
def test_each_file_damaged_in_turn_ends_in_the_same_bytes_or_is_named(tmp_path, settings, where):
    settings, chance = TINY | settings, random.Random(0)
    run_small(MODEL, tmp_path / "whole" / "out", **settings)
    stop_at(small_job(MODEL, tmp_path / "out", **settings), where)
    work = tmp_path / "out.work"
    names = sorted(path.relative_to(work).as_posix() for path in work.rglob("*") if path.is_file())
    trusted = json.loads((work / "progress.json").read_text())["digests"]
    assert len(trusted) >= 3
    for number, (name, damage) in enumerate((name, damage) for name in names for damage in (zero, cut, delete)):
        output = tmp_path / str(number) / "out"
        damage(shutil.copytree(work, output.with_name("out.work")) / name, chance)
        try:
            events = run_small(MODEL, output, **settings)
        except Refused as error:
            assert name == "progress.json" and name in str(error)
            events = run_small(MODEL, output, restart=True, **settings)
        assert weight_files(output) == weight_files(tmp_path / "whole" / "out"), (name, damage)
        assert [event.block for event in of_type(events, "block")] == [0, 1, 2]
        if name in trusted:
            (alert,) = findings(events, "work-damaged")
            assert name in alert.message and events.index(alert) < events.index(of_type(events, "layer")[0])
        assert not output.with_name("out.work").exists()


@pytest.mark.parametrize(("pattern", "again"), [("export/*00000*", [0]), ("states-3*", []), ("events-1*", [1])])
def test_only_the_damaged_block_is_solved_again_though_that_is_interrupted_too(tmp_path, solved, pattern, again):
    whole = run_small(MODEL, tmp_path / "whole", **TINY)
    run_until_block(job := small_job(MODEL, tmp_path / "out", **TINY), 2)
    zero(next((tmp_path / "out.work").glob(pattern)), random.Random(0))
    solved.clear()
    run_until_block(job, 1)
    assert of_type(list(run(job)), "layer") == of_type(whole, "layer") and solved == again
    assert weight_files(job.output) == weight_files(tmp_path / "whole")


def test_a_lost_staged_export_is_not_taken_for_a_published_one(tmp_path):
    run_small(MODEL, tmp_path / "out", **TINY)
    run_until_block(job := small_job(MODEL, tmp_path / "out", format="gptq", overwrite=True, **TINY), 2)
    shutil.rmtree(tmp_path / "out.work" / "export")
    with pytest.raises(Refused, match="--overwrite"):
        run_small(MODEL, job.output, format="gptq", **TINY)
    assert findings(list(run(job)), "work-damaged")
    assert json.loads((job.output / "config.json").read_text())["quantization_config"]["quant_method"] == "gptq"


@pytest.mark.parametrize(
    ("nan", "also_wrong", "again"),
    [
        ("model.layers.2.mlp.up_proj.weight", None, [2]),
        ("model.layers.2.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight", [1, 2]),
        ("model.layers.2.mlp.up_proj.weight", "model.embed_tokens.weight", [0, 1, 2]),
        ("model.norm.weight", None, []),
    ],
)
def test_a_new_copy_after_a_nan_goes_on_from_the_last_unchanged_block(tmp_path, solved, nan, also_wrong, again):
    def spoil(tensors):
        tensors[nan].view(-1)[0] = torch.nan
        if also_wrong:
            tensors[also_wrong] *= 2

    run_small(MODEL, tmp_path / "whole", **TINY)
    model = edit_weights(shutil.copytree(MODEL, tmp_path / "model"), spoil)
    with pytest.raises(BadWeights):
        run_small(model, tmp_path / "out", **TINY)
    shutil.copytree(MODEL, model, dirs_exist_ok=True)
    solved.clear()
    assert findings(run_small(model, tmp_path / "out", **TINY), "source-changed") and solved == again
    assert weight_files(tmp_path / "out") == weight_files(tmp_path / "whole")


def test_restart_discards_only_a_run_that_cannot_be_resumed(tmp_path):
    run_until_block(small_job(MODEL, tmp_path / "out", **TINY), 0)
    with pytest.raises(Refused, match="--restart") as refusal:
        run_small(MODEL, tmp_path / "out", seed=1, **TINY)
    assert refusal.value.setting == "restart"
    run_until_block(job := small_job(MODEL, tmp_path / "out", seed=1, restart=True, **TINY), 0)
    events = list(run(job))
    assert of_type(events, "started")[0].resumed_blocks and not findings(events, "restarted")


@pytest.mark.parametrize("other_samples", [False, True])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_work_folder_resumes_and_replaces_a_stored_export(tmp_path, monkeypatch, version, other_samples):
    output = tmp_path / "out"
    work = shutil.copytree(SAMPLES / f"work-folder-{version}" / "work", tmp_path / "out.work")
    (work / "export" / "private.txt").write_text("Version 1 copied such files.")
    output.mkdir()
    (output / "config.json").write_text("{}")
    shutil.copyfile(SAMPLES / f"bitlathe-files-{min(version, 2)}.json", output / LIST_NAME)
    if other_samples:
        calibrate_on(monkeypatch, [[5, 6, 7]])
        monkeypatch.setattr("bitlathe.core.run.resuming.__version__", "99" if version == 3 else "0.1.0")
    kept = weight_files(work / "export")
    run_until_block(job := small_job(MODEL, output, overwrite=True, **TINY), 1)
    events = list(run(job))
    assert of_type(events, "started")[0].resumed_blocks >= 2 and not findings(events, "work-damaged")
    assert [event.tokens for event in of_type(events, "layer")] == [32] * 21
    assert kept.items() <= weight_files(output).items() and not (output / "private.txt").exists()


def measuring_steps(events):
    return [event.detail for event in of_type(events, "phase") if event.name == "measure"]


@pytest.mark.parametrize(
    ("stage", "settings", "stop"),
    [
        ("backward", {"method": "best"}, "back through block 2"),
        ("measuring", {"format": "exl2", "group_size": "auto"}, "weighing block 2"),
    ],
)
def test_a_version_2_run_goes_on_within_its_stage(tmp_path, monkeypatch, stage, settings, stop):
    monkeypatch.setattr("bitlathe.core.run.preparation.fast_dtype", lambda _: torch.float32)  # as the samples
    with monkeypatch.context() as then:  # that release added no starter text
        then.setattr("bitlathe.core.run.texts.general_samples", lambda *_: [])
        whole = run_small(MODEL, tmp_path / "whole" / "out", **TINY | settings)
    work = shutil.copytree(SAMPLES / "work-folder-2" / stage, tmp_path / "out.work")
    (work / "export").mkdir(exist_ok=True)  # git stores no empty folder
    resumed = run_small(MODEL, tmp_path / "out", **TINY | settings)
    steps = measuring_steps(whole)
    assert measuring_steps(resumed) == steps[steps.index(stop) :] and not findings(resumed, "work-damaged")
    estimates = [[event.kl_estimate for event in of_type(events, "layer")] for events in (resumed, whole)]
    assert sum(estimates[0]) == pytest.approx(sum(estimates[1]), rel=0.1) and all(estimates[0])


def test_measuring_again_takes_the_gradients_of_finished_blocks_again(tmp_path):
    """Those were deleted, though the backward pass was recorded as finished."""
    settings = TINY | {"format": "exl2", "group_size": "auto"}
    whole = run_small(MODEL, tmp_path / "whole" / "out", **settings)
    run_until_block(job := small_job(MODEL, tmp_path / "out", **settings), 0)
    (tmp_path / "out.work" / "export" / MEASUREMENTS_NAME).unlink()
    assert measuring_steps(list(run(job))) == measuring_steps(whole)
    assert weight_files(job.output) == weight_files(tmp_path / "whole" / "out")


@pytest.mark.parametrize("name", ["export/model-block-00000.safetensors", "states-1.0-of-1", "events-0.jsonl"])
def test_a_version_1_file_that_is_cut_short_is_made_again(tmp_path, name):
    work = shutil.copytree(OLD / "work", tmp_path / "out.work")
    (work / name).write_bytes((work / name).read_bytes()[:-100])
    events = run_small(MODEL, tmp_path / "out", **TINY)
    assert name in findings(events, "work-damaged")[0].message and len(of_type(events, "layer")) == 21


def test_a_version_1_run_still_refuses_other_calibration_files(tmp_path):
    run_until_block(small_job(MODEL, tmp_path / "out", **TINY), 0)
    progress = tmp_path / "out.work" / "progress.json"
    progress.write_text(json.dumps(json.loads(progress.read_text()) | {"version": 1}))
    with pytest.raises(Refused, match="calibration tokens"):
        run_small(MODEL, tmp_path / "out", **TINY | {"calibration": ()})


def test_a_shard_that_is_damaged_during_the_run_is_not_published(tmp_path):
    events = run(job := small_job(MODEL, tmp_path / "out", **TINY))
    next(event for event in events if event.type == "block")
    shard = tmp_path / "out.work" / "export" / "model-block-00000.safetensors"
    shard.write_bytes((sound := shard.read_bytes())[:-4096] + bytes(4096))
    with pytest.raises(RunFailed, match=shard.name):
        list(events)
    assert not job.output.exists() and findings(list(run(job)), "work-damaged")
    assert (job.output / shard.name).read_bytes() == sound
