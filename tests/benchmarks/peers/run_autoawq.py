"""AutoAWQ with its defaults. Runs in its own environment."""

import torch
from awq import AutoAWQForCausalLM
from awq.quantize.quantizer import AwqQuantizer
from task import TASK, quantizing, tokens
from transformers import AutoTokenizer


class CopyingQuantizer(AwqQuantizer):
    """The scale search backs weights up with `.cpu()`, which on a CPU copies nothing, and so ruins the model."""

    def _compute_best_scale(self, x, w_mean, x_mean, module, *args, **kwargs):
        state_dict = module.state_dict
        module.state_dict = lambda: {name: tensor.clone() for name, tensor in state_dict().items()}
        try:
            return super()._compute_best_scale(x, w_mean, x_mean, module, *args, **kwargs)
        finally:
            del module.state_dict


model = AutoAWQForCausalLM.from_pretrained(TASK.model, torch_dtype=torch.bfloat16, trust_remote_code=False)
with quantizing():
    model.quantize(
        AutoTokenizer.from_pretrained(TASK.model),
        quant_config={"w_bit": 4, "q_group_size": TASK.group_size, "zero_point": True, "version": "GEMM"},
        calib_data=tokens(),
        max_calib_samples=TASK.samples,
        max_calib_seq_len=TASK.seq_len,
        quantizer_cls=CopyingQuantizer if TASK.device == "cpu" else AwqQuantizer,
    )
model.save_quantized(TASK.output)
