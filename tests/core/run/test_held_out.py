"""The errors on held-out samples, and the final check on the user's own rows."""

import json
import random
import statistics

import pytest
import torch
from runs import findings, of_type, run_small, run_until_block, small_job, weight_files
from streamed import load_whole
from tiny import tiny_model

from bitlathe.core.checkpoint.quantized.reader import Export
from bitlathe.core.checkpoint.tokenizer.loading import load_tokenizer
from bitlathe.core.errors import Refused
from bitlathe.core.evaluation.figures import mean
from bitlathe.core.project.output import LOG_NAME, work_folder
from bitlathe.core.run.held_out import WIDE_GAP
from bitlathe.core.run.preparation import prepare

WORDS = ["the", "lathe", "turns", "wood", "and", "a", "chisel", "takes", "one", "thin", "shaving", "from", "it"]


@pytest.fixture(autouse=True)
def short_scoring(monkeypatch):
    monkeypatch.setattr("bitlathe.core.evaluation.windows.SCORING_WINDOWS", 2)


def conversations(count, seed=0):
    order = random.Random(seed)
    return [
        [{"role": role, "content": " ".join(order.choices(WORDS, k=order.randint(4, 12)))} for role in roles]
        for roles in [("user", "assistant")] * count
    ]


def chat_file(path, chats):
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    return str(path)


def prepared(job):
    steps = prepare(job)
    with pytest.raises(StopIteration) as end:
        while True:
            next(steps)
    return end.value.value


def held_out_errors(events):
    return {event.module: (event.held_out_error, event.held_out_rtn_error) for event in of_type(events, "layer")}


def with_weights_of(source, export):
    model = load_whole(source)
    for index, layer in enumerate(model.model.layers):
        layer.load_state_dict(Export(export).block(index))
    return model


def test_held_out_errors_are_those_of_the_exported_weights_in_transformers(shared_model, tmp_path):
    source, data = shared_model("llama"), (chat_file(tmp_path / "a.jsonl", conversations(30)),)
    ours = held_out_errors(run_small(source, tmp_path / "gptq", method="gptq", calibration=data))
    plain = held_out_errors(run_small(source, tmp_path / "rtn", method="rtn", calibration=data))
    texts = prepared(small_job(source, tmp_path / "other", calibration=data)).texts
    model, inputs = load_whole(source), {name: [] for name in ours}
    for name in ours:
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, given, name=name: inputs[name].append(given[0][0])
        )
    for sample in texts.held_out:
        model(torch.tensor([sample.ids]))
    for name, errors in ours.items():
        rows, weight = torch.cat(inputs[name]), model.get_submodule(name).weight
        for folder, error in zip(("gptq", "rtn"), errors, strict=True):
            lost = rows @ (Export(tmp_path / folder).decoded(name) - weight).T
            assert error == pytest.approx((lost.square().sum() / (rows @ weight.T).square().sum()).item(), rel=0.03)
        assert plain[name] == pytest.approx((errors[1], errors[1]), rel=0.03)
    assert len(texts.held_out) > 4 and not any(sample in texts.samples for sample in texts.held_out)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_too_little_calibration_looks_worse_held_out_and_raises_one_alert(shared_model, tmp_path, family):
    few, many = (run_small(shared_model(family), tmp_path / str(n), samples=n, method="gptq") for n in (1, 64))

    def typical(events, key):
        return statistics.median(filter(None, (getattr(event, key) for event in of_type(events, "layer"))))

    assert typical(few, "held_out_error") > WIDE_GAP * typical(few, "error")
    assert typical(few, "held_out_error") > 2 * typical(many, "held_out_error")
    assert [each.block for each in findings(few, "calibration-too-small")] == [0]
    assert not findings(many, "calibration-too-small")
    experts = [each.held_out_rtn_error / each.rtn_error for each in of_type(many, "layer") if each.expert is not None]
    assert bool(experts) == (family == "mixtral") and all(0.7 < ratio < 1.4 for ratio in experts)


def test_plain_rounding_is_measured_wherever_there_is_text(shared_model, tmp_path):
    def errors(name, **settings):
        events = run_small(shared_model("llama"), tmp_path / name, method="rtn", **settings)
        return {error is not None for error, _ in held_out_errors(events).values()}, events

    assert errors("none")[0] == {False} and errors("scored", eval=True)[0] == {True}
    measured, events = errors("missing", calibration=(str(tmp_path / "gone.txt"),), allow=("calibration-unused",))
    assert measured == {True} and "gone.txt" in findings(events, "calibration-unused")[0].message


@pytest.mark.parametrize("harm", ["none", "lost", "zeroed"])
def test_a_resumed_run_measures_as_an_unbroken_one(tmp_path, harm):
    model = tiny_model(tmp_path / "model", "llama", num_hidden_layers=3)
    whole = run_small(model, tmp_path / "whole", samples=1)
    run_until_block(small_job(model, tmp_path / "out", samples=1), 0)
    (saved,) = work_folder(tmp_path / "out").glob("states-1.held-out-*")
    if harm == "lost":
        saved.unlink()
    elif harm == "zeroed":
        saved.write_bytes(bytes(saved.stat().st_size))
    resumed = run_small(model, tmp_path / "out", samples=1)
    assert resumed[[event.type for event in resumed].index("started")].resumed_blocks == 1
    for name, errors in held_out_errors(whole).items():
        assert held_out_errors(resumed)[name] == pytest.approx(errors, rel=0.02 if harm != "none" else 0)
    assert len(findings(resumed, "calibration-too-small")) == 1
    assert weight_files(tmp_path / "out") == weight_files(tmp_path / "whole")


