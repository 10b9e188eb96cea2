"""One export for a place and a goal, and the candidates of a sweep."""

import os
import sys
from functools import cache
from typing import get_args

import pytest
from real_models import real_model

from bitlathe.core.checkpoint.files.headers import read_header
from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.errors import Refused
from bitlathe.core.findings import errors_among
from bitlathe.core.planning import places
from bitlathe.core.planning.options import setting_words
from bitlathe.core.planning.places import Place, server_cards, this_computer
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.recommendation import Goal, recommend, sweep_candidates
from bitlathe.core.settings import Target

LAPTOP = Place("cpu", 1, "16GB", "ollama")


@cache
def model(name):
    return real_model(name, **{"norm_topk_prob": True} if name == "Qwen3-30B-A3B" else {})


@pytest.mark.parametrize("place", [LAPTOP, server_cards("H100"), server_cards("RTX 4090", 2)])
@pytest.mark.parametrize(("name", "size"), [("SmolLM2-135M", "125MB"), ("Llama-3.1-8B", "6.5GB")])
def test_each_goal_is_met_with_no_warning(name, size, place):
    found = {goal: recommend(model(name), place, goal, size) for goal in get_args(Goal)}
    for each in found.values():
        # Over a job that had chosen something else in every respect.
        earlier = {"format": "fp8", "kv_cache": "fp8", "tp": 8, "gpu": "T4", "context": 9, "method": "best"}
        plan = make_plan(model(name), Target(**earlier | each.settings))
        assert plan.verdict and plan.fit.fits and plan.size_bytes == each.size_bytes
        assert {finding.severity for finding in plan.findings} <= {"info"}
        assert plan.target.tp * plan.target.pp <= place.count and (plan.target.format == "gguf") == (place is LAPTOP)
    sizes = {goal: each.size_bytes for goal, each in found.items()}
    assert sizes["smallest"] <= sizes["balanced"] < sizes["closest"] < 1.4 * model(name).parameters
    assert sizes["balanced"] < sizes["size"] <= Target(size=size).size_bytes
    assert found["fastest"].tokens_per_second >= found["closest"].tokens_per_second
    assert sizes["fastest"] < sizes["closest"] or (name, place.gpu) == (
        "SmolLM2-135M",
        "H100",
    )  # launches take the time


def test_the_usual_export_for_a_computer_is_q4_k_m_unless_it_does_not_fit():
    assert recommend(model("Llama-3.1-8B"), LAPTOP).title == "GGUF Q4_K_M"
    tight = recommend(model("Qwen3-30B-A3B"), Place("cpu", 1, "20GB"))
    assert tight.fits and tight.size_bytes < make_plan(model("Qwen3-30B-A3B"), Target(format="gguf")).size_bytes


def test_what_a_computers_card_cannot_hold_runs_in_its_main_memory():
    place = Place("RTX 4060", 1, None, "llama.cpp", without_card=Place("cpu", 1, "64GB", "llama.cpp"))
    small, large = (recommend(model(name), place) for name in ("Llama-3.1-8B", "Qwen3-30B-A3B"))
    assert (small.settings["gpu"], large.settings["gpu"]) == ("RTX 4060", "cpu") and "main memory" in large.words


def test_what_cannot_be_had_is_said():
    large = recommend(model("Qwen2-72B"), LAPTOP)
    assert (large.fits, large.title) == (False, "GGUF IQ2_XXS") and "too large for this computer" in large.words
    assert "larger than you asked for" in recommend(model("SmolLM2-135M"), LAPTOP, "size", "1MB").words
    with pytest.raises(Refused, match="Gemma 2"):
        recommend(model("Gemma-2-9B"), LAPTOP)
    for size in (None, "large"):
        with pytest.raises(Refused, match="size"):
            recommend(model("SmolLM2-135M"), LAPTOP, "size", size)


@pytest.mark.skipif(sys.platform != "linux", reason="its nvidia-smi is a shell script")
@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("24564, 8.9, NVIDIA GeForce RTX 4090\n" * 2 + "8192, 7.5, NVIDIA T1000", ("RTX 4090", 2, "24564MiB")),
        ("8188, 8.9, NVIDIA GeForce RTX 4070 Laptop GPU", ("sm89", 1, "8188MiB")),
        ("[N/A], 12.1, NVIDIA GB10", ("cpu", 1, "4096MiB")),
    ],
)
def test_this_computer_is_its_largest_cards_or_else_its_memory(tmp_path, monkeypatch, printed, expected):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho '{printed}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(places, "host_memory", lambda: 4 << 30)
    place = this_computer()
    assert (place.gpu, place.count, place.memory) == expected and recommend(model("SmolLM2-135M"), place).fits


@pytest.mark.parametrize("asked", [{}, {"format": "gguf"}, {"engine": "sglang", "gpu": "A100", "tp": 2}])
def test_a_sweep_gets_three_sizes_that_load_on_its_target(asked):
    for name in ("Llama-3.1-8B", *(() if "tp" in asked else ("SmolLM2-135M",))):
        target = Target(**asked)
        candidates = sweep_candidates(model(name), target)
        plans = [make_plan(model(name), target.model_copy(update=each)) for each in candidates]
        assert len(plans) == 3 and plans[0].size_bytes < plans[1].size_bytes < plans[2].size_bytes
        engine = make_plan(model(name), target).engine
        assert all(plan.verdict and not errors_among(plan.findings) and plan.engine is engine for plan in plans)
        assert all("--tp" not in setting_words(each) for each in candidates)


@pytest.mark.parametrize("settings", [{}, {"format": "gguf"}, {"format": "gguf", "allow": ("text-only",)}], ids=str)
def test_the_originals_size_counts_its_tower_wherever_that_goes(shared_model, settings):
    source = Source(shared_model("gemma3"))
    stored = sum(info.nbytes for info in read_header(source.folder / "model.safetensors").values())
    plan = make_plan(source.architecture, Target(**settings), read_header(source.folder / "model.safetensors"))
    assert 2 * source.architecture.parameters < plan.original_bytes == stored
