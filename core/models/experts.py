"""Routed experts as separate weights, in place of transformers' fused 3-D parameters, which would need a copy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


@dataclass(frozen=True)
class Expert:
    gate: Tensor
    up: Tensor
    down: Tensor
    activation: Callable[[Tensor], Tensor]

    def inner(self, tokens: Tensor) -> Tensor:
        """What the down projection reads: [tokens, hidden] -> [tokens, width]."""
        return self.activation(linear(tokens, self.gate)) * linear(tokens, self.up)

    def __call__(self, tokens: Tensor) -> Tensor:
        return linear(self.inner(tokens), self.down)


def slots_by_expert(chosen: Tensor, count: int) -> tuple[Tensor, ...]:
    """For each expert, its positions in `chosen.flatten()`, with one host synchronisation for all of them."""
    flat = chosen.flatten()
    return tuple(flat.argsort(stable=True).split(flat.bincount(minlength=count).tolist()))


class RoutedExperts(nn.Module):
    def __init__(self, experts: Sequence[Callable[[Tensor], Tensor]]) -> None:
        super().__init__()
        self.experts = list(experts)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, hidden], with each token's experts and their weights as [tokens, k]."""
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        weights = top_k_weights.flatten().float()
        for expert, slots in zip(self.experts, slots_by_expert(top_k_index, len(self.experts)), strict=True):
            if len(slots):
                tokens = slots // top_k_index.shape[1]
                total.index_add_(0, tokens, expert(hidden_states.index_select(0, tokens)) * weights[slots, None])
        return total.to(hidden_states.dtype)
