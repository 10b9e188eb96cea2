"""The tuning stage, against autograd and the KL of transformers' whole model."""

import json
import os
import shutil

import in_float32
import pytest
import torch
from exports import divergence, log_probabilities, random_ids, write_decoded
from gguf_models import MODELS
from hypothesis import given
from hypothesis import strategies as st
from runs import findings, of_type, run_small, small_job, weight_files
from safetensors.torch import load_file
from streamed import load_whole
from tiny import tiny_model
from tuning import NARROW, TUNED, plant_fault, tune_on_little

from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.formats.rescaling import with_row_gains
from bitlathe.core.formats.weights import IntWeight
from bitlathe.core.methods.tuning import Descent
from bitlathe.core.planning.duration import run_seconds
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.tuning import TOKENS, tuned_modules
from bitlathe.core.project.output import work_folder
from bitlathe.core.report.pace import share_done
from bitlathe.core.report.summary import RunSummary
from bitlathe.core.run.pipeline import run
from bitlathe.core.run.stages.tune import TuneStage
from bitlathe.core.run.texts import read_texts
from bitlathe.core.run.tuning.gradients import GainGradients
from bitlathe.core.run.tuning.passes import Passes
from bitlathe.core.run.tuning.record import TuningRecord
from bitlathe.kernels.rounding import storable

pytestmark = pytest.mark.usefixtures("short_scoring")
TABLES = "lm_head", "embed_tokens"  # tuning does not see their rounding


@pytest.fixture(scope="module", autouse=True)
def little_text():
    with pytest.MonkeyPatch.context() as patch:
        tune_on_little(patch)
        yield


def run_until(job, detail):
    events = run(job)
    next(event for event in events if event.type == "phase" and event.detail.startswith(detail))
    events.close()


class Solved:
    """A run that was stopped just before tuning, and what it comes to with and without that."""

    def __init__(self, folder, model, **settings):
        self.folder, self.model, self.settings = folder, model, TUNED | settings
        with pytest.MonkeyPatch.context() as patch:
            plant_fault(patch)
            run_until(small_job(model, folder / "solved", **self.settings), "the original's")
        list(run(self.job(folder / "plain", tune="never")))
        self.events = list(run(self.job(folder / "tuned")))

    def job(self, output, **settings):
        shutil.copytree(work_folder(self.folder / "solved"), work_folder(output))
        return small_job(self.model, output, **self.settings | settings)


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    return Solved(folder, tiny_model(folder / "model", "qwen2", **NARROW))


