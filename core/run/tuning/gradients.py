"""A solved block as it is served, and the gradients of the gains on its modules' outputs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from bitlathe.core.families.experts import Projection
from bitlathe.core.network.gradients import paired_batches, step_back
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.states import States
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.tuning import routers, tuned_modules
from bitlathe.core.run.block.observe import wrap_experts
from bitlathe.core.run.tuning.staged import StagedBlock


def round_inputs(block: LoadedBlock, staged: StagedBlock) -> None:
    """The block's linears round their inputs as the server will. Gradients pass straight through that."""

    def before(rounding: Projection, _module: nn.Module, given: Sequence[Tensor]) -> Tensor:
        return _straight_through(rounding, given[0])

    def wrapped(name: str, project: Projection) -> Projection:
        rounding = staged.input_rounding(name)
        return (lambda tokens: project(_straight_through(rounding, tokens))) if rounding else project

    for linear in block.description.linears:
        if not linear.routed and (rounding := staged.input_rounding(linear.name)):
            block.network.module_of(block.module, linear.name).register_forward_pre_hook(partial(before, rounding))
    wrap_experts(block.network, block.index, block.module, wrapped)


class GainGradients:
    """A gain's logarithm has the gradient g · y, for the output y that it scales and the gradient g there.

    So no weight's gradient is needed. `sums` [2, gains] add it up over the tokens, and its square.
    """

    def __init__(self, block: LoadedBlock, plan: Plan) -> None:
        self._block, self._routers = block, routers(plan, block.index)
        sizes = tuned_modules(plan, block.index)
        self.sums = torch.zeros(2, sum(sizes.values()), device=block.network.device)
        self._sums = dict(zip(sizes, self.sums.split([*sizes.values()], 1), strict=False))

    def run(self, states: States, gradients: States, tokens: int) -> Iterator[Tensor]:
        """The gradients at the block's input from those at its output, `tokens` at a time."""
        block, device = self._block, self._block.network.device
        with ExitStack() as hooks:
            self._listen(hooks)
            for batch, given in paired_batches(states, gradients, tokens, device):
                yield step_back(block.network, block.index, block.module, batch, given)

    def _listen(self, hooks: ExitStack) -> None:
        block = self._block
        routed = {name for linear in block.description.linears if linear.routed for name in linear.names}
        for name in self._sums.keys() - routed:
            module = block.network.module_of(block.module, name)
            if name not in self._routers:
                hooks.enter_context(module.register_forward_hook(partial(self._on_module, name)))
            elif isinstance(module.weight, nn.Parameter):  # a router gives its choices, not its products
                weight = module.weight.requires_grad_()
                hooks.callback(weight.requires_grad_, False)
                hooks.enter_context(weight.register_hook(partial(self._on_router, name, weight.detach())))

        def wrapped(name: str, project: Projection) -> Projection:
            return (lambda tokens: self._watch(name, project(tokens), None)) if name in self._sums else project

        hooks.callback(wrap_experts(block.network, block.index, block.module, wrapped))

    def _on_module(self, name: str, module: nn.Module, _given: object, output: object) -> None:
        if isinstance(output, Tensor) and output.shape[-1] == self._sums[name].shape[1]:
            self._watch(name, output, getattr(module, "bias", None))

    def _watch(self, name: str, output: Tensor, bias: Tensor | None) -> Tensor:
        """No gain scales a bias, as bfloat16's steps are too wide for a large one."""
        scaled = output.detach().clone() if bias is None else output.detach() - bias  # it may be changed in place
        output.requires_grad_().register_hook(lambda gradient: self._add(name, gradient * scaled))
        return output

    def _on_router(self, name: str, weight: Tensor, gradient: Tensor) -> None:
        self._add(name, (gradient.float() * weight).sum(1))

    def _add(self, name: str, products: Tensor) -> None:
        """A token that is not finite counts for nothing."""
        by_token = products.reshape(-1, products.shape[-1]).float().nan_to_num_(0, 0, 0)
        self._sums[name].add_(torch.stack([by_token.sum(0), by_token.square_().sum(0)]))


def _straight_through(rounding: Projection, values: Tensor) -> Tensor:
    return rounding(values.detach()) + (values - values.detach())
