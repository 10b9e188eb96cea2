"""The tuning stage on a GPU, against the CPU."""

import pytest
from runs import findings, run_small
from tiny import tiny_model
from tuning import NARROW, TUNED, plant_fault, tune_on_little


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        ({"num_hidden_layers": 1}, {"format": "gguf", "quant": "Q2_K"}),
        pytest.param(NARROW, {"format": "gptq"}, marks=pytest.mark.real_gpu),  # simulating it takes too long
    ],
    ids=["gguf", "gptq"],
)
def test_tuning_gains_as_much_as_on_the_cpu(on_gpu, tmp_path, monkeypatch, sizes, settings):
    tune_on_little(monkeypatch)
    plant_fault(monkeypatch)
    source, settings = tiny_model(tmp_path / "model", "granitemoe", **sizes), TUNED | settings | {"eval": True}
    with on_gpu() as card:
        events = run_small(source, tmp_path / "gpu", device=str(card.device), **settings)
    on_cpu = run_small(source, tmp_path / "cpu", **settings)
    assert findings(events, "tuned") and events[-1].scores.kl == pytest.approx(on_cpu[-1].scores.kl, rel=0.25)
