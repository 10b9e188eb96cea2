"""Errors refuse a job in every interface, and --allow lets one pass."""

import json
import sys
import warnings

import pytest
from exports import QUICK
from hypothesis import example, given, settings
from hypothesis import strategies as st
from runs import SMALL, all_finite, edit_weights
from tiny import tiny_model

import bitlathe
from bitlathe.app.cli.main import main
from bitlathe.core.engines.registry import ENGINES
from bitlathe.core.finding_kinds import KINDS
from bitlathe.core.formats.registry import FORMATS


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["bitlathe", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, " ".join("".join(capsys.readouterr()).split())

    return run


def codes(result, severity):
    return {finding["code"] for finding in result["findings"] if finding["severity"] == severity}


def test_version(command):
    assert command("--version") == (0, f"bitlathe {bitlathe.__version__}")


def test_the_refusal_names_the_option_that_then_passes(shared_model, tmp_path, command):
    job = ("quantize", shared_model("llama"), "-o", tmp_path / "out", "--method", "rtn", "--no-eval", "--tp", 3)
    status, text = command(*job)
    assert status == 2 and "--allow tp" in text and not list(tmp_path.iterdir())
    status, text = command(*job, "--allow", "tp", "--allow", "low-disk")
    assert status == 0 and "Not expected to load" in text and "Every layer meets" not in text
    status, text = command("check", shared_model("llama"), "--tp", 3, "--allow", "tp")
    assert status == 0 and "It will not load" in text


def test_a_code_that_does_not_arise_changes_nothing(shared_model):
    assert bitlathe.check(shared_model("llama"), allow=["tp", "no-such-code"]) == bitlathe.check(shared_model("llama"))


def test_a_skip_that_would_keep_every_expert_is_refused(shared_model, tmp_path):
    model = shared_model("qwen3_moe")
    answer = bitlathe.check(model, skip="down_proj")
    assert (answer["loads"], answer["refused"], codes(answer, "error")) == (True, True, {"skip-widened"})
    with pytest.raises(bitlathe.Refused, match="--allow skip-widened"):
        bitlathe.quantize(model, tmp_path / "out", skip="down_proj", **QUICK)
    assert not bitlathe.check(model, skip="mlp.experts")["refused"]
    assert not bitlathe.check(shared_model("llama"), skip="q_proj")["refused"]


@settings(max_examples=25)
@given(
    family=st.sampled_from(["llama", "qwen3_moe"]),
    target=st.fixed_dictionaries(
        {"format": st.sampled_from(sorted(set(FORMATS) - {"exl2"})), "fix": st.booleans()},
        optional={
            "engine": st.sampled_from(list(ENGINES)),
            "tp": st.sampled_from([3, 8]),
            "pp": st.just(5),
            "gpu": st.sampled_from(["T4", "sm70"]),
            "gpu_memory": st.just("10MB"),
            "context": st.just(10**7),
            "expert_parallel": st.just(True),
            "skip": st.just("layers.0"),
        },
    ),
)
@example(family="llama", target={"format": "awq", "gpu_memory": "10MB"})
@pytest.mark.slow
def test_with_all_allowed_a_run_finishes_or_is_refused_as_check_says(shared_model, tmp_path_factory, family, target):
    model, output = shared_model(family), tmp_path_factory.mktemp("allowed") / "out"
    try:
        strict, answer = bitlathe.check(model, **target), bitlathe.check(model, allow=list(KINDS), **target)
    except bitlathe.Refused:
        answer = {"refused": True}
    if answer["refused"]:
        with pytest.raises(bitlathe.Refused):
            bitlathe.quantize(model, output, allow=list(KINDS), **QUICK | target)
        return
    result = bitlathe.quantize(model, output, allow=list(KINDS), **QUICK | target)
    assert result["loads"] == answer["loads"] == strict["loads"] and all_finite(output)
    assert codes(strict, "error") <= {finding["code"] for finding in result["findings"] if finding["allowed"]}


def test_a_poor_export_is_kept_but_fails_unless_it_is_allowed(tmp_path, command, short_scoring):
    model = edit_weights(tiny_model(tmp_path / "model", "llama"), lambda tensors: tensors["lm_head.weight"].mul_(400))
    job = ("quantize", model, "--method", "rtn", "--eval")
    status, text = command(*job, "-o", tmp_path / "out")
    assert status == 1 and "--allow poor-quality" in text and "Publish it" not in text
    assert all_finite(tmp_path / "out")
    status, text = command(*job, "-o", tmp_path / "accepted", "--allow", "poor-quality")
    assert status == 0 and "Publish it" in text and "Caution: The export is far from the original" in text
    with pytest.raises(bitlathe.RunFailed, match="poor-quality"):
        bitlathe.quantize(model, tmp_path / "python", method="rtn")


@pytest.mark.parametrize("listens", [False, True])
def test_python_raises_every_warning_and_returns_every_finding(shared_model, tmp_path, listens):
    events = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        listener = events.append if listens else None
        result = bitlathe.quantize(shared_model("llama"), tmp_path / "out", on_event=listener, **SMALL)
    raised = [each for each in caught if each.category is bitlathe.BitlatheWarning]
    assert {each.message.code for each in raised} == codes(result, "warning") >= {"calibration-few-tokens"}
    assert {each.filename for each in raised} == {__file__}
    assert not listens or result["findings"] == [event for event in events if event["type"] == "finding"]
    json.dumps(result)
