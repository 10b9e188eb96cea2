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

from bitlathe.core.families.experts import Projection
from bitlathe.core.network.gradients import paired_batches, step_back
from bitlathe.core.network.lazy import LazyBlock
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.states import States
from bitlathe.core.planning.mixes import Share
from bitlathe.core.run.block.observe import wrap_experts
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
        self._routed = {module: each.name for each in self._linears if each.routed for module in each.names}
        wrap_experts(network, block.index, self._module, self._tapped)

    def backward(self, inputs: States, given: States, tokens: int) -> Iterator[Tensor]:
        network = self._block.network
        with ExitStack() as hooks:
            for name in (each.name for each in self._linears if not each.routed):
                module = network.module_of(self._module, name)
                hooks.enter_context(module.register_forward_hook(partial(self._on_linear, name)))
            for batch, gradient in paired_batches(inputs, given, tokens, network.device):
                yield step_back(network, self._block.index, self._module, batch, gradient)

    def _tapped(self, module: str, project: Projection) -> Projection:
        if module not in self._routed:
            return project
        tap = partial(_tap, self.sums[self._routed[module]], self._errors, module)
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
