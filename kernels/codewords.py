"""The search for codewords: round groups of weights to a step times signed rows of a table.

Trying every codeword at every step would take 16 passes over the table. This takes two. The first finds, in each bin
of codewords of about one length, the one that points most nearly along the weights. Those few tell the best step. The
second finds the nearest of all codewords at that step.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from bitlathe.kernels import codeword_examples
from bitlathe.kernels.twins import twinned

STEPS = 16  # a step is 1, 3, ... or 31 units
SIGN_RUN = 8  # weights that the rule on signs binds together
MOST_BINS, SMALLEST_BIN = 16, 16
CPU_SCORES, GPU_SCORES = 1 << 20, 1 << 26  # at once: what stays near a core's cache, or keeps a GPU busy


@twinned(codeword_examples.for_round_groups)
def round_groups(values: Tensor, costs: Tensor, units: Tensor, table: Tensor, even: bool, search: bool) -> Tensor:
    """Return [groups, size + 1, rows]: each group's signed entries of the table, and after them its step.

    values is [groups, size, rows], so a column is contiguous. A squared error costs its column's `costs`
    [groups, size], which are positive. units is [groups, rows]; without `search` they are the steps. The table
    [codewords, width] is positive, with the shortest codewords first. If `even`, each 8 weights get an even
    number of minus signs.
    """
    groups, size, rows = values.shape
    width = table.shape[1]
    ratios = values / units[:, None]
    ratios *= costs[..., None]
    signs = _signs(ratios, even)
    # From here on, each codeword's columns are an entry of their own.
    pulls, costs = ratios.mul_(signs).reshape(-1, width, rows), costs.reshape(-1, width)

    multiples = torch.ones_like(units)
    if search:
        losses = _step_losses(pulls, costs, table).view(groups, -1, STEPS, rows).sum(1)
        multiples = _greatest(losses.neg_(), STEPS)[1][:, 0] * 2.0 + 1
    chosen = _nearest(pulls, costs, table, multiples.repeat_interleave(size // width, 0))
    levels = table.index_select(0, chosen.flatten()).view(-1, rows, width).mT.reshape(groups, size, rows)
    return torch.cat([signs.mul_(levels), (multiples * units)[:, None]], 1)


def bin_size(codewords: int) -> int:
    return max(SMALLEST_BIN, codewords // MOST_BINS)


def _signs(pulls: Tensor, even: bool) -> Tensor:
    """Where the rule needs it, the weight that it costs least gets the wrong sign."""
    signs = (pulls < 0).float().mul_(-2).add_(1).contiguous()
    if even:
        runs = signs.view(-1, SIGN_RUN, signs.shape[-1])
        _, cheapest = _greatest(pulls.abs().neg_().reshape(runs.shape), SIGN_RUN)
        runs.scatter_(1, cheapest, runs.gather(1, cheapest) * runs.prod(1, keepdim=True))
    return signs


def _step_losses(pulls: Tensor, costs: Tensor, table: Tensor) -> Tensor:
    """[entries, STEPS, rows], but for a term that no step changes. Lengths and angles are weighed by the costs."""
    entries, _, rows = pulls.shape
    multiples = torch.arange(1, 2 * STEPS, 2, dtype=torch.float32, device=pulls.device)
    factors = torch.stack([multiples.square(), -2 * multiples], 1)
    losses = pulls.new_empty(entries, STEPS, rows)
    for some, bands in _tiles(pulls, table):
        lengths = (costs[some] @ table.square().T).sqrt_()
        directions = table / lengths[..., None]
        for band in bands:
            along, best = _greatest(directions @ pulls[some, :, band], bin_size(len(table)))
            length = lengths.gather(1, best.flatten(1))
            terms = torch.stack([length.square(), length * along.flatten(1)], 1)
            by_bin = factors.expand(len(terms), -1, -1) @ terms
            losses[some, :, band] = by_bin.view(len(terms), STEPS, *best.shape[1:]).amin(2)
    return losses


def _nearest(pulls: Tensor, costs: Tensor, table: Tensor, multiples: Tensor) -> Tensor:
    """The codewords' numbers [entries, rows]."""
    vectors = torch.cat([pulls, multiples[:, None] / -2], 1)
    chosen = torch.empty_like(multiples, dtype=torch.int64)
    for some, bands in _tiles(pulls, table):
        squares = costs[some] @ table.square().T
        codewords = torch.cat([table.expand(len(squares), -1, -1), squares[..., None]], 2)
        for band in bands:
            chosen[some, band] = _greatest(codewords @ vectors[some, :, band], len(table))[1][:, 0]
    return chosen


def _tiles(pulls: Tensor, table: Tensor) -> Iterator[tuple[slice, list[slice]]]:
    """Runs of entries, each with its bands of rows."""
    entries, width, rows = pulls.shape
    at_once = (GPU_SCORES if pulls.is_cuda else CPU_SCORES * torch.get_num_threads()) // len(table)
    step = max(1, at_once // max(rows, 2 * width))  # an entry's own table takes as much as some rows' scores
    bands = [slice(start, start + at_once) for start in range(0, rows, at_once)]
    for first in range(0, entries, step):
        yield slice(first, first + step), bands


def _greatest(scores: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """The greatest of each `run` in the middle dimension of [entries, count, rows], and its place among the count.

    On a CPU, pooling with the rows as channels is vectorised, and five times as fast as `max`.
    """
    greatest, places = max_pool2d(scores[:, :, None].permute(0, 3, 1, 2), (run, 1), return_indices=True)
    return greatest[..., 0].mT, places[..., 0].mT
