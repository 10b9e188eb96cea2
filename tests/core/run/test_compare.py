"""Mixes of precisions are compared on held-out text, and each layer is weighed among its quantized neighbours."""

import shutil
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import in_float32
import pytest
import torch
from runs import edit_weights, findings, of_type, small_job, weight_files
from simulated_gpu import simulated_gpu
from tiny import tiny_model
from transformers import AutoModelForCausalLM

from bitlathe.core.network.sample import Sample
from bitlathe.core.planning.measurements import MEASUREMENTS_NAME, read_measurements
from bitlathe.core.planning.mixes import Comparison
from bitlathe.core.project.output import work_folder
from bitlathe.core.project.workfolder import comparison_path
from bitlathe.core.run import trial_measuring
from bitlathe.core.run.block.solve import solve
from bitlathe.core.run.mixes.errors import StoredErrors
from bitlathe.core.run.mixes.samples import split_samples
from bitlathe.core.run.pipeline import run
from bitlathe.core.run.stages import compare
from bitlathe.core.run.trial import try_block

EXL2 = {"format": "exl2", "bits": 3.3, "head_bits": 16}
NARROW = {"hidden_size": 128, "intermediate_size": 64, "num_local_experts": 2, "num_experts_per_tok": 2}


@pytest.fixture(scope="module", autouse=True)
def few_tokens_in_float32():
    with pytest.MonkeyPatch.context() as patch, in_float32.passes():
        patch.setattr("bitlathe.core.run.mixes.samples.COMPARED_TOKENS", 0)
        yield


def finished(job, on_event=lambda _: None):
    """The events, and the comparison as the work folder held it."""
    events, comparison = [], None
    for event in run(job):
        events.append(event)
        on_event(event)
        path = comparison_path(work_folder(job.output))
        if findings([event], "allocated") and path.exists():
            comparison = Comparison.model_validate_json(path.read_bytes())
    return events, comparison


def details(events):
    return [event.detail for event in of_type(events, "phase") if event.name == "measure"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A mixture's run, with its samples and the errors of the mix that it weighed."""
    folder = tmp_path_factory.mktemp("mixes")
    job = small_job(tiny_model(folder / "model", "mixtral", **NARROW), folder / "out", **EXL2)
    errors, parts = {}, []

    def split(samples):
        parts.append(split_samples(samples))
        return parts[-1]

    def note(event):
        if details([event]) == ["back through quantized block 2"]:
            for index in range(2):
                stored = StoredErrors(
                    work_folder(job.output) / "measuring" / f"compare-errors-{index}", torch.device("cpu")
                )
                errors.update({f"model.layers.{index}.{name}.weight": stored.of(name) for name in stored.modules})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare, "split_samples", split)
        events, comparison = finished(job, note)
    return SimpleNamespace(job=job, events=events, comparison=comparison, errors=errors, parts=parts[0])


def test_the_kl_and_its_shares_are_those_that_transformers_gives(first, tmp_path):
    def add_errors(tensors):
        tensors.update({name: tensors[name].float() + error for name, error in first.errors.items()})

    moved = edit_weights(shutil.copytree(first.job.model, tmp_path / "moved"), add_errors)
    original, model = (AutoModelForCausalLM.from_pretrained(at, dtype=torch.float32) for at in (first.job.model, moved))

    def kl(samples):
        ids = torch.tensor([sample.ids for sample in samples])
        wanted = original(ids).logits.log_softmax(-1).detach()
        return (wanted.exp() * (wanted - model(ids).logits.log_softmax(-1))).sum(-1).mean()

    assert first.comparison.kl["alone"] == pytest.approx(kl(first.parts.judging).item(), rel=0.02)
    total = kl(first.parts.weighing)
    total.backward()
    for index, shares in first.comparison.shares.items():
        before = dict(original.model.layers[index].named_parameters())
        terms = {
            name: each.grad * (each - before[name]) / 2 for name, each in model.model.layers[index].named_parameters()
        }
        gate, up = terms["mlp.experts.gate_up_proj"].chunk(2, 1)
        expected = {name: terms[f"self_attn.{name}.weight"] for name in ("q_proj", "k_proj", "v_proj", "o_proj")}
        expected |= {"w1": gate, "w3": up, "w2": terms["mlp.experts.down_proj"]}
        found = {name.rpartition(".")[2]: share.kl for name, share in shares.items()}
        sums = {name: each.sum().item() for name, each in expected.items()}
        assert found == pytest.approx(sums, abs=0.002 * total.item())
    every = [share.kl for shares in first.comparison.shares.values() for share in shares.values()]
    assert len(every) == 14 and sum(every) == pytest.approx(total.item(), rel=0.15)


