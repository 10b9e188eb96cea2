"""A solved linear's way to the host, with its errors. The host waits once for a whole batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.methods.grids import round_to_nearest
from bitlathe.core.methods.losses import ErrorMeter, Errors
from bitlathe.core.methods.quantizers.base import Problem, Solution
from bitlathe.core.methods.quantizers.registry import grid_quantizer
from bitlathe.core.system.shares import TILE
from bitlathe.core.system.transfers import download

# About how many rows a linear's errors are measured on. All would cost as much as its solve.
EXPERT_ROWS, DENSE_ROWS = 64, 1024


class LinearResult(NamedTuple):
    weight: QuantizedWeight
    errors: Errors
    kl: float | None


def results_of(
    problem: Problem, solution: Solution, meter: ErrorMeter, band: int, *, is_plain: bool
) -> Callable[[], list[LinearResult]]:
    """Measure a solution and send it to the host. The function returned waits for it.

    `is_plain` says that the solution is plain rounding, with which it is otherwise compared.
    """
    figures = _measure(problem, solution, meter, _bands(problem, band), is_plain)
    stack = solution.stack
    count, arrival = len(stack.tensors), download(*stack.tensors, *figures)
    # The closure must hold nothing on the device.
    template = stack.with_tensors(torch.empty(0, device="cpu") for _ in range(count))

    def results() -> list[LinearResult]:
        tensors = arrival()
        weights = template.with_tensors(tensors[:count])
        energies = tensors[count].tolist()
        kls = tensors[count + 1].tolist() if len(tensors) > count + 1 else [None] * len(energies)
        errors = [Errors.of(each) for each in energies]
        return [LinearResult(weights.entry(i), errors[i], kls[i]) for i in range(len(errors))]

    return results


def _bands(problem: Problem, band: int) -> list[slice]:
    """The rows that are measured at a time. They are a sample, unless a G ties them together."""
    rows = problem.target.shape[1]
    if problem.fisher and problem.fisher.tiles:
        stride = 1
    elif problem.routed:
        stride = max(1, rows // EXPERT_ROWS)
    else:
        stride = rows // DENSE_ROWS | 1  # odd, or it could meet the same few rows of every head
    step = max(1, band // 2 // TILE) * TILE * stride  # measuring takes twice solving's copies
    return [slice(start, start + step, stride) for start in range(0, rows, step)]


def _measure(
    problem: Problem, solution: Solution, meter: ErrorMeter, bands: list[slice], is_plain: bool
) -> list[Tensor]:
    """Each entry's `ErrorMeter.energies`, and then its KL if the Fisher information is known."""
    fisher, all_rows = problem.fisher, range(problem.target.shape[1])
    measured = sum(len(all_rows[rows]) for rows in bands)
    grid = grid_quantizer(problem.numbers, [[problem.target]])
    energies, kls = [], []
    for rows in bands:
        target = problem.target[:, rows].float()
        result = problem.folded.unscaled_rows(solution.decoded, rows)
        plain = result if is_plain else round_to_nearest(target, grid.rows(rows)).dequantize()
        energies.append(meter.energies(target, result, plain))
        if fisher:
            tiles = fisher.tiles[rows.start // TILE : rows.stop // TILE]
            kls.append(fisher.sizes * meter.fisher_energy(result.sub_(target), tiles, measured) / 2)
    # The checksum makes the errors NaN wherever a row that was not sampled is.
    total = torch.stack(energies).sum(0) + 0 * solution.checksum[:, None]
    return [total, torch.stack(kls).sum(0)] if fisher else [total]
