"""What rounding each linear would add to the model's KL at each width, predicted with no solve.

An error costs what methods/sensitivity.py says, with a column's Cholesky pivot in the place of its
entry in H's diagonal, since that is what GPTQ leaves.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.core.architecture.description import Input, numbered
from bitlathe.core.events import Event
from bitlathe.core.formats.exl2.layout import GROUP, WIDTHS
from bitlathe.core.formats.tensor_types import TensorTypes
from bitlathe.core.methods.hessian import damped, factor
from bitlathe.core.methods.quantizers.exl2 import score_scale_codes, unit_for
from bitlathe.core.methods.sensitivity import Fisher
from bitlathe.core.methods.statistics import Statistics
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.planning.measurements import KlEstimate
from bitlathe.core.run.block.memory import SolveBackoff
from bitlathe.core.run.block.observe import Observed, routed_experts
from bitlathe.core.run.block.routing import RoutedTokens
from bitlathe.core.run.block.type_estimate import costs_of_columns, type_losses

SAMPLED_ROWS = 64


def estimate_kl(
    block: LoadedBlock, observed: Observed, fishers: Mapping[str, Fisher], types: TensorTypes | None = None
) -> Generator[Event, None, dict[str, KlEstimate]]:
    """An estimate for each linear of the block, also in each of any `types`. This uses up the sums of `observed`."""
    network, description = block.network, block.description
    totals: dict[str, Tensor] = {}  # [widths, groups], summed over experts
    by_type: dict[str, Tensor] = {}  # [types]

    def add(measured: Sequence[tuple[Input, Sequence[str], Statistics]], numbers: Sequence[int]) -> None:
        """All is predicted before any is added, or an attempt that runs out of memory would count twice."""
        of_widths: dict[str, Tensor] = {}
        of_types: dict[str, Tensor] = {}
        for input_, names, statistics in measured:
            of_widths |= _predict(block, fishers, names, numbers, statistics)
            if types and names:
                of_types |= _predict_types(block, fishers, names, numbers, statistics, types, input_.per_expert)
        for sums, losses in ((totals, of_widths), (by_type, of_types)):
            for name, each in losses.items():
                sums[name] = each + sums.get(name, 0)

    for input_ in list(observed.sums):
        add([(input_, input_.readers, observed.sums.pop(input_).statistics())], [0])
    if observed.spill and description.down:
        inward, down = (input_ for input_ in description.inputs if input_.expert_readers)
        routed = RoutedTokens([observed.spill])
        module = routed_experts(network, block.index, block.module)

        def attempt(numbers: Sequence[int]) -> Iterator[Event]:
            outer, inner = routed.statistics(numbers, module, network.device, outer=True)
            assert outer
            add([(inward, inward.expert_readers, outer), (down, down.expert_readers, inner)], numbers)
            yield from ()

        experts = range(description.down.count)
        yield from SolveBackoff(block.backoff).over_experts(experts, description.down, attempt)
    estimates = {name: _estimate(losses) for name, losses in totals.items()}
    for name, losses in by_type.items():
        assert types
        estimates[name].types = dict(zip(types.names, _four_digits(losses / 2), strict=True))
    return estimates


def _predict_types(
    block: LoadedBlock,
    fishers: Mapping[str, Fisher],
    names: Sequence[str],
    numbers: Sequence[int],
    statistics: Statistics,
    types: TensorTypes,
    per_expert: bool,
) -> dict[str, Tensor]:
    """The losses [types] of an input's readers, summed over the experts in `numbers`."""
    column_costs = costs_of_columns(statistics, per_expert)
    found = {}
    for name in names:
        fisher = fishers[name].to(block.network.device, list(numbers))
        weights = [block.weights[f"{numbered(name, number)}.weight"] for number in numbers]
        losses = type_losses(types, weights, fisher.row_costs(len(weights[0])), column_costs)
        found[name] = (losses @ fisher.sizes).cpu().double().nan_to_num(0, 0, 0)
    return found


def _predict(
    block: LoadedBlock,
    fishers: Mapping[str, Fisher],
    names: Sequence[str],
    numbers: Sequence[int],
    statistics: Statistics,
) -> dict[str, Tensor]:
    """The losses [widths, groups] of an input's readers, summed over the experts in `numbers`."""
    if not names:
        return {}
    statistics.reset_overflowed()
    factored = factor(damped(statistics))  # a solve's further damping would be counted as loss
    column_costs = factored.importance / factored.importance.shape[1]  # about the damped H's trace
    found = {}
    for name in names:
        fisher, losses = fishers[name].to(block.network.device, []), []
        for number, order, costs in zip(numbers, factored.order, column_costs, strict=True):
            weight = block.weights[f"{numbered(name, number)}.weight"]
            by_group = group_losses(weight, order, fisher.row_costs(len(weight)), costs)
            losses.append(by_group * fisher.sizes[number])
        found[name] = torch.stack(losses).sum(0).cpu().double().nan_to_num(0, 0, 0)
    return found


def group_losses(weight: Tensor, order: Tensor, row_costs: Tensor, column_costs: Tensor) -> Tensor:
    """The losses [widths, groups], where a squared error costs its row's times its column's."""

    def grouped(matrix: Tensor) -> Tensor:
        padded = pad(matrix.index_select(1, order), (0, -len(order) % GROUP))
        return padded.view(len(matrix), -1, GROUP)

    groups = grouped(weight).float()
    peaks = groups.abs().amax(-1)
    # Errors go with the square of a group's peak. Sampled rows give the factor, all rows the peaks.
    some = slice(None, None, max(1, len(weight) // SAMPLED_ROWS))
    sample, costs = groups[some].transpose(0, 1).contiguous(), grouped(column_costs[None])[0]
    errors = []
    for bits in WIDTHS:
        by_code = score_scale_codes(sample, costs, unit_for(peaks.amax(0), bits), bits)
        errors.append(by_code.amin(1).sum(-1))
    sampled_peaks = peaks[some].square().sum(0).clamp(min=1e-30)
    return torch.stack(errors) / sampled_peaks * (row_costs @ peaks.square())


def _estimate(losses: Tensor) -> KlEstimate:
    shares = losses.div(losses.sum(1, keepdim=True).clamp(min=1e-300)).mean(0)
    falling = shares.sort(descending=True).values
    return KlEstimate(kl=_four_digits(losses.sum(1) / 2), shares=_four_digits(falling))


def _four_digits(values: Tensor) -> tuple[float, ...]:
    return tuple(float(f"{value:.4g}") for value in values.tolist())
