"""transformers' `sdpa` attention, with faster ways on a CPU for plain causal batches and for batches with a cache."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from bitlathe.kernels.attention import SHORTEST, causal_attention

SDPA = "bitlathe_sdpa"
SCORES_AT_ONCE = 1 << 27  # where torch has no fused kernel for a model's heads, it holds them all in float32


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    if query.is_cpu and attention_mask is None and query.shape[2] == key.shape[2] > SHORTEST:
        return causal_attention(query, key, value, kwargs.get("scaling") or query.shape[-1] ** -0.5), None
    is_step = query.shape[2] < key.shape[2] and query.shape[:3].numel() * key.shape[2] <= SCORES_AT_ONCE
    if query.is_cpu and is_step and attention_mask is not None and attention_mask.dtype == torch.bool:
        return _after_a_cache(query, key, value, attention_mask, kwargs.get("scaling") or query.shape[-1] ** -0.5), None
    samples = max(1, SCORES_AT_ONCE // (query.shape[1] * query.shape[2] * key.shape[2]))
    if attention_mask is not None or len(query) <= samples:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    parts = zip(*(each.split(samples) for each in (query, key, value)), strict=True)
    return torch.cat([sdpa_attention_forward(module, q, k, v, None, **kwargs)[0] for q, k, v in parts]), None


def _after_a_cache(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float) -> Tensor:
    """A few queries in each of many rows, where torch's fused kernel spends its time on calls of tiny matmuls.

    query [batch, heads, length, size] and mask [batch, 1, length, keys] -> [batch, length, heads, size].
    """
    batch, heads, length, size = query.shape
    scores = (query.float() * scaling).reshape(batch, key.shape[1], -1, size) @ key.float().mT
    # Not -inf: a padded query may see no key at all.
    scores.view(batch, heads, length, -1).masked_fill_(~mask, torch.finfo(scores.dtype).min)
    mixed = scores.softmax(-1).to(value.dtype) @ value
    return mixed.view(batch, heads, length, -1).transpose(1, 2).contiguous()


def repeatable_backward() -> AbstractContextManager[object]:
    """Run a forward pass in this if gradients will follow: fused attention adds them up in no fixed order."""
    context: AbstractContextManager[object] = sdpa_kernel(SDPBackend.MATH)
    return context


AttentionInterface.register(SDPA, _attend)
AttentionMaskInterface.register(SDPA, sdpa_mask)
