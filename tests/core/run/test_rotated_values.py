"""Whole runs with and without the rotations of attention's values, scored by transformers on the decoded exports."""

from dataclasses import replace

import pytest
import torch
from exports import log_probabilities, write_decoded
from runs import run_small, weight_files
from served import read_tensors
from streamed import load_whole
from tiny import tiny_model

from bitlathe.core.methods.catalog import METHODS

IDS = torch.randint(4, 512, (16, 64), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("family", "method", "skip"),
    [
        ("qwen2", "awq+gptq", ("mlp",)),  # whose values have a bias
        pytest.param("phi3", "best", ("mlp",), marks=pytest.mark.slow),  # whose values follow queries and keys
    ],
)
def test_they_bring_a_model_closer(tmp_path, monkeypatch, family, method, skip):
    source, kls = tiny_model(tmp_path / "model", family), []
    expected = log_probabilities(source, IDS)
    for name in ("rotated", "plain"):
        run_small(source, tmp_path / name, method=method, samples=32, skip=skip)
        kls.append((expected.exp() * (expected - log_probabilities(tmp_path / name, IDS))).sum(-1).mean())
        monkeypatch.setitem(METHODS, method, replace(METHODS[method], rotation_steps=0))
    assert kls[0] < 0.9 * kls[1]


@pytest.mark.parametrize("method", ["awq+gptq", "best"])
def test_the_caches_scale_covers_the_rotated_values(shared_model, tmp_path, method):
    run_small(shared_model("llama"), tmp_path / "out", method=method, format="compressed-tensors", kv_cache="fp8")
    scales = read_tensors(tmp_path / "out")
    model = load_whole(write_decoded(tmp_path / "out", tmp_path / "decoded"))
    layers = model(IDS, use_cache=True).past_key_values.layers
    for index, layer in enumerate(layers):
        reach = 448 * scales[f"model.layers.{index}.self_attn.v_scale"]
        assert reach / 16 < layer.values.abs().max() < reach


@pytest.mark.parametrize(("format_", "rotates"), [("nvfp4", False), ("nvfp4-a16", True)])
def test_values_that_the_server_rounds_to_4_bits_are_left_alone(shared_model, tmp_path, monkeypatch, format_, rotates):
    run_small(shared_model("llama"), tmp_path / "default", format=format_)
    monkeypatch.setitem(METHODS, "awq+gptq", replace(METHODS["awq+gptq"], rotation_steps=0))
    run_small(shared_model("llama"), tmp_path / "plain", format=format_)
    assert (weight_files(tmp_path / "default") != weight_files(tmp_path / "plain")) == rotates
