"""A whole model in memory, an export at its packed size, that predicts one token after another."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from bitlathe.core.errors import Refused
from bitlathe.core.evaluation.generation_layers import load_block
from bitlathe.core.network.network import Network
from bitlathe.core.network.networks import network_for
from bitlathe.core.network.sample import Shown, run_tower
from bitlathe.core.network.weights import Weights


def whole_model(network: Network, weights: Weights, blocks: Iterable[nn.Module]) -> Any:
    model = network.whole(weights, blocks)
    # Given a slice of the prompt's states, torch would copy the whole head to multiply it as a batch.
    model.get_output_embeddings().register_forward_pre_hook(
        lambda _, inputs: inputs[0].clone(memory_format=torch.contiguous_format)
    )
    return model


class Decoder:
    """A model that holds all its blocks at once, with a cache between calls."""

    def __init__(self, weights: Weights, device: torch.device, dtype: torch.dtype, shown: Shown | None = None) -> None:
        """With `shown`, every text begins with those pictures."""
        self.device, self._shown, self._position = device, [shown] if shown else [], 0
        self._network = network = network_for(weights, device, dtype, vision=run_tower(self._shown))
        blocks = (load_block(network, weights, index) for index in range(len(weights.architecture.blocks)))
        self._model = whole_model(network, weights, blocks)

    def new_cache(self) -> dict[str, Cache]:
        """Return an empty cache.

        The model makes one of its own kind, and gives it back under the name of its argument.
        """
        return {}

    @torch.no_grad()
    def next_logits(self, ids: list[int], cache: dict[str, Cache]) -> Tensor:
        """Return the logits [vocabulary] of the token after `ids`, which are added to `cache`."""
        tokens = torch.tensor([ids], device=self.device)
        start = self._position if cache else 0
        with self._network.showing([(shown, start) for shown in self._shown], len(ids)):
            outputs = self._model(input_ids=tokens, use_cache=True, logits_to_keep=1, **cache)
        self._position = start + len(ids)
        cache.update({name: each for name, each in outputs.items() if isinstance(each, Cache)})
        if not cache:
            raise Refused(f"transformers keeps no cache for {type(self._model).__name__}. Try it in the server.")
        logits: Tensor = outputs.logits
        return logits[0, -1]
