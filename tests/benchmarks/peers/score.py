"""An export against its source, in float32: KL for each token, perplexity and top-1 agreement."""

from pathlib import Path

import torch
from decode import load_export
from task import TASK, answer
from transformers import AutoModelForCausalLM
from windows import windows


def compare(source, export, window):
    expected, actual = (
        model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1) for model in (source, export)
    )
    return torch.stack(
        [
            (expected.exp() * (expected - actual)).sum(-1).mean(),
            (expected.argmax(-1) == actual.argmax(-1)).float().mean(),
            -actual.gather(1, window[1:, None]).mean(),
            -expected.gather(1, window[1:, None]).mean(),
        ]
    )


def use_onednn_if_exact():
    """Twice as fast on AMD processors. Those on which this setting really drops bits go without."""
    matmul, probe = torch.backends.mkldnn.matmul, torch.full((64, 64), 1 + 2**-20)
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    if not torch.equal(probe @ torch.eye(64), probe):
        matmul.fp32_precision = before


@torch.no_grad()
def main():
    use_onednn_if_exact()
    source = AutoModelForCausalLM.from_pretrained(TASK.model, dtype=torch.float32).eval().to(TASK.device)
    export, share = load_export(Path(TASK.output))
    export.to(TASK.device)
    held_out = windows(TASK.model, TASK.scoring, TASK.windows, TASK.seq_len).to(TASK.device)
    by_window = torch.stack([compare(source, export, window) for window in held_out])  # [windows, 4]
    kl, top1, loss, source_loss = by_window.mean(0)
    figures = {"kl": kl, "top1": top1, "perplexity": loss.exp(), "source_perplexity": source_loss.exp()}
    figures["worst_window_kl"] = by_window[:, 0].max()
    answer(**{name: round(float(value), 5) for name, value in figures.items()}, quantized_share=round(share, 4))


main()
