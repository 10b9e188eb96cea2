"""Each linear's share of the KL of a model in which all are quantized.

The KL is about quadratic in the errors E, so it is the sum over the linears of ⟨∂KL/∂E, E⟩ / 2, by Euler's theorem.
That term is a linear's own loss, and half of what it loses or gains together with each of the others. The gradient is
taken in the quantized model, so it also sees what the others have done to this one's inputs and to their effect.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from bitlathe.core.architecture.description import EXPERT
from bitlathe.core.families.experts import Projection
from bitlathe.core.network.attention import repeatable_backward
from bitlathe.core.network.lazy import LazyBlock
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.states import States
from bitlathe.core.planning.mixes import Share
from bitlathe.core.run.block.observe import routed_experts
from bitlathe.core.run.mixes.errors import StoredErrors


def gradients_and_shares(
    block: LoadedBlock, errors: StoredErrors, inputs: States, given: States, found: States, tokens: int
) -> dict[str, Share]:
    """One block's step back: from the gradients `given` at its output, those at its input are written to `found`."""
    quantized = _QuantizedBlock(block, errors)
    found.write(quantized.backward(inputs, given, tokens))
    count, shares = sum(inputs.lengths), {}
    for name, sums in quantized.sums.items():
        total, squares = sums.tolist()
        if math.isfinite(total + squares):
            shares[name] = Share(total / (2 * count), squares / (2 * count) ** 2)
    return shares


class _QuantizedBlock:
    def __init__(self, block: LoadedBlock, errors: StoredErrors) -> None:
        self._block, self._errors = block, errors
        network, original = block.network, block.weights

        def weight(name: str) -> Tensor:
            module, _, leaf = name.rpartition(".")
            if leaf == "weight" and module in errors.modules:
                return (original[name] + errors.of(module)).to(network.dtype)
            return original[name]

        self._module = block.variant(LazyBlock(network.architecture, block.index, weight))
        self._linears = [each for each in block.description.linears if each.names[0] in errors.modules]
        # For each linear, the sum of its tokens' terms and that of their squares.
        self.sums = {each.name: torch.zeros(2, device=network.device) for each in self._linears}
        if block.description.experts:
            self._tap_experts()

    def backward(self, inputs: States, given: States, tokens: int) -> Iterator[Tensor]:
        network = self._block.network
        batches = zip(inputs.batches(tokens, network.device), given.batches(tokens, network.device), strict=True)
        for batch, gradient in batches:
            hidden = batch.hidden.requires_grad_()
            with ExitStack() as hooks, torch.enable_grad(), repeatable_backward():
                for name in (each.name for each in self._linears if not each.routed):
                    module = network.module_of(self._module, name)
                    hooks.enter_context(module.register_forward_hook(partial(self._on_linear, name)))
                output = network.run_block(self._block.index, self._module, hidden)
            output.backward(gradient.hidden)  # which is zero on the padding
            yield batch.real(torch.zeros_like(hidden) if hidden.grad is None else hidden.grad)

    def _tap_experts(self) -> None:
        block, description = self._block, self._block.description.experts
        assert description
        experts, tapped = routed_experts(block.network, block.index, self._module), []
        for number, projections in enumerate(experts.experts):
            named = zip(description.names(EXPERT), description.names(number), projections, strict=True)
            tapped.append([self._tapped(*each) for each in named])
        experts.experts = tapped

    def _tapped(self, name: str, module: str, project: Projection) -> Projection:
        if name not in self.sums:
            return project
        tap = partial(_tap, self.sums[name], self._errors, module)
        return lambda tokens: tap(tokens, project(tokens))

    def _on_linear(self, name: str, _module: nn.Module, given: Sequence[Tensor], output: Tensor) -> None:
        _tap(self.sums[name], self._errors, name, given[0], output)


def _tap(sums: Tensor, errors: StoredErrors, module: str, inputs: Tensor, output: Tensor) -> Tensor:
    """The output itself, whose gradient will add to the `sums`."""
    inputs = inputs.detach()

    def on_gradient(gradient: Tensor) -> None:
        moved = linear(inputs, errors.of(module).to(inputs.dtype))
        terms = (gradient.float() * moved).sum(-1).nan_to_num_(0, 0, 0)
        sums.add_(torch.stack([terms.sum(), terms.square().sum()]))

    output.requires_grad_().register_hook(on_gradient)
    return output