def test_the_run_says_which_mix_it_took(first):
    kl = first.comparison.kl
    assert len(kl) == 3 and min(kl.values()) < kl["even"]
    assert f"KL was {min(kl.values()):.3g} with bits by" in findings(first.events, "allocated")[0].message
    phases = [event for event in of_type(first.events, "phase") if event.name == "measure"]
    assert [event.done for event in phases] == list(range(phases[0].total))


def test_misleading_measurements_do_not_reach_the_export(first, tmp_path):
    wrong = read_measurements(first.job.output)
    for estimate in wrong.blocks[0].values():
        estimate.kl = tuple(1e-6 * kl for kl in estimate.kl)
    (tmp_path / MEASUREMENTS_NAME).write_text(wrong.as_json())
    job = partial(small_job, first.job.model, measurements=tmp_path / MEASUREMENTS_NAME, **EXL2)

    def bits_of_first_block(events):
        return max(layer.bits for layer in of_type(events, "layer") if layer.block == 0)

    events, comparison = finished(job(tmp_path / "compared"))
    assert comparison.best != "alone" and comparison.kl["alone"] > 1.25 * comparison.kl["even"]
    trusting, comparison = finished(job(tmp_path / "trusting", compare_mixes=False))
    assert comparison is None and bits_of_first_block(trusting) < bits_of_first_block(events) - 0.5


def test_a_run_that_is_stopped_in_each_pass_or_damaged_gives_the_same_bytes(first, tmp_path):
    job = small_job(first.job.model, tmp_path / "out", measurements=first.job.output, **EXL2)

    def run_to(detail):
        events, seen = run(job), []
        for event in events:
            seen += details([event])
            if seen[-1:] == [detail] and len(seen) > 1:
                events.close()
                return seen
        raise AssertionError(seen)

    run_to("trying mixes on block 2")
    (work_folder(job.output) / "measuring" / "compare-errors-0").write_bytes(b"damaged")
    assert run_to("trying mixes on block 2")[0] == "trying mixes on block 1"
    assert run_to("back through quantized block 1")[0] == "trying mixes on block 2"
    assert run_to("trying mixes on block 2")[0] == "back through quantized block 1"
    events, comparison = finished(job)
    assert details(events) == ["trying mixes on block 2"] and comparison == first.comparison
    assert weight_files(job.output) == weight_files(first.job.output)


def test_a_trial_block_times_the_comparison_and_reports_none_of_its_layers(first, tmp_path, monkeypatch):
    def slow_solve(*arguments):
        yield from solve(*arguments)
        clock[0] += 1000

    clock = [0]
    monkeypatch.setattr(trial_measuring, "solve", slow_solve)
    monkeypatch.setattr(trial_measuring, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    events = list(try_block(small_job(first.job.model, tmp_path / "out", measurements=first.job.output, **EXL2)))
    assert 6000 < of_type(events, "block")[0].eta_seconds < 7000  # three solves of two blocks
    assert len(of_type(events, "layer")) == len(of_type(first.events, "layer")) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v2", {"format": "gguf", "size": "1.2MB", "method": "best"}),
        ("mixtral", {"format": "compressed-tensors", "size": "1.5MB", "method": "rtn", "device": "cuda:1"}),
    ],
)
def test_other_formats_are_compared_within_their_size(shared_model, tmp_path, family, settings):
    job = small_job(shared_model(family), tmp_path / "out", samples=4, seq_len=48, **settings)
    with simulated_gpu() if "device" in settings else nullcontext():
        _, comparison = finished(job)
    assert comparison.kl["alone"] != comparison.kl["even"] and all(comparison.shares.values())
    files = [*job.output.glob("*.gguf"), *job.output.glob("*.safetensors")]
    assert 0.9 * job.size_bytes < sum(file.stat().st_size for file in files) <= job.size_bytes


@pytest.mark.parametrize("count", [4, 9, 40, 300])
def test_no_sample_is_in_two_parts(count):
    samples = [Sample([number] * (900 - number), "made-up" if number % 9 == 8 else "text") for number in range(count)]
    parts = split_samples([*samples, Sample([999], "first-token")])
    numbers = [sample.ids[0] for part in parts for sample in part]
    assert len(numbers) == len(set(numbers)) and parts.solving[-1].ids == [999]
    assert all(part and sum(map(len, part)) <= 8192 + 513 for part in parts)
    assert {sample.kind for sample in parts.weighing + parts.judging} == {"text"}
