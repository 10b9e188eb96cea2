"""GPTQModel, asymmetric, and otherwise with its defaults. Runs in its own environment."""

import os

from task import TASK, quantizing, tokens

if TASK.device == "cpu":
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # read on import; its own choice fails on a machine with two cores

from gptqmodel import GPTQModel, QuantizeConfig

model = GPTQModel.load(TASK.model, QuantizeConfig(bits=4, group_size=TASK.group_size, sym=False, device=TASK.device))
with quantizing():
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in tokens()])
model.save(TASK.output)
