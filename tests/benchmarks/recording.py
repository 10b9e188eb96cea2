"""One commit's half of record.py. It uses only the Python interface, so that it runs on any commit's package."""

import hashlib
import json
import os
import sys
import warnings
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import bitlathe

FORMATS = ("awq", "gptq", "compressed-tensors", "fp8", "fp8-channel", "fp8-block", "exl2", "int8", "nvfp4")
ENGINES = (None, "sglang", "vllm-0.10", "vllm-0.5", "autoawq", "exllamav2")
REAL = ("DeepSeek-V2-Lite", "Qwen2-72B", "Mixtral-8x7B", "SmolLM2-135M")
DERIVED = ("qwen3-next", "gemma4-edge")
SMALL = {"samples": 4, "seq_len": 48, "threads": 1, "device": "cpu", "eval": False}
TIMES = {"time", "seconds", "eta_seconds", "check_seconds", "asking_seconds", "memory_bytes"}
RUNS = [
    *(("deepseek_v2", {"method": method}) for method in ("rtn", "awq", "gptq", "awq+gptq", "best")),
    *(("mixtral", {"format": name, "skip": ["layers.0.self_attn"]}) for name in FORMATS),
    *((family, {"method": "awq", "group_size": 64}) for family in ("gemma3", "qwen", "qwen2_moe")),
    ("baichuan", {"method": "awq", "group_size": 64, "engine": "vllm-0.10"}),
    ("llama", {"format": "gptq", "bits": 8, "method": "best", "eval": True}),
    ("llama", {"format": "gptq", "size": "1.4MB"}),
    ("llama", {"format": "fp8-channel", "size": "2MB"}),
    ("llama", {"format": "nvfp4-a16", "method": "best", "attention_format": "fp8-channel"}),
    ("llama", {"format": "compressed-tensors", "head_bits": 8, "kv_cache": "fp8", "zero_points": True}),
    ("phi3", {"format": "exl2", "bits": 3.5, "method": "best", "eval": True}),
    ("gemma2", {"format": "exl2", "head_bits": 16, "method": "awq+gptq"}),
    ("deepseek_v3", {"format": "fp8", "activations": "static", "engine": "vllm-0.10"}),
    ("granitemoe", {"engine": "vllm-0.10", "tp": 2, "group_size": 128}),
    ("deepseek_v2_lite", {"engine": "autoawq", "method": "rtn"}),
    ("qwen3_moe", {"format": "fp8-block"}),
    ("deepseek_v3 fp8", {"eval": True}),
    ("deepseek_v3 int4", {"format": "nvfp4"}),
    ("qwen3-next", {"tp": 2}),
    ("gemma4-edge", {"format": "int8"}),
    ("qwen3-next", {"method": "best"}),
]


def answer(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except bitlathe.BitlatheError as error:
        return f"{type(error).__name__}: {error}"


def hashes(folder, pattern):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(Path(folder).glob(pattern))}


def export_of(function, source, output, **settings):
    events = []
    if isinstance(refusal := answer(function, source, output, on_event=events.append, **settings), str):
        return refusal
    timeless = [{key: event[key] for key in sorted(event.keys() - TIMES)} for event in events]
    files = hashes(output, "*")
    return {
        "files": {name: files[name] for name in files if not name.endswith((".jsonl", ".md", "bitlathe-files.json"))},
        "config": json.loads(Path(output, "config.json").read_text()),
        "card": Path(output, "README.md").read_text().splitlines(),
        "events": sorted(timeless, key=json.dumps),  # a block's own event comes when the disk has it
    }


def weights(models):
    """Only what a release promises to keep: plain rounding, in every family and format. Solvers may improve."""
    for number, (family, settings) in enumerate(RUNS):
        is_repeat = number and settings.keys() == {"method"} and family == RUNS[number - 1][0]
        if not (is_repeat or "size" in settings or settings.get("format") == "exl2"):  # those follow measurements
            settings = settings | {"method": "rtn", "eval": False}
            bitlathe.quantize(models / family, f"export-{number}", **SMALL | settings)
            yield f"quantize {family} {settings}", hashes(f"export-{number}", "*.safetensors")


def runs(models):
    for number, (family, settings) in enumerate(RUNS):
        source, output = models / family, f"export-{number}"
        yield f"quantize {family} {settings}", export_of(bitlathe.quantize, source, output, **SMALL | settings)
        yield f"generate {output}", answer(lambda at=output: "".join(bitlathe.generate(at, "Hi", max_tokens=3)))
        if settings.get("eval"):
            yield f"evaluate {output}", answer(bitlathe.evaluate, output, source, device="cpu")
        for engine in ENGINES:
            yield f"audit {output} {engine}", answer(bitlathe.check, output, as_is=True, engine=engine)
        for engine in (None, "vllm-0.10"):
            repaired = export_of(bitlathe.repair, output, f"{output}-{engine}", tp=4, engine=engine)
            yield f"repair {output} {engine}", repaired


def checks(models):
    more = [{"tp": 4}, {"bits": 8}, {"size": "2GB"}, {"head_bits": 4}, {"activations": "static"}]
    more += [{"tp": 8, "group_size": 128, "fix": False, "gpu": "T4"}, {"skip": ["down_proj"]}]
    for path in [*sorted(models.glob("*.json")), *(models / family for family in DERIVED)]:
        targets = [{"format": form} for form in FORMATS] + [{"engine": engine} for engine in ENGINES[1:]]
        if path.stem in REAL:
            targets = [{"format": form, "engine": engine} for form, engine in product(FORMATS, ENGINES)]
            targets += [{"format": form} | each for form, each in product(FORMATS, more)]
        for target in targets:
            yield f"check {path.stem} {target}", answer(bitlathe.check, path, **target)


def main():
    models, part, destination = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    parts = {"all": [checks, runs], "checks": [checks], "runs": [runs], "weights": [weights]}[part]
    warnings.simplefilter("ignore")
    torch.backends.mkldnn.enabled = (
        False  # oneDNN and MKL add in other orders, and commits may differ in which they use
    )
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record = {name: value for each in parts for name, value in each(models)}
        destination.write_text(json.dumps(record, indent=1).replace(scratch, "."))


if __name__ == "__main__":
    main()
