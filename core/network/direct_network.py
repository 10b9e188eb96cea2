"""The network of a family whose blocks pass on hidden states alone, so that each can be called directly."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.network.network import Network, Pass
from bitlathe.core.network.skeleton import build_skeleton
from bitlathe.core.network.weights import Weights


class _Placeholder(nn.Module):
    """Stands where a block would, to note what the model passes to it."""

    def __init__(self) -> None:
        super().__init__()
        self.output: Tensor | None = None

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.input, self.args, self.kwargs = hidden_states, args, kwargs
        return hidden_states if self.output is None else self.output


def written_path(architecture: Architecture, name: str) -> str:
    """`Network.module_path`, for a family with a written description."""
    dotted = f"{name}."
    for stored, built in architecture.family.module_names:
        dotted = dotted.replace(stored, built)
    return dotted[:-1]


class DirectNetwork(Network):
    windows_in_cache = True

    def __init__(self, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(architecture, device, dtype)
        self.width = architecture.config.size("hidden_size")
        self._model = build_skeleton(architecture, device)
        self._body = self._model.model
        self._blocks = list(self._body.layers)
        self._placeholders = [_Placeholder() for _ in self._blocks]
        self._body.layers = nn.ModuleList(self._placeholders)
        self._body.norm, self._norm = nn.Identity(), self._body.norm
        self._length = 0  # of the batch that the placeholders last saw

    def embedder(self, weights: Weights) -> Pass:
        return partial(self._embed, weights.embedding())

    def run_block(self, index: int, block: nn.Module, hidden: Tensor) -> Tensor:
        if hidden.shape[1] != self._length:
            with torch.no_grad():
                self._body(inputs_embeds=hidden[:1], use_cache=False)
            self._length = hidden.shape[1]
        given = self._placeholders[index]
        output: Tensor = block(hidden, *given.args, **given.kwargs)
        return output

    def head(self, weights: Weights) -> Pass:
        return partial(self._logits, self.final_norm(weights), self._parameter(weights.head()))

    def final_norm(self, weights: Weights) -> Pass:
        """From the last block's output to what the head reads."""
        self._norm.weight = self._parameter(weights.final_norm())
        norm: Pass = self._norm
        return norm

    def whole(self, weights: Weights, blocks: Iterable[nn.Module]) -> Any:
        self._body.layers = nn.ModuleList(blocks)
        self._body.norm = self.final_norm(weights)
        self._body.embed_tokens.weight = table = self._parameter(weights.embedding())
        self._model.lm_head.weight = table if self.architecture.tied else self._parameter(weights.head())
        return self._model

    def module_path(self, name: str) -> str:
        return written_path(self.architecture, name)

    def _up_to_head(self, weights: Weights) -> Pass:
        return partial(self._logits, self.final_norm(weights), self._parameter(torch.empty(0, device="cpu")))

    def _embed(self, table: Tensor, ids: Tensor) -> Tensor:
        """Only the rows in use are moved to the device."""
        used, positions = ids.to(table.device).unique(return_inverse=True)
        embedding = self._body.embed_tokens
        embedding.weight, embedding.padding_idx = self._parameter(table[used]), None
        self._body(input_ids=positions.to(self.device), use_cache=False)
        self._length = 0  # the masks just made fit only this batch size
        return self._placeholders[0].input

    def _logits(self, norm: Pass, head: nn.Parameter, hidden: Tensor) -> Tensor:
        self._model.lm_head.weight, self._placeholders[-1].output = head, norm(hidden)
        try:
            logits: Tensor = self._model(inputs_embeds=hidden, use_cache=False).logits
        finally:
            self._model.lm_head.weight, self._placeholders[-1].output, self._length = None, None, 0
        return logits
