"""The way back through one block."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from bitlathe.core.network.attention import repeatable_backward
from bitlathe.core.network.network import Network
from bitlathe.core.network.states import Batch, States


def step_back(network: Network, index: int, block: nn.Module, batch: Batch, given: Batch) -> Tensor:
    """The gradients [tokens, width] at the block's input, from those `given` at its output."""
    hidden = batch.hidden.requires_grad_()
    with torch.enable_grad(), repeatable_backward():
        output = network.run_block(index, block, hidden)
    output.backward(given.hidden)  # which is zero on the padding
    return batch.real(torch.zeros_like(hidden) if hidden.grad is None else hidden.grad)


def paired_batches(
    states: States, gradients: States, tokens: int, device: torch.device
) -> Iterator[tuple[Batch, Batch]]:
    """Each batch of a block's inputs, with the gradients at its output."""
    return zip(states.batches(tokens, device), gradients.batches(tokens, device), strict=True)
