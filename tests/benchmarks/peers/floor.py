"""The floor for any calibrated method: start up, load the model and run the windows through it once, in bfloat16."""

import torch
from task import TASK, quantizing
from transformers import AutoModel
from windows import windows

blocks = AutoModel.from_pretrained(TASK.model, dtype=torch.bfloat16).to(TASK.device)
batches = windows(TASK.model, TASK.calibration, TASK.samples, TASK.seq_len).split(2)
with quantizing(), torch.inference_mode():
    for batch in batches:
        blocks(batch.to(TASK.device), use_cache=False)