def test_the_tuned_export_is_closer_in_transformers_and_only_its_floats_differ(solved):
    folders = solved.model, solved.folder / "plain", solved.folder / "tuned"
    original, plain, tuned = (log_probabilities(each, random_ids()) for each in folders)
    assert findings(solved.events, "tuned") and divergence(original, tuned) < 0.9 * divergence(original, plain)
    before, after = (load_file(each / "model-block-00001.safetensors") for each in folders[1:])
    assert {name: (each.dtype, each.shape) for name, each in before.items()} == {
        name: (each.dtype, each.shape) for name, each in after.items()
    }
    changed = {name.rpartition(".")[2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"scales", "weight"}
    assert all(torch.equal(each, each.bfloat16().half()) for name, each in after.items() if name.endswith("scales"))


def test_progress_only_rises_through_tuning(solved):
    summary, shares = RunSummary(), []
    for event in solved.events:
        summary.add(event)
        if event.type == "phase" and event.name == "tune":
            shares.append(share_done(summary))
    assert shares == sorted(shares) and shares[0] < shares[-1] < 1


def test_a_step_that_does_harm_changes_no_byte(solved, tmp_path, monkeypatch):
    real = Descent.direction
    monkeypatch.setattr(Descent, "direction", lambda *arguments: -real(*arguments))
    events = list(run(solved.job(tmp_path / "out")))
    assert "did not lower" in findings(events, "not-tuned")[0].message
    assert not any("step 8" in event.detail for event in of_type(events, "phase"))
    assert weight_files(tmp_path / "out") == weight_files(solved.folder / "plain")


def test_a_run_that_is_stopped_again_and_again_ends_in_the_same_bytes(solved, tmp_path, monkeypatch):
    job = solved.job(tmp_path / "out")
    for detail in ("step 2", "step 7", "storing the tuned block 1"):
        run_until(job, detail)

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # the new shard is recorded, but not moved
        patch.setattr("bitlathe.core.project.workfolder.WorkFolder._move_in", die)
        list(run(job))
    events = list(run(job.model_copy(update={"tune": "never"})))  # half of the blocks must not stay as they were
    assert not findings(events, "work-damaged") and findings(events, "tuned") == findings(solved.events, "tuned")
    assert weight_files(tmp_path / "out") == weight_files(solved.folder / "tuned")


@pytest.mark.parametrize(("detail", "solves"), [("step 2", False), ("storing the tuned block 2", True)])
@pytest.mark.slow
def test_a_damaged_record_is_made_again_and_no_block_is_tuned_twice(solved, tmp_path, monkeypatch, detail, solves):
    job = solved.job(tmp_path / "out")
    run_until(job, detail)
    (record,) = (work_folder(job.output) / "tuning").glob("record-*")
    os.truncate(record, 100)
    plant_fault(monkeypatch)
    events = list(run(job))
    assert findings(events, "work-damaged") and (of_type(events, "started")[0].resumed_blocks == 0) == solves
    assert weight_files(tmp_path / "out") == weight_files(solved.folder / "tuned")


@pytest.mark.parametrize(
    "family", ["qwen2", *(pytest.param(each, marks=pytest.mark.slow) for each in ("mixtral", "gemma2"))]
)
@in_float32.passes()
def test_the_gains_gradients_are_those_of_autograd(tmp_path, monkeypatch, family):
    real, seen = Passes.gradients, []

    def first_step(self, name, samples, *rest):
        seen.extend([self._prepared.plan, samples, (yield from real(self, name, samples, *rest))])
        raise KeyboardInterrupt

    case = Solved(tmp_path, tiny_model(tmp_path / "model", family, **NARROW))
    monkeypatch.setattr(Passes, "gradients", first_step)
    with pytest.raises(KeyboardInterrupt):
        list(run(case.job(tmp_path / "out")))
    plan, samples, (sums, _) = seen
    original, model = load_whole(case.model), load_whole(write_decoded(case.folder / "plain", tmp_path / "decoded"))
    model.requires_grad_()
    for ids in (torch.tensor([sample.ids]) for sample in samples):
        wanted = original(ids).logits.softmax(-1)
        (-wanted * model(ids).logits.log_softmax(-1)).sum().backward()
    expected = []
    for index, layer in enumerate(model.model.layers):
        expected += [by_autograd(layer, name, family == "gemma2") for name in tuned_modules(plan, index)]
    for actual, each in zip(sums.split([*map(len, expected)]), expected, strict=True):
        assert (actual - each).norm() <= 0.002 * each.norm()


def by_autograd(layer, name, adds_one):
    name = name.replace("block_sparse_moe", "mlp")
    if ".experts." not in name:
        weight = layer.get_submodule(name).weight
        return (weight.grad * weight).sum(1) if weight.dim() == 2 else weight.grad * (weight + adds_one)
    *_, number, projection = name.split(".")
    stack = layer.mlp.experts.down_proj if projection == "w2" else layer.mlp.experts.gate_up_proj
    rows = (stack.grad * stack)[int(number)].sum(1)
    return rows if projection == "w2" else rows.chunk(2)[projection == "w3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoe", {"format": "gguf", "quant": "IQ2_M", "skip": TABLES, "tune": "auto"}),
        ("deepseek_v2", {"format": "gguf", "quant": "Q2_K", "skip": TABLES, "tune": "auto"}),
        ("qwen3.5", {"format": "gguf", "quant": "Q4_0", "skip": TABLES, "allow": ("text-only",)}),
        ("phi3", {"format": "exl2", "bits": 3, "head_bits": 8, "compare_mixes": False, "tune": "auto"}),
        ("mixtral", {"format": "nvfp4"}),
        ("llama", {"format": "compressed-tensors", "zero_points": True}),
    ],
    ids=str,
)
def test_the_export_has_the_kl_that_tuning_found(tmp_path, monkeypatch, family, settings):
    """The scorer reads the finished files by code of its own, and rounds activations as a server does."""
    sizes = {} if settings["format"] == "gguf" else NARROW  # its blocks span 256 columns
    folder = tmp_path / "model"
    model = MODELS[family](folder) if family == "qwen3.5" else tiny_model(folder, family, **sizes)
    real, found = TuningRecord.write, []
    monkeypatch.setattr(TuningRecord, "write", lambda self, *rest: found.append(self.figures) or real(self, *rest))

    def score_held_out(self, state, made=TuneStage.__init__):
        made(self, state)
        state.prepared.texts.scoring[0].samples[:] = self._parts["held-out"]

    monkeypatch.setattr(TuneStage, "__init__", score_held_out)
    plant_fault(monkeypatch)
    events = run_small(model, tmp_path / "out", eval=True, **TUNED | settings)
    assert findings(events, "tuned") and events[-1].scores.kl == pytest.approx(found[-1].kl, rel=0.1)


