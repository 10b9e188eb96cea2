"""AutoRound, asymmetric, with its default 200 steps. Runs in llm-compressor's environment."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from auto_round import AutoRound
from task import TASK, quantizing, tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

tuner = AutoRound(
    AutoModelForCausalLM.from_pretrained(TASK.model, dtype=torch.bfloat16),
    AutoTokenizer.from_pretrained(TASK.model),
    group_size=TASK.group_size,
    sym=False,
    dataset=[torch.tensor([ids]) for ids in tokens()],
    nsamples=TASK.samples,
    seqlen=TASK.seq_len,
    batch_size=min(8, TASK.samples),
    device_map=TASK.device,
)
with quantizing():
    tuner.quantize()
with TemporaryDirectory(dir=Path(TASK.output).parent) as folder:
    tuner.save_quantized(folder, format="auto_awq")
    shutil.copytree(next(Path(folder).rglob("config.json")).parent, TASK.output)  # it may add a subfolder
