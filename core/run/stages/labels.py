"""Where the backward pass starts: labels that the model itself draws, and their gradients."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bitlathe.core.network.network import Network
from bitlathe.core.network.readout import Readout
from bitlathe.core.network.states import States
from bitlathe.core.network.weights import Weights
from bitlathe.core.system.transfers import upload

LOGITS_AT_ONCE = 1 << 23


def gradients_at_head(weights: Weights, network: Network, states: States) -> Iterator[Tensor]:
    """For `states` that have left the last block, the gradients [tokens, width].

    Each sample has a seed of its own, so that the draws do not depend on the number of workers.
    """
    generates = weights.architecture.task == "generate"
    head = network.head(weights) if generates else Readout(weights, network)
    gradient_of = _of_drawn_tokens if generates else _of_drawn_outputs
    at_once = max(64, LOGITS_AT_ONCE // weights.architecture.config.size("vocab_size"))
    for batch in states.batches(1, network.device):
        generator = torch.Generator("cpu").manual_seed(states.numbers[batch.samples[0]])
        for hidden in batch.hidden.split(at_once, 1):
            leaf = hidden.detach().requires_grad_()
            outputs = head(leaf)[0]
            gradient = gradient_of(outputs.detach(), generator)
            if (is_picture := network.picture_tokens(hidden)) is not None:  # nobody reads what these predict
                gradient = gradient.masked_fill(is_picture[0, :, None], 0)
            yield torch.autograd.grad(outputs, leaf, gradient.to(outputs.dtype))[0][0]


def _of_drawn_tokens(logits: Tensor, generator: torch.Generator) -> Tensor:
    probabilities = logits.softmax(-1, dtype=torch.float32)
    draws = upload(torch.rand(len(probabilities), 1, generator=generator, device="cpu"), logits.device)
    # A GPU adds a lone row in no fixed order, and a CPU adds in float64 anyway.
    running = probabilities.cumsum(-1, dtype=torch.float64 if logits.is_cuda else None).float()
    drawn = torch.searchsorted(running, draws).clamp_(max=logits.shape[1] - 1)
    return probabilities.scatter_add_(1, drawn, -torch.ones_like(draws))


def _of_drawn_outputs(outputs: Tensor, generator: torch.Generator) -> Tensor:
    """Half the outputs' squared error is the KL between unit Gaussians around them."""
    return upload(torch.randn(outputs.shape, generator=generator, device="cpu"), outputs.device)
