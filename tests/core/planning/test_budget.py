"""The planner's sizes against exports that the pipeline really wrote."""

import json
from pathlib import Path

import pytest
from exports import quantized
from real_models import real_model
from tiny import tiny_model

from bitlathe.core.checkpoint.files.headers import read_headers
from bitlathe.core.checkpoint.files.locating import read_config
from bitlathe.core.families.describe import describe
from bitlathe.core.planning.estimate import Machine, RunEstimate, estimate_run
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.settings import Job, Target

MISALIGNED = {"intermediate_size": 320, "moe_intermediate_size": 192}


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("llama", {"torch_dtype": "float32"}, {"group_size": 32}),
        ("llama", {"tie_word_embeddings": True}, {"format": "gptq", "bits": 8, "skip": ("layers.0.mlp",)}),
        ("phi3", {}, {"format": "compressed-tensors"}),
        ("qwen", {}, {"format": "fp8-channel"}),
        ("granitemoe", {}, {"format": "fp8"}),
        ("deepseek_v2", MISALIGNED, {"format": "gptq", "group_size": 128, "tp": 2}),
        ("deepseek_v2_lite", MISALIGNED, {"format": "fp8-block", "tp": 2}),
        ("deepseek_v3", MISALIGNED | {"num_nextn_predict_layers": 1}, {"group_size": 128}),
        ("qwen2_vl", {}, {}),
        ("llava", {}, {"format": "fp8"}),
    ],
)
def test_the_size_is_within_a_percent_and_the_config_is_the_one_written(tmp_path, family, sizes, settings):
    source = str(tiny_model(tmp_path / "source", family, **sizes))
    architecture = describe(read_config(source))
    plan = make_plan(architecture, Target(**settings), read_headers(Path(source)))
    export = quantized(source, tmp_path / "export", method="rtn", **settings)
    assert plan.size_bytes == pytest.approx(sum(path.stat().st_size for path in export.glob("*.safetensors")), rel=0.01)
    assert plan.quantization_config == json.loads((export / "config.json").read_text())["quantization_config"]


def test_prediction_layers_are_counted_from_the_config_alone(tmp_path):
    source = str(tiny_model(tmp_path, "deepseek_v3", num_nextn_predict_layers=1))
    architecture = describe(read_config(source))
    blind, seeing = (make_plan(architecture, Target(), each) for each in (None, read_headers(Path(source))))
    assert blind.size_bytes == pytest.approx(seeing.size_bytes, rel=0.002)
    assert blind.quantization_config == seeing.quantization_config


def estimated(blocks=32, **settings):
    plan = make_plan(real_model("Llama-3.1-8B", num_hidden_layers=blocks), Job(model="m", output="o", **settings))
    estimate = estimate_run(plan)
    return estimate.memory_bytes, estimate.disk_bytes - plan.size_bytes


def test_memory_follows_the_block_and_disk_the_samples():
    memory, scratch = estimated(samples=128, seq_len=512)
    assert estimated(2, samples=8, seq_len=512)[0] == memory > estimated(method="rtn")[0]
    assert scratch == 2 * (128 * 512 * 4096 * 2)
    assert estimated(method="rtn")[1] == 0
    best_memory, best_scratch = estimated(samples=128, seq_len=512, method="best")  # which adds 16 samples
    # Each block's input and eight more copies, less the export.
    assert best_scratch + 6e9 > (32 + 8) * (144 * 512 * 4096 * 2) > best_scratch
    assert best_memory > memory


@pytest.mark.parametrize("machine", [Machine(), Machine(64 << 30, 24 << 30)], ids=["cpu", "gpu"])
def test_a_tower_counts_only_where_it_outweighs_a_block(machine):
    plan = make_plan(real_model("Llama-3.1-8B"), Job(model="m", output="o"))
    none, small, large = (estimate_run(plan, machine, tower=size).memory_bytes for size in (0, 10**8, 6 * 10**9))
    assert none == small < 2 * 6 * 10**9 < large


def test_the_memory_of_best_grows_with_the_square_of_the_sample_length():
    """At lengths where attention outweighs the solves."""
    short, long, longer = (estimated(seq_len=length, method="best")[0] for length in (4096, 8192, 16384))
    assert longer - long == pytest.approx(4 * (long - short), rel=0.1) and long > short


def test_the_experts_of_a_large_mixture_are_planned_to_fit_the_card_and_the_host():
    def planned(machine, **settings):
        return estimate_run(make_plan(real_model("DeepSeek-V3"), Job(model="m", output="o", **settings)), machine)

    small, large = planned(Machine(64 << 30, 24 << 30)), planned(Machine(1 << 40, 80 << 30))
    assert small.memory_bytes < 22 << 30 < large.memory_bytes and small.host_memory_bytes < 64 << 30
    assert small.host_memory_bytes < large.host_memory_bytes < 100 << 30
    assert planned(Machine(256 << 30, 80 << 30), workers=8).host_memory_bytes < 256 << 30
    (short,) = small.shortages(24 << 30, 1 << 50, 16 << 30)
    assert short.code == "low-memory" and "the host's memory" in short.message


def test_only_what_is_short_is_warned_of():
    budget = RunEstimate(memory_bytes=2 * 10**9, disk_bytes=5 * 10**9)
    assert not list(budget.shortages(2 * 10**9, 5 * 10**9))
    (short,) = budget.shortages(3 * 10**9, 10**9)
    assert (short.code, short.message) == ("low-disk", "The run needs about 5.00 GB of disk, and 1.00 GB is free.")