def test_the_users_answers_are_scored_as_transformers_scores_them(shared_model, tmp_path):
    source, chats = shared_model("llama"), conversations(12)
    data = (chat_file(tmp_path / "private.jsonl", chats),)
    finished = run_small(source, tmp_path / "out", eval=True, eval_data=data)[-1]
    general, own = finished.assessments
    assert general.export.kl.value == pytest.approx(finished.scores.kl) and not general.answers_only

    tokenizer, kls, same = load_tokenizer(source), [], []
    models = load_whole(source), with_weights_of(source, tmp_path / "out")
    for asked, answer in chats:
        prompt = tokenizer.apply_chat_template([asked], add_generation_prompt=True, return_dict=False)
        ids = prompt + tokenizer.encode(answer["content"] + "</s>", add_special_tokens=False)
        before, after = (each(torch.tensor([ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for each in models)
        kls.append((before.exp() * (before - after)).sum(-1))
        same.append(before.argmax(-1) == after.argmax(-1))
    assert (own.text, own.answers_only, own.samples, own.tokens) == ("eval-data", True, 12, len(torch.cat(kls)))
    assert own.export.kl.value == pytest.approx(torch.cat(kls).mean().item(), rel=0.01)
    assert own.export.top1.value == pytest.approx(torch.cat(same).float().mean().item(), abs=0.01)
    assert own.kl_saved.value == pytest.approx(own.rounded.kl.value - own.export.kl.value)

    worst = own.passages[0]
    most = max(each[start : start + 24].sum().item() for each in kls for start in range(len(each)))
    assert sum(token.kl for token in worst.tokens) == pytest.approx(most, rel=0.02)
    spelled = "".join(token.text for token in worst.tokens)
    assert any(spelled in answer["content"] + "</s>" for _, answer in chats)
    published = json.loads((tmp_path / "out" / LOG_NAME).read_text().splitlines()[-1])["assessments"]
    assert [bool(each["passages"]) for each in published] == [True, False]
    assert str(tmp_path) not in (tmp_path / "out" / LOG_NAME).read_text()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"format": "awq", "tp": 2}),
        ("deepseek_v2", {"format": "compressed-tensors", "head_bits": 4}),
        ("qwen3", {"format": "int8", "kv_cache": "fp8"}),
        ("llama", {"format": "nvfp4"}),
    ],
    ids=str,
)
def test_plain_roundings_figures_are_those_of_a_run_that_rounds_plainly(shared_model, tmp_path, family, settings):
    ours, plain = (
        run_small(shared_model(family), tmp_path / method, method=method, eval=True, **settings)[-1].assessments[0]
        for method in ("gptq", "rtn")
    )
    assert ours.rounded.kl.value == pytest.approx(plain.export.kl.value, rel=0.05)
    assert plain.rounded is None and plain.kl_saved is None


def test_rows_that_calibration_used_are_never_scored(shared_model, tmp_path):
    chats = conversations(11)
    data = (chat_file(tmp_path / "a.jsonl", chats),)

    def texts(**settings):
        found = prepared(small_job(shared_model("llama"), tmp_path / "out", eval=True, calibration=data, **settings))
        said = [each.message for each in found.findings if each.code == "eval-data-unscored"]
        return [(text.kind, len(text.samples)) for text in found.texts.scoring[1:]], said

    assert texts() == ([("unused-rows", 3)], [])
    assert texts(samples=11) == (
        [],
        ["Calibration used all of your data, so the export is scored on general text alone."],
    )
    scored, (said,) = texts(eval_data=data)
    assert scored == [("eval-data", 3)] and ": 8 of" in said
    with pytest.raises(Refused, match="also among the calibration samples"):
        texts(eval_data=data, samples=11)


@pytest.mark.parametrize(
    ("content", "settings", "words"),
    [("{torn", {}, "line 1"), ("\n", {}, "no text"), ('{"text": "a b"}', {"eval": False}, "only one of them")],
)
def test_unusable_eval_data_is_refused_before_any_work(shared_model, tmp_path, content, settings, words):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(Refused, match=words) as refusal:
        run_small(
            shared_model("llama"), tmp_path / "out", eval_data=(str(tmp_path / "a.jsonl"),), **{"eval": True} | settings
        )
    assert refusal.value.setting == "eval_data" and not work_folder(tmp_path / "out").exists()


@pytest.mark.parametrize("rows", [3, 16])
def test_a_margin_holds_the_true_mean_19_times_in_20(rows):
    chance = torch.Generator().manual_seed(0)

    def row():  # its tokens go together
        return torch.randn(1, generator=chance) + torch.randn(
            int(torch.randint(20, 30, (), generator=chance)), generator=chance
        )

    figures = [mean([row() for _ in range(rows)]) for _ in range(1000)]
    assert 0.93 < statistics.fmean(abs(each.value) < each.margin for each in figures) < 0.97
    assert mean([row()]).margin is None
