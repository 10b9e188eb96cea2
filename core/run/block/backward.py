"""One block's part of the backward pass: what its tokens and outputs cost in the model's KL."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from bitlathe.core.architecture.description import EXPERT
from bitlathe.core.methods.sensitivity import FisherSums, squared_norms
from bitlathe.core.network.gradients import paired_batches, step_back
from bitlathe.core.network.network import Network
from bitlathe.core.network.states import Batch, States
from bitlathe.core.run.block.observe import routed_experts
from bitlathe.core.run.block.sensitivity import Sensitivity
from bitlathe.core.system.ranks import Ranks


class Backward:
    """Sums over one worker's samples. One that turns NaN anywhere counts for nothing."""

    def __init__(self, network: Network, index: int, block: nn.Module) -> None:
        self._network, self._index, self._block = network, index, block
        self._description = network.architecture.blocks[index]
        self._sums = {}
        for linear in self._description.linears:
            # An expert's gate and up have too few tokens for a G. All experts' down share one.
            rows = 0 if linear.routed and linear.split != "columns" else linear.rows
            self._sums[linear.name] = FisherSums(rows, linear.count, network.device)
        self._costs: dict[int, Tensor] = {}  # [tokens, inputs] by the sample's number
        self._finite_tokens = torch.zeros((), dtype=torch.int64, device=network.device)

    def run(self, states: States, gradients: States, tokens: int) -> Iterator[Tensor]:
        """The gradients at the block's input from those at its output, `tokens` at a time."""
        network = self._network
        for batch, given in paired_batches(states, gradients, tokens, network.device):
            costs: dict[str, Tensor] = {}  # of each token, by linear
            with ExitStack() as hooks:
                finish = self._listen(hooks, batch, costs)
                gradient = step_back(network, self._index, self._block, batch, given)
            finish()
            self._note_costs(states, batch, costs)
            self._finite_tokens += gradient.sum(1).isfinite().sum()
            yield gradient

    def merge(self, ranks: Ranks) -> Sensitivity | None:
        """What all the workers found, or None if most gradients are not finite."""
        mine = {number: each.cpu().clone() for number, each in self._costs.items()}
        by_number: dict[int, Tensor] = {}
        for theirs in ranks.collect(mine):
            by_number |= theirs
        costs = torch.cat([by_number[number] for number in sorted(by_number)]).nan_to_num_(0, 0, 0)
        tokens = sum(ranks.collect(int(self._finite_tokens)))
        if 2 * tokens < len(costs):
            return None
        inputs = self._description.inputs
        by_input = {input_: costs[:, place].clone() for place, input_ in enumerate(inputs)}
        fishers = {name: sums.merge(ranks, tokens) for name, sums in self._sums.items()}
        return Sensitivity(by_input, fishers)

    def _note_costs(self, states: States, batch: Batch, costs: dict[str, Tensor]) -> None:
        """An input's cost is the sum of its readers'."""
        nothing = torch.zeros(sum(batch.lengths), device=self._network.device)
        by_input = []
        for input_ in self._description.inputs:
            readers = input_.readers or input_.expert_readers
            by_input.append(sum((costs[name] for name in readers if name in costs), nothing))
        by_sample = torch.stack(by_input, 1).split(batch.lengths)
        for sample, each in zip(batch.samples, by_sample, strict=True):
            self._costs[states.numbers[sample]] = each

    def _listen(self, hooks: ExitStack, batch: Batch, costs: dict[str, Tensor]) -> Callable[[], None]:
        """Hook every linear, so that the way back fills in `costs`. The result completes them."""
        for linear in self._description.linears:
            if not linear.routed:
                module = self._network.module_of(self._block, linear.name)
                hook = partial(self._on_linear, linear.name, batch, costs)
                hooks.enter_context(module.register_forward_hook(hook))
        if not self._description.experts:
            return lambda: None
        experts, taps = routed_experts(self._network, self._index, self._block), _ExpertTaps()
        hooks.enter_context(experts.gating.register_forward_hook(taps.on_gating))
        hooks.enter_context(experts.register_forward_hook(taps.on_experts))
        return partial(self._add_experts, taps, batch, costs)

    def _on_linear(
        self,
        name: str,
        batch: Batch,
        costs: dict[str, Tensor],
        module: nn.Module,
        given: Sequence[Tensor],
        output: Tensor,
    ) -> None:
        inputs = squared_norms(batch.real(given[0].detach()))
        # A row's rounding error goes with the size of its weights.
        steps = squared_norms(module.get_parameter("weight")).to(output.dtype)

        def on_gradient(gradient: Tensor) -> None:
            gradient = batch.real(gradient).nan_to_num(0, 0, 0)
            squares, sums = squared_norms(gradient), self._sums[name]
            sums.add(gradient, squares)
            sums.sizes += (squares * inputs).sum()
            costs[name] = (gradient.square() @ steps).float()

        output.requires_grad_().register_hook(on_gradient)

    def _add_experts(self, taps: "_ExpertTaps", batch: Batch, costs: dict[str, Tensor]) -> None:
        experts = self._description.experts
        assert experts
        if taps.gradient is None:
            return
        tokens, chosen, weights = (batch.real(each.detach()) for each in taps.given)
        inner, *inward = (batch.real(each.view(-1, experts.per_token)) for each in taps.by_slot())
        gradient = batch.real(taps.gradient).nan_to_num(0, 0, 0)
        squares = squared_norms(gradient)
        shares = weights.float().square().nan_to_num(0, 0, 0)

        *gate_and_up, down = experts.names(EXPERT)
        sizes = {}  # [tokens, experts for each token]
        for name, each in zip(gate_and_up, inward, strict=True):
            sizes[name] = each * squared_norms(tokens)[:, None]
            # Without the router's weights, which H has already.
            costs[name] = each.sum(1) / shares.sum(1).clamp(min=1e-12)
        sizes[down], costs[down] = squares[:, None] * shares * inner, squares
        for name, each in sizes.items():
            by_expert = each.new_zeros(len(each), experts.count).scatter_(1, chosen.long(), each)
            self._sums[name].sizes += by_expert.sum(0)
        self._sums[down].add(gradient, squares)


class _ExpertTaps:
    """What one call of the routed experts saw, on the way there and back."""

    def __init__(self) -> None:
        self.given: Sequence[Tensor] = ()
        self.gradient: Tensor | None = None
        # Each has slots, and the squared norms of down's input and of gate's and up's gradients.
        self._groups: list[list[Tensor]] = []

    def on_gating(self, _module: nn.Module, given: Sequence[Tensor], inner: Tensor) -> None:
        slots, *outputs = given
        group = [slots, *[squared_norms(inner)] * (1 + len(outputs))]
        self._groups.append(group)

        def note(place: int, gradient: Tensor) -> None:
            group[place] = squared_norms(gradient)

        for place, output in enumerate(outputs, 2):
            output.requires_grad_().register_hook(partial(note, place))

    def on_experts(self, _module: nn.Module, given: Sequence[Tensor], output: Tensor) -> None:
        self.given = [each.detach() for each in given[:3]]
        output.requires_grad_().register_hook(partial(setattr, self, "gradient"))

    def by_slot(self) -> list[Tensor]:
        slots, *values = map(torch.cat, zip(*self._groups, strict=True))
        order = slots.argsort()
        return [each[order] for each in values]
