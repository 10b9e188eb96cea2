"""Every setting says what it means for resuming, and means it."""

import json
from pathlib import Path

import pytest
from adapters import lora, write_adapter

from bitlathe.core.run.preparation import prepare
from bitlathe.core.settings import SETTINGS, Job

BASE = {"samples": 2, "seq_len": 64, "device": "cpu", "eval": False, "format": "fp8", "activations": "static"}
OTHER = {
    "format": {"format": "awq", "activations": "dynamic"},
    "activations": {"activations": "dynamic"},
    "attention_format": {"format": "nvfp4", "activations": "dynamic", "attention_format": "fp8-channel"},
    "zero_points": {"format": "compressed-tensors", "activations": "dynamic", "zero_points": True},
    "kv_cache": {"kv_cache": "fp8"},
    "gpu_memory": {"gpu_memory": "24"},
    "context": {"context": 99},
    "pp": {"pp": 2},
    "samples": {"samples": 3},
    "seq_len": {"seq_len": 65},
    "seed": {"seed": 1},
    "output": {"output": "elsewhere"},
    "device": {"device": "auto"},
    "quant": {"format": "gguf", "quant": "Q4_0", "activations": "dynamic"},
    "workers": {"workers": 2},
    "threads": {"threads": 2},
    "compare_mixes": {"compare_mixes": False},
    "tune": {"tune": "never"},
    "eval": {"eval": True},
    "eval_data": {"eval": True, "eval_data": (str(Path(__file__).parents[3] / "README.md"),)},
    "task": {"eval": True, "task": ("own",)},
    "eval_rows": {"eval_rows": 7},
    "overwrite": {"overwrite": True},
    "restart": {"restart": True},
    "allow": {"allow": ("low-disk",)},
}


def inputs(model, **settings):
    steps = prepare(Job(**{"model": str(model), "output": "out"} | BASE | settings))
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value.fresh_progress().inputs


def test_every_setting_is_classed():
    assert SETTINGS.keys() == Job.model_fields.keys()


def write_task(folder, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setenv("BITLATHE_TASKS", str(folder))
    (folder / "rows.jsonl").write_text('{"q": "Which?", "a": 0}\n')
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "rows.jsonl")}, "test_split": "train"}
    asking = {"output_type": "multiple_choice", "doc_to_text": "q", "doc_to_target": "a", "doc_to_choice": ["x", "y"]}
    (folder / "own.yaml").write_text(json.dumps({"task": "own", "metric_list": [{"metric": "acc"}]} | data | asking))


@pytest.mark.parametrize("name", [name for name, setting in SETTINGS.items() if setting.resume != "derived"])
def test_a_fixed_setting_stops_a_resume_and_a_free_one_does_not(shared_model, tmp_path, monkeypatch, name):
    if name == "task":
        write_task(tmp_path, monkeypatch)
    other = OTHER | {"adapter": {"adapter": str(write_adapter(tmp_path, lora("model.layers.0.self_attn.q_proj")))}}
    before, after = inputs(shared_model("llama")), inputs(shared_model("llama"), **other[name])
    assert before == after if SETTINGS[name].resume == "free" else before.get(name) != after[name]
