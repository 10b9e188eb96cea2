"""How KL falls with the calibration tokens for each column, dense and expert. See docs/calibration.md.

    python tests/benchmarks/starving.py wikitext2-valid.txt dense experts

A small model is given as few tokens for each column as a large one gets. Only its first blocks are quantized, to save
time, and they are scored within the original. Samples are short, so that few tokens still come from many places in the
text. The text's first three quarters calibrate, and its last quarter scores. It takes about eight minutes on one core.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitlathe

sys.path.insert(0, str(Path(__file__).parent / "peers"))
from decode import load_export

LENGTH = 128


class Case(NamedTuple):
    model: str
    blocks: int  # that are quantized
    depth: int  # of the model in which they are scored
    columns: int  # of the widest input
    share: float  # of the tokens that reach it
    per_column: tuple[float, ...]
    settings: dict


CASES = {
    "dense": Case("HuggingFaceTB/SmolLM2-135M-Instruct", 6, 30, 1536, 1, (1, 2, 4, 8, 16, 32), {"group_size": 64}),
    "experts": Case(
        "ibm-granite/granite-3.1-1b-a400m-instruct", 2, 4, 1024, 8 / 32, (0.25, 1, 2, 4, 8, 16), {"skip": ["self_attn"]}
    ),
}


def first_blocks(source, folder, count):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {}
    for path in source.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in list(file.keys()):
                if ".layers." not in name or int(name.split(".")[2]) < count:
                    tensors[name] = file.get_tensor(name)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text(encoding="utf-8")) | {"num_hidden_layers": count}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


@torch.no_grad()
def log_probabilities(model, windows):
    for batch in windows.split(4):
        yield model(batch, use_cache=False).logits.log_softmax(-1)


def measure(case, text, scratch, scored):
    source = Path(snapshot_download(case.model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    windows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    calibration, rest = windows.tensor_split([3 * len(windows) // 4])
    held_out = rest[:: len(rest) // scored][:scored]
    rows = scratch / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in calibration.tolist()), encoding="utf-8")

    cut = first_blocks(source, scratch / "cut", case.blocks)
    model = AutoModelForCausalLM.from_pretrained(first_blocks(source, scratch / "deep", case.depth), dtype="float32")
    expected = list(log_probabilities(model, held_out))
    for per_column in (0, *case.per_column):
        started = time.process_time()
        samples = round(per_column * case.columns / case.share / LENGTH)
        data = {"calibration": [str(rows)], "samples": samples, "seq_len": LENGTH} if samples else {"method": "rtn"}
        bitlathe.quantize(cut, scratch / "export", eval=False, overwrite=True, **data, **case.settings)
        for index, block in enumerate(load_export(scratch / "export")[0].model.layers):
            model.model.layers[index] = block
        pairs = zip(expected, log_probabilities(model, held_out), strict=True)
        by_window = torch.cat([(ours.exp() * (ours - theirs)).sum(-1).mean(-1) for ours, theirs in pairs])
        yield {
            "tokens for each column": per_column,
            "tokens": samples * LENGTH,
            "kl": round(float(by_window.mean()), 6),
            "error": round(float(by_window.std()) / scored**0.5, 6),
            "median": round(float(by_window.median()), 6),
            "cpu s": round(time.process_time() - started),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--windows", type=int, default=32, help="how many are scored")
    parser.add_argument("--per-column", type=float, nargs="+", help="other numbers of tokens; 0 is always measured")
    parser.add_argument("--blocks", type=int, help="how many are quantized")
    arguments = parser.parse_args()
    for name in arguments.cases:
        case = CASES[name]
        case = case._replace(per_column=arguments.per_column or case.per_column, blocks=arguments.blocks or case.blocks)
        with tempfile.TemporaryDirectory() as scratch:
            for row in measure(case, arguments.text.read_text(encoding="utf-8"), Path(scratch), arguments.windows):
                print(name, json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
