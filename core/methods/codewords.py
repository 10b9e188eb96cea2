"""GPTQ for codebooks: a group's codewords are chosen together, and later groups make up for their errors.

This is the block form of LDLQ, from Tseng et al., "QuIP#", arXiv:2402.04396. A group's step is chosen only when the
sweep reaches it. On layers of Granite, feedback between the codewords of one group gained nothing, and nor did more
than the diagonal of the group's Hessian.
"""

import torch
from torch import Tensor

from bitlathe.core.methods.hessian import Factor, pick, transposed
from bitlathe.core.methods.quantizers.base import Rounded
from bitlathe.core.methods.quantizers.codebook import CodebookQuantizer, relative

# Earlier columns reach a group through two matmuls: one for those of its own band, and one that the band shares.
CPU_BAND, GPU_BAND = 128, 512


def gptq_by_codewords(weight: Tensor, factor: Factor, quantizer: CodebookQuantizer) -> Rounded:
    """`weight` is float32 [batch, rows, columns]. The factor's order must not split a group."""
    (batch, rows, count), size = weight.shape, factor.span
    assert size == quantizer.span(count)
    # The groups go in the factor's order, but a codeword's columns are neighbours, so each keeps its own order.
    within = factor.order.view(batch, -1, size).argsort()
    places = (within + torch.arange(0, count, size, device=weight.device)[:, None]).flatten(1)
    order = factor.order.gather(1, places)
    groups = order[:, ::size] // size
    inverses, costs = _by_groups(factor, within)
    units = pick(quantizer.least_steps.mT, groups).transpose(0, 1).contiguous()  # [groups, batch, rows]

    errors = pick(transposed(weight), order)  # [batch, columns, rows]: originals, until their rounded values are taken
    levels, steps = torch.empty_like(errors, dtype=torch.bfloat16), errors.new_empty(batch, count // size, rows)
    width = GPU_BAND if weight.is_cuda else CPU_BAND
    for first in range(0, count, width):
        last = min(first + width, count)
        band, some = slice(first, last), slice(first // size, last // size)
        coupling = factor.coupling[:, band].gather(2, places[:, None, :last].expand(-1, last - first, -1))
        coupling = (inverses[:, some] @ coupling.view(batch, -1, size, last)).flatten(1, 2)
        targets = errors[:, band].baddbmm(coupling[..., :first], errors[:, :first])
        found = _sweep(targets, errors[:, band], coupling[..., first:], costs[some], units[some], quantizer)
        levels[:, band].unflatten(1, (-1, size)).copy_(found[:, :, :size])
        steps[:, some] = found[:, :, size]
    del errors
    return Rounded(transposed(pick(levels, order.argsort())), transposed(pick(steps, groups.argsort())), None)


def _by_groups(factor: Factor, within: Tensor) -> tuple[Tensor, Tensor]:
    """What rounding each group at once takes, for its columns in the order `within` [batch, groups, size].

    The first [batch, groups, size, size] turns the factor's coupling into the shift that zeroes the group's terms in
    the sum of squares. The second [groups, batch, size] is what an error then costs in each column.
    """
    batch, groups, size = within.shape
    identity = torch.eye(size, device=within.device)
    own = factor.coupling.view(batch, groups, size, groups, size).diagonal(dim1=1, dim2=3).movedim(-1, 1) + identity
    inverses = torch.linalg.solve_triangular(own, identity, upper=False, unitriangular=True)
    pivots = factor.importance.gather(1, factor.order).view(batch, groups, size, 1)
    costs = relative((pivots * own.square()).sum(2).gather(2, within))
    return inverses.gather(2, within[..., None].expand_as(inverses)), costs.transpose(0, 1).contiguous()


def _sweep(
    targets: Tensor, errors: Tensor, coupling: Tensor, costs: Tensor, units: Tensor, quantizer: CodebookQuantizer
) -> Tensor:
    """A band's levels and steps [batch, groups, size + 1, rows]. The rounded values are taken from `errors`."""
    size, found = costs.shape[-1], []
    for number, (cost, unit) in enumerate(zip(costs, units, strict=True)):
        start = number * size
        group = slice(start, start + size)
        pulled = targets[:, group].baddbmm(coupling[:, group, :start], errors[:, :start])
        found.append(quantizer.round_groups(pulled, cost, unit))
        errors[:, group].addcmul_(*found[-1].split(size, 1), value=-1)
    return torch.stack(found, 1)
