"""Write resources/losses.json: the KL of each kind of numbers beside 4-bit AWQ's. See docs/fit.md.

python tests/benchmarks/losses.py                                      # NVFP4, and GGUF's types beside Q4_0
python tests/benchmarks/losses.py CALIBRATION.txt SCORING.txt FOLDER   # and measure all the others
"""

import json
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import bitlathe
from bitlathe.core.formats.gguf import scheme_for
from bitlathe.core.formats.gguf.types import TYPES
from bitlathe.core.methods.quantizers.registry import quantizer_for
from bitlathe.core.methods.solver import searched

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "peers" / "results.json"
LOSSES = HERE.parents[1] / "resources" / "losses.json"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCORED_CHARACTERS = 28_000  # about twelve windows of 512 tokens
MEASURED = {
    "awq": {"group_size": 64},
    "group 32": {"group_size": 32},
    "symmetric": {"format": "compressed-tensors", "group_size": 64},
    "8 bit": {"format": "compressed-tensors", "group_size": 64, "bits": 8},
    "8 bit, fp8 cache": {"format": "compressed-tensors", "group_size": 64, "bits": 8, "kv_cache": "fp8"},
    "int8": {"format": "int8"},
    "fp8": {"format": "fp8-channel"},
    "Q4_0": {"format": "gguf", "quant": "Q4_0"},
}
BENCHMARKED = {  # the tool and the group size of each one's row
    "awq": ("bitlathe awq+gptq", 64),
    "nvfp4": ("bitlathe awq+gptq, nvfp4 format", 16),
    "nvfp4, weights alone": ("bitlathe awq+gptq, nvfp4-a16 format", 16),
}


def benchmarked():
    kl = {}
    for row in json.loads(RESULTS.read_text())["rows"]:
        if row["setting"]["model"] == MODEL:
            kl[row["tool"], row["setting"]["group_size"]] = row.get("kl")
    return {name: kl[row] for name, row in BENCHMARKED.items()}


def measured(calibration, scoring, folder):
    """The figures so far lie in `folder`, so that a second call measures only those that are missing."""
    record, text = Path(folder, "kl.json"), Path(folder, "scoring.txt")
    record.parent.mkdir(parents=True, exist_ok=True)
    text.write_text(Path(scoring).read_text("utf-8")[:SCORED_CHARACTERS], "utf-8")

    def kl(export):
        return bitlathe.evaluate(export, MODEL, text=text)["kl"]

    found = json.loads(record.read_text()) if record.exists() else {}
    for name, settings in MEASURED.items():
        if name in found:
            continue
        export = Path(folder, name)
        data = {"calibration": [calibration], "samples": 16, "seq_len": 512, "shuffle": False}
        bitlathe.quantize(MODEL, export, eval=False, overwrite=True, **data, **settings)
        found[name] = kl(export)
        if name == "fp8":
            config = json.loads((export / "config.json").read_text())
            config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
            (export / "config.json").write_text(json.dumps(config))
            found["fp8, weights alone"] = kl(export)
        record.write_text(json.dumps(found))
    return found


def of_block_types(q4_0):
    """Each of ggml's types, by its squared error beside Q4_0's, to which a small KL is proportional.

    Whole runs cannot tell them: of this model's rows, only down_proj's hold blocks of 256.
    """
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as file:
        weight = torch.stack([file.get_tensor(f"model.layers.{i}.mlp.down_proj.weight") for i in (5, 15, 25)]).float()
    errors = {}
    for name in TYPES:
        quantizer = quantizer_for(scheme_for(name)).for_weights([[weight]])
        rounded = searched(weight, torch.ones_like(weight[:, 0]), quantizer)
        errors[name] = (rounded.dequantize() - weight).square().sum().item()
    return {name: float(f"{q4_0 * error / errors['Q4_0']:.3g}") for name, error in errors.items()}


def beside_awq(kl):
    return {name: float(f"{value / kl['awq']:.3g}") for name, value in kl.items()}


def main(*arguments):
    losses = json.loads(LOSSES.read_text()) | beside_awq(benchmarked())
    if arguments:
        losses |= beside_awq(measured(*arguments))
    losses |= of_block_types(losses["Q4_0"])
    LOSSES.write_text(json.dumps(losses, indent=1) + "\n")
    print(LOSSES.read_text(), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
