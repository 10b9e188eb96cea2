"""Logits from bitlathe's block-by-block forward pass, and from transformers' whole model."""

import json

import torch
import transformers

from bitlathe.core.checkpoint.sources.padding import Padded
from bitlathe.core.network.networks import network_for

IDS = torch.randint(3, 380, (2, 21), generator=torch.Generator().manual_seed(0))  # longer than the sliding windows


@torch.no_grad()
def streamed_logits(checkpoint, ids=IDS, architecture=None, dtype=torch.float32):
    """`architecture`: a wider one to pad the blocks to."""
    weights = Padded(checkpoint, architecture) if architecture else checkpoint
    network = network_for(weights, torch.device("cpu"), dtype, ids.shape[1])
    hidden = network.embedder(weights)(ids)
    for index in range(len(weights.architecture.blocks)):
        hidden = network.run_block(index, network.build_block(index, weights.block(index)), hidden)
    return network.head(weights)(hidden)


def load_whole(folder):
    """transformers' own model, which must find a place for every tensor and miss none."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


@torch.no_grad()
def own_logits(folder, ids=IDS):
    """transformers' logits for a checkpoint of any type. It passes over draft layers, and decodes FP8 itself."""
    from small import ALIASES, model_class

    document = json.loads((folder / "config.json").read_text())
    kind, options = model_class(document["model_type"]), {}
    if known_as := ALIASES.get(document["model_type"]):  # transformers finds its renamings by the type
        options["config"] = kind.config_class.from_dict(document | {"model_type": known_as})
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    causal = {"token_type_ids": torch.ones_like(ids)} if document["model_type"] == "paligemma" else {}
    return model.float()(input_ids=ids, use_cache=False, **causal).logits


def gap(actual, expected):
    return float((actual - expected).norm() / expected.norm())
