"""What rotations that fold into the weights gain on SmolLM2, under 4 bits and with 4-bit activations.

    python tests/benchmarks/rotations.py TEXT OUT 3|nvfp4 [VARIANT...]

The default method calibrates on the text's first 16 windows, and transformers scores 16 of its second half. `values` is
bitlathe's rotation. `residual` first turns the source's whole residual stream too, by a random orthogonal matrix, which
unties its head. Set OMP_NUM_THREADS=1.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from tuning import round_to

import bitlathe
from bitlathe.core.methods.catalog import METHODS
from bitlathe.core.run.block import rotations

sys.path.insert(0, str(Path(__file__).with_name("peers")))

from decode import load_export
from windows import windows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIANTS = ("none", "values", "residual")
WINDOWS, LENGTH, SKIPPED = 16, 512, 300
DEFAULT = METHODS["awq+gptq"]


def with_turned_residual(folder):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    width = model.config.hidden_size
    turn = torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(0))).Q
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())

    def read(norm, *linears):
        for linear in linears:
            linear.weight.copy_(linear.weight * norm.weight @ turn)
        norm.weight.fill_(1)

    model.model.embed_tokens.weight.copy_(model.model.embed_tokens.weight @ turn)
    read(model.model.norm, model.lm_head)
    for block in model.model.layers:
        attention, mlp = block.self_attn, block.mlp
        read(block.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj)
        read(block.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
        for linear in attention.o_proj, mlp.down_proj:
            linear.weight.copy_(turn.T @ linear.weight)
    model.bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def divergence(export, text):
    models = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), load_export(export)[0]
    kls = []
    for window in windows(MODEL, text, SKIPPED + WINDOWS, LENGTH)[SKIPPED:]:
        expected, actual = (model(window[None], use_cache=False).logits[0].log_softmax(-1) for model in models)
        kls.append((expected.exp() * (expected - actual)).sum(-1).mean())
    return float(torch.stack(kls).mean())


@torch.no_grad()
def main(text, output, numbers, *variants):
    rotations.FEWEST_ACTIVATION_BITS = 4
    settings = {"format": "nvfp4"}
    if numbers != "nvfp4":
        round_to(int(numbers))
        settings = {"group_size": 64}
    settings |= {"calibration": [text], "samples": WINDOWS, "seq_len": LENGTH, "shuffle": False}
    for variant in variants or VARIANTS:
        METHODS[DEFAULT.name] = replace(DEFAULT, rotation_steps=0) if variant == "none" else DEFAULT
        source = with_turned_residual(Path(output, "turned")) if variant == "residual" else MODEL
        export = Path(output, f"{numbers}-{variant}")
        bitlathe.quantize(source, export, eval=False, overwrite=True, **settings)
        size = sum(file.stat().st_size for file in export.glob("*.safetensors"))
        print(f"{numbers}, {variant}: KL {divergence(export, text):.4f}, {size / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
