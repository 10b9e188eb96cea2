"""Run in a peer's interpreter: `in_peer.py ACTION FOLDER IDS.json OUTPUT` loads or quantizes a model with that peer."""

import gc
import json
import os
import sys
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", GPTQMODEL_CPU_WORKERS="2", TORCHDYNAMO_DISABLE="1")


def save_logits(model, ids, output):
    import torch
    from safetensors.torch import save_file

    packed = [type(module).__name__ for module in model.modules() if hasattr(module, "qweight")]
    with torch.no_grad():
        logits = model(torch.tensor(ids)).logits
    note = f"{len(packed)} {', '.join(set(packed))} layers, in {logits.dtype}"
    save_file({"logits": logits.float()}, output, {"note": note})


def load_in_autoawq(folder, ids, output):
    from awq import AutoAWQForCausalLM
    from awq.models import base
    from awq.modules.linear import gemm

    # On a CPU it insists on Intel's extension. Told of a GPU, it builds its usual layers, which can run on torch.
    base.get_best_device = lambda: "cuda:0"
    gemm.TRITON_AVAILABLE = False
    gc.freeze()  # it collects after every layer
    save_logits(AutoAWQForCausalLM.from_quantized(folder, fuse_layers=False, device_map={"": "cpu"}).model, ids, output)


def load_in_transformers(folder, ids, output):
    from transformers import AutoModelForCausalLM

    save_logits(AutoModelForCausalLM.from_pretrained(folder, device_map="cpu"), ids, output)


def quantize_with_autoawq(folder, ids, output):
    """On a CPU its search spoils the weights, which is no matter here: only the files are wanted."""
    import torch
    from awq import AutoAWQForCausalLM

    model = AutoAWQForCausalLM.from_pretrained(folder, torch_dtype=torch.bfloat16, trust_remote_code=False)
    settings = {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}
    model.quantize(None, settings, ids, max_calib_samples=len(ids), max_calib_seq_len=len(ids[0]))
    model.save_quantized(output)


def quantize_with_gptqmodel(folder, ids, output):
    from gptqmodel import GPTQModel, QuantizeConfig

    model = GPTQModel.load(folder, QuantizeConfig(bits=4, group_size=128, device="cpu"))
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids])
    model.save(output)


if __name__ == "__main__":
    action, folder, ids, output = sys.argv[1:]
    globals()[action](folder, json.loads(Path(ids).read_text()), output)