@pytest.mark.slow
def test_two_workers_go_on_from_one_and_tune_as_well(tmp_path, monkeypatch):
    """The other worker is a process of its own, so the run is large enough to be tuned with no patch."""
    monkeypatch.setattr("bitlathe.core.planning.tuning.TOKENS", TOKENS)
    model, settings = tiny_model(tmp_path / "model", "llama", **NARROW), {"samples": 24, "seq_len": 256}
    case = Solved(tmp_path, model, **settings)
    events = list(run(case.job(tmp_path / "two", workers=2)))
    folders = model, tmp_path / "tuned", tmp_path / "two"
    original, one, two = (log_probabilities(each, random_ids()) for each in folders)
    assert findings(events, "tuned") and divergence(original, two) == pytest.approx(divergence(original, one), rel=0.02)


def test_at_4_bits_a_run_says_that_it_is_not_tuned(solved, tmp_path):
    events = list(run(solved.job(tmp_path / "out", tune="auto")))
    assert "--tune always" in findings(events, "not-tuned")[0].message
    assert "tune" not in {event.name for event in of_type(events, "phase")}
    assert weight_files(tmp_path / "out") == weight_files(solved.folder / "plain")


@pytest.mark.parametrize(
    ("settings", "tunes"),
    [
        ({"format": "gguf", "quant": "Q2_K", "tune": "auto"}, True),
        ({"format": "gguf", "quant": "Q2_K", "tune": "never"}, False),
        ({"format": "gguf", "quant": "Q4_K_M", "tune": "auto"}, False),
        ({"format": "awq"}, True),
        ({"format": "int8"}, False),
    ],
    ids=str,
)
def test_the_plan_counts_tunings_time_only_where_it_runs(shared_model, tmp_path, settings, tunes):
    model = Source(shared_model("llama")).architecture
    jobs = [small_job("any", tmp_path, **TUNED | settings | changes) for changes in ({}, {"tune": "never"})]
    asked, never = (run_seconds(make_plan(model, job), job, 1e9, on_gpu=False) for job in jobs)
    assert (asked > never) == tunes


@pytest.mark.slow
def test_a_derived_family_with_no_gradients_is_exported_untuned(today_model, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("derivative is not implemented")

    monkeypatch.setattr(GainGradients, "run", fail)
    events = run_small(today_model("olmo2"), tmp_path / "out", **TUNED)
    assert "no gradients" in findings(events, "not-tuned")[0].message and events[-1].type == "finished"


@pytest.mark.parametrize("own_rows", [0, 170])
def test_tuning_reads_no_text_that_is_solved_or_scored_on(solved, tmp_path, own_rows):
    words = [" ".join(f"w{row % 160}x{place}" for place in range(14)) for row in range(own_rows)]  # some come twice
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in words))
    data = (str(tmp_path / "rows.jsonl"),) if own_rows else ()
    for eval_data in {(), data}:
        job = small_job(solved.model, tmp_path / "out", calibration=data, eval=True, eval_data=eval_data, **TUNED)
        texts, _ = read_texts(job, Source(solved.model).architecture, solved.model, None)
        others = [*texts.samples, *texts.held_out, *(sample for text in texts.scoring for sample in text.samples)]
        seen = {tuple(each.ids[start : start + 40]) for each in others for start in range(len(each) - 39)}
        assert len(texts.tuning) >= 16 and not seen & {tuple(sample.ids[1:41]) for sample in texts.tuning}


@given(st.floats(-30, 16), st.floats(-0.1, 0.1), st.integers(0, 99))
def test_rescaled_scales_can_be_stored_and_keep_a_rows_mean(exponent, logarithm, seed):
    noise = torch.rand(4, 64, generator=torch.Generator().manual_seed(seed))
    scales = storable((2.0**exponent * (noise + 1) / 2 * (noise - 0.3).sign()).clamp(-65280, 65280))
    weight = IntWeight(torch.zeros(4, 64, dtype=torch.uint8), scales, torch.zeros(4, 64, dtype=torch.uint8), 4)
    gains = torch.tensor([0, logarithm, logarithm / 100, -logarithm]).exp()
    found = with_row_gains(weight, gains).scales
    assert torch.equal(found[0], scales[0]) and torch.equal(found, found.bfloat16().half().float())
    assert found.isfinite().all() and torch.equal(found.sign(), scales.sign())
    if -13 < exponent < 15:
        assert ((found / scales).mean(1) - gains).abs().max() < 1e-3
