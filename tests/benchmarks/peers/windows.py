"""The tokens that every tool calibrates on and is scored on."""

from pathlib import Path

import torch
from transformers import AutoTokenizer


def windows(model, text, count, length):
    """The first `count` consecutive windows of the file, with no special tokens."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(Path(text).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
    if len(ids) < count * length:
        raise SystemExit(f"{text} has {len(ids)} tokens, too few for {count} windows of {length}. Give a longer text.")
    return torch.tensor(ids[: count * length]).view(count, length)
