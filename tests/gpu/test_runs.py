"""Whole runs on tiny models, on a GPU against the CPU."""

import pytest
import torch
from exports import QUICK, divergence, log_probabilities, quantized, random_ids

from bitlathe.core.evaluation.generation_model import Decoder, open_weights
from bitlathe.core.events import Finding
from bitlathe.core.pipeline import run
from bitlathe.core.project.settings import Job

CALIBRATED = {"samples": 16, "seq_len": 128}


def weight_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"method": "rtn"}),
        ("llama", {"method": "awq"}),
        ("gemma2", {"method": "gptq", "format": "gptq"}),
        ("mixtral", {"method": "awq+gptq", "format": "compressed-tensors"}),
        ("deepseek_v3", {"method": "best"}),
        ("mixtral", {"format": "fp8", "activations": "static"}),
    ],
)
def test_a_run_is_as_good_as_the_cpus(gpu, shared_model, tmp_path, family, settings):
    source, ids = shared_model(family), random_ids(8, 128)
    original = log_probabilities(source, ids)

    def attempt(name, device):
        options = QUICK | CALIBRATED | settings | {"device": str(device), "eval": True}
        events = list(run(Job(model=str(source), output=tmp_path / name, **options)))
        assert not [each for each in events if isinstance(each, Finding) and each.code == "kernel-fallback"]
        return divergence(original, log_probabilities(tmp_path / name, ids)), events[-1].scores.kl

    (kl, reported), (cpu_kl, cpu_reported) = attempt("gpu", gpu), attempt("cpu", "cpu")
    assert kl == pytest.approx(cpu_kl, rel=0.25)
    assert reported == pytest.approx(cpu_reported, rel=0.25, abs=0.002)  # a GPU scores in bfloat16


def test_the_same_run_writes_the_same_bytes(gpu, shared_model, tmp_path):
    first, second = (
        quantized(shared_model("mixtral"), tmp_path / name, method="best", device=str(gpu), **CALIBRATED)
        for name in "ab"
    )
    assert weight_files(first) and weight_files(first) == weight_files(second)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_generation_follows_the_decoded_weights(gpu, shared_model, tmp_path, family):
    source, ids = shared_model(family), random_ids(1, 16)
    export = quantized(source, tmp_path / "export")
    decoder = Decoder(open_weights(export), gpu, torch.bfloat16)
    cache, tokens = decoder.new_cache(), ids[0].tolist()
    actual = torch.stack([decoder.next_logits([token], cache) for token in tokens]).float().log_softmax(-1).cpu()
    decoded, original = (log_probabilities(folder, ids)[0] for folder in (export, source))
    assert divergence(decoded, actual) < 0.25 * divergence(decoded, original)
