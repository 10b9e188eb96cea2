"""For each head, the change of basis in which its values, and the projection that reads them, round best.

Attention only averages values, so any invertible matrix on their rows can be undone on the output projection's
columns. Liu et al. learn an orthogonal one in "SpinQuant", arXiv:2405.16406. Ours may stretch too, and is learned
from the loss that GPTQ is expected to leave, with no pass through the model.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.core.methods.hessian import diagonal, pick

RATE = 0.5  # of Adam's first step, over the root of a head's size
LONGEST_STEP = 0.5
MOMENTUM, MEMORY = 0.65, 0.99
DAMPING = 0.2  # of the diagonal of the values' G
MOST_STRETCH = 2.0  # |T| |T⁻¹| over a rotation's, since a server's own rounding of the values grows with it
SMALLEST = 0.05  # of a group's peak. Smaller weights would give denormal powers, which are slow
SHORTER_SIDE = 1e-5  # the least sum of its powers, which is the difference of two larger ones


class Grouped(NamedTuple):
    """Each head's part of a linear, and the grids that it will be rounded to."""

    weights: Tensor  # float32
    span: int
    symmetric: bool


def values_fisher(outputs: Tensor) -> Tensor:
    """Each head's G [heads, size, size], if all that its `outputs` [heads, rows, size] write costs alike."""
    fisher = outputs.mT @ outputs
    diagonal(fisher).mul_(1 + DAMPING).add_(1e-4 * diagonal(fisher).mean(-1, keepdim=True))
    return fisher


def learn_rotations(values: Grouped, outputs: Grouped, hessians: Tensor, steps: int) -> Tensor:
    """The matrices T [heads, size, size], for T · values and outputs · T⁻¹. Where none gains, it is the identity.

    `values` are [heads, size, columns]. `outputs` are [heads, rows, size], with a row for each query head that reads
    them. `hessians` [heads, size, size] are of what the outputs read, and damped.
    """
    heads, size, _ = hessians.shape
    fisher = values_fisher(outputs.weights)
    identity = torch.eye(size, device=hessians.device).expand(heads, -1, -1)
    matrices = inverses = identity
    mean, square = torch.zeros_like(hessians), torch.zeros_like(hessians)
    first, _ = _loss(values, outputs, fisher, hessians, identity, identity, 16)
    for step in range(1, steps + 1):
        power = 8 if step <= steps // 2 else 16  # a smoother range first, and then a truer one
        _, gradient = _loss(values, outputs, fisher, hessians, matrices, inverses, power)
        mean.lerp_(gradient.nan_to_num_(0, 0, 0), 1 - MOMENTUM)
        square.lerp_(gradient.square_(), 1 - MEMORY)
        rate = RATE / math.sqrt(size) * (1 - (step - 1) / steps) * math.sqrt(1 - MEMORY**step) / (1 - MOMENTUM**step)
        matrices = matrices - _shortened(rate * mean / square.sqrt().add_(1e-9)) @ matrices
        inverses = torch.linalg.inv_ex(matrices).inverse
    last, _ = _loss(values, outputs, fisher, hessians, matrices, inverses, 16)
    lengths, inverse_lengths = torch.linalg.matrix_norm(matrices), torch.linalg.matrix_norm(inverses)
    gains = (last < first) & (lengths * inverse_lengths < MOST_STRETCH * size)
    return torch.where(gains[:, None, None], matrices * (math.sqrt(size) / lengths)[:, None, None], identity)


def _shortened(steps: Tensor) -> Tensor:
    """With no singular value above LONGEST_STEP, so that T stays invertible."""
    gram = steps.mT @ steps
    bound: Tensor = torch.linalg.matrix_norm(gram @ gram, keepdim=True).pow(1 / 4)
    return steps / (bound / LONGEST_STEP).clamp(min=1)


def _loss(
    values: Grouped, outputs: Grouped, fisher: Tensor, hessians: Tensor, matrices: Tensor, inverses: Tensor, power: int
) -> tuple[Tensor, Tensor]:
    """The logarithm of the two linears' losses multiplied [heads], and half its gradient in A, for T ← (1 + A) T.

    A weight's error goes with the square of its group's range, and costs its pivot: of G for a row of the values,
    and of H for a column of the outputs. `fisher` is that G.
    """
    rows, columns = matrices @ values.weights, outputs.weights @ inverses
    row_squares, row_slopes = _squared_ranges(values._replace(weights=rows), power)
    row_squares = row_squares.view(*rows.shape[:2], -1).sum(-1)
    row_pivots, by_fisher = _pivots(inverses.mT @ fisher @ inverses, row_squares)
    of_values = (row_pivots * row_squares).sum(-1)[:, None, None]
    gradient = (row_pivots[..., None] * (row_slopes @ rows.mT) - by_fisher.mT) / of_values

    column_squares, column_slopes = _squared_ranges(outputs._replace(weights=columns), power)
    column_pivots, by_hessian = _pivots(matrices @ hessians @ matrices.mT, torch.ones_like(row_squares))
    squares, pivots = column_squares.sum(-1)[:, None, None], column_pivots.sum(-1)[:, None, None]
    gradient += by_hessian / pivots - columns.mT @ column_slopes / squares
    return (of_values.log() + squares.log() + pivots.log()).flatten(), gradient


def _squared_ranges(grouped: Grouped, power: int) -> tuple[Tensor, Tensor]:
    """Each group's squared range [heads, groups], and half its gradient. Norms of that `power` stand for peaks."""
    groups = grouped.weights.view(len(grouped.weights), -1, grouped.span)
    sizes = groups.abs()
    peaks = sizes.amax(-1, keepdim=True).clamp_(min=1e-30)
    powers = sizes.div_(peaks).clamp_(min=SMALLEST).square()
    for _ in range(power.bit_length() - 2):
        powers.square_()
    total = powers.sum(-1, keepdim=True)
    signed = powers.copysign_(groups)
    if grouped.symmetric:
        ranges = total.pow(1 / power)
        slopes = signed.mul_(ranges.square() * peaks / total)
    else:
        excess = signed.sum(-1, keepdim=True)  # of the positive side's sum over the negative's
        sums = torch.stack([total + excess, total - excess]).div_(2).clamp_(min=SHORTER_SIDE)
        ends = sums.pow(1 / power)
        ranges = ends.sum(0)
        high, low = ends * ranges * peaks / sums
        slopes = signed.clamp(min=0).mul_(high).addcmul_(signed.clamp_(max=0), low)
    return (ranges * peaks).square_()[..., 0], slopes.div_(sizes).view_as(grouped.weights)


def _pivots(matrices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """M's pivots in GPTQ's order, and half the gradient of their weighted sum in A, for M ← (1 + A) M (1 + A)ᵀ."""
    order = diagonal(matrices).argsort(stable=True)
    back = order.argsort()
    lower, _ = torch.linalg.cholesky_ex(pick(pick(matrices, order).mT, order))
    pivots = diagonal(lower).square()
    weighted = (pivots * weights.gather(1, order))[..., None] * lower.mT
    gradient = torch.linalg.solve_triangular(lower.mT, weighted, upper=True)
    return pivots.gather(1, back), pick(pick(gradient.mT, back).mT, back)
