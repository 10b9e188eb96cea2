"""Causal attention from plain matmuls, for CPUs, where torch's fused kernel does not use oneDNN."""

import torch
from torch import Tensor

TILE = 64
SHORTEST = 128  # up to so many tokens, torch's kernel is as fast


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
    """query [batch, heads, length, size], key and value with fewer heads -> [batch, length, heads, size].

    A tile of queries meets only the keys up to its end, which skips nearly half of the work.
    """
    batch, heads, length, _ = query.shape
    # [batch, KV heads, length, queries for each, size]: the queries that share a KV head make one matmul.
    # Scores stay in float32: some models' reach the thousands, where bfloat16 cannot tell them apart.
    query = query.float().unflatten(1, (key.shape[1], -1)).transpose(2, 3).contiguous()
    key, value = (key.float() * scaling).mT.contiguous(), value.contiguous()
    sharing = query.shape[3]
    future = query.new_full((TILE, TILE), -torch.inf).triu_(1).repeat_interleave(sharing, 0)
    tiles = []
    for queries, keys, values in zip(query, key, value, strict=True):
        for start in range(0, length, TILE):
            stop = min(start + TILE, length)
            scores = queries[:, start:stop].flatten(1, 2) @ keys[..., :stop]
            scores[..., start:] += future[: scores.shape[1], : stop - start]
            mixed = scores.softmax(-1).to(values.dtype) @ values[:, :stop]
            tiles.append(mixed.unflatten(1, (-1, sharing)).transpose(0, 1))
    return torch.cat(tiles).reshape(batch, length, heads, -1)
