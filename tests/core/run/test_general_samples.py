"""`best` adds starter text to the user's own."""

import pytest
import torch
from runs import of_type, run_small, small_job
from task_rows import jsonl

from bitlathe.core.checkpoint.files.locating import completed
from bitlathe.core.network.sample import Sample
from bitlathe.core.run.block.token_weights import TokenWeights
from bitlathe.core.run.preparation import prepare
from bitlathe.core.run.stages.measured_samples import backward_samples


def own_rows(folder, count):
    rows = [{"text": " ".join(f"Lot {row} holds {row * crate} crates." for crate in range(30))} for row in range(count)]
    return (str(jsonl(folder / "rows.jsonl", rows)),)


def tokens_of(samples, kind):
    return sum(len(sample) for sample in samples if sample.kind == kind)


@pytest.mark.parametrize(
    ("method", "starter", "general", "made_up"),
    [("best", (), 6 * 64, 0), ("best", ("starter",), 0, 64), ("awq+gptq", (), 0, 0)],
)
def test_only_a_refit_on_the_users_data_alone_gets_them(shared_model, tmp_path, method, starter, general, made_up):
    job = small_job(
        shared_model("llama"), tmp_path / "out", method=method, calibration=own_rows(tmp_path, 20) + starter
    )
    prepared = completed(prepare(job))
    assert [tokens_of(prepared.samples, kind) for kind in ("text", "general", "made-up")] == [8 * 64, general, made_up]
    assert not tokens_of(backward_samples(prepared), "general")


def test_every_layer_is_solved_on_them(shared_model, tmp_path):
    events = run_small(shared_model("llama"), tmp_path / "out", method="best", calibration=own_rows(tmp_path, 20))
    assert {each.tokens for each in of_type(events, "layer")} == {14 * 64}


def test_tuning_still_gets_text_that_the_solve_has_not_seen(shared_model, tmp_path):
    data = {"calibration": own_rows(tmp_path, 30), "samples": 5000, "seq_len": 64}
    texts = completed(
        prepare(small_job(shared_model("llama"), tmp_path / "out", method="best", tune="always", **data))
    ).texts
    assert tokens_of(texts.samples, "general") and sum(map(len, texts.tuning)) > 12_000
    stretches = {tuple(each.ids[start : start + 40]) for each in texts.samples for start in range(len(each) - 40)}
    assert stretches.isdisjoint(tuple(each.ids[1:41]) for each in texts.tuning)


def test_costs_go_to_the_samples_that_were_measured_wherever_they_lie():
    samples = [Sample([1] * 4, "general"), Sample([1] * 3), Sample([1] * 2, "general"), Sample([1] * 2)]
    weights = TokenWeights.expected(samples).with_costs({"input": torch.tensor([1.0, 1, 1, 1, 6])}, power=1)
    measured = {number: each.tolist() for number, each in weights.measured["input"].items()}
    assert measured == {1: [0.5] * 3, 3: [0.5, 3]}
    assert {number: each.tolist() for number, each in weights.fixed.items()} == {0: [0.5] * 4, 2: [0.5] * 2}
