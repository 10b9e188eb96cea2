"""`round_groups` in one launch. A program owns one group of some rows, and multiplies them by a bin at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitlathe.kernels.codewords import SIGN_RUN, STEPS, bin_size

ROWS = 64
LANES = 16  # the least depth of a product. The first SIGN_RUN hold weights, and the rest zeros


def round_groups(values: Tensor, costs: Tensor, units: Tensor, table: Tensor, even: bool, search: bool) -> Tensor:
    (groups, size, rows), (codewords, width) = values.shape, table.shape
    rounded = values.new_empty(groups, size + 1, rows)
    _round[(groups * triton.cdiv(rows, ROWS),)](
        *(each.contiguous() for each in (values, costs, units, table)),
        rounded,
        rows,
        SIZE=size,
        CODEWORDS=codewords,
        WIDTH=width,
        BIN=bin_size(codewords),
        EVEN=even,
        SEARCH=search,
        STEPS=STEPS,
        RUN=SIGN_RUN,
        PRECISION="ieee" if torch.version.hip else "tf32x3",
        LANES=LANES,
        ROWS=ROWS,
        num_warps=4,
        num_stages=1,
        enable_fp_fusion=True,
    )
    return rounded


@triton.jit
def _pulls(
    places: tl.tensor, mask: tl.tensor, cost: tl.tensor, unit: tl.tensor, lane: tl.tensor, EVEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A run's weights, in units and times their costs, with their signs taken out; and those signs."""
    ratios = tl.load(places, mask, other=0.0) / unit[:, None] * cost[None, :]
    signs = tl.where(ratios < 0, -1.0, 1.0)
    if EVEN:
        odd = tl.sum((ratios < 0).to(tl.int32), 1) % 2 == 1
        sizes = tl.where(tl.abs(ratios) < float("inf"), tl.abs(ratios), 0.0)  # a damaged run keeps the rule too
        cheapest = tl.argmin(tl.where(mask, sizes, float("inf")), 1)
        signs = tl.where(odd[:, None] & (lane[None, :] == cheapest[:, None]), -signs, signs)
    return ratios * signs, signs


@triton.jit
def _bin(
    table: tl.tensor, numbers: tl.tensor, entry: tl.tensor, cost: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Codewords [lanes, numbers], zero in the lanes of the run's other codeword, and their squared lengths."""
    own = (entry >= 0) & (entry < WIDTH)
    codewords = tl.load(table + numbers[None, :] * WIDTH + entry[:, None], own[:, None], other=0.0)
    return codewords, tl.sum(codewords * codewords * cost[:, None], 0)


@triton.jit
def _round(
    values: tl.tensor,
    costs: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    rounded: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    CODEWORDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BIN: tl.constexpr,
    EVEN: tl.constexpr,
    SEARCH: tl.constexpr,
    STEPS: tl.constexpr,
    RUN: tl.constexpr,
    PRECISION: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(rows, ROWS)
    group, row = program // tiles, program % tiles * ROWS + tl.arange(0, ROWS)
    lane, in_bin, live = tl.arange(0, LANES), tl.arange(0, BIN), row < rows
    mask = live[:, None] & (lane < RUN)[None, :]
    unit = tl.load(units + group * rows + row, live, other=1.0)
    sources = values + (group * SIZE + lane[None, :]) * rows + row[:, None]
    results = rounded + (group * (SIZE + 1) + lane[None, :]) * rows + row[:, None]

    multiple = tl.full((ROWS,), 1.0, tl.float32)
    if SEARCH:
        multiples = (2 * tl.arange(0, STEPS) + 1).to(tl.float32)
        losses = tl.zeros((ROWS, STEPS), tl.float32)
        for column in range(0, SIZE, WIDTH):
            start = column // RUN * RUN
            cost = tl.load(costs + group * SIZE + start + lane, lane < RUN, other=0.0)
            pulls, _ = _pulls(sources + start * rows, mask, cost, unit, lane, EVEN)
            least = tl.full((ROWS, STEPS), float("inf"), tl.float32)
            for first in range(0, CODEWORDS, BIN):
                codewords, squares = _bin(table, first + in_bin, lane + start - column, cost, WIDTH)
                lengths = tl.sqrt(squares)
                along = tl.dot(pulls, codewords, input_precision=PRECISION) * (1 / lengths)[None, :]
                farthest = tl.max(along, 1)
                length = tl.max(tl.where(along == farthest[:, None], lengths[None, :], 0.0), 1)
                reach = length[:, None] * multiples[None, :]
                least = tl.minimum(least, reach * (reach - 2 * farthest[:, None]))
            losses += least
        multiple = (2 * tl.argmin(losses, 1) + 1).to(tl.float32)
    tl.store(rounded + (group * (SIZE + 1) + SIZE) * rows + row, multiple * unit, live)

    for column in range(0, SIZE, WIDTH):
        start = column // RUN * RUN
        entry = lane + start - column
        cost = tl.load(costs + group * SIZE + start + lane, lane < RUN, other=0.0)
        pulls, signs = _pulls(sources + start * rows, mask, cost, unit, lane, EVEN)
        # Each place in a bin keeps its own best, so that the places are compared only once.
        best = tl.full((ROWS, BIN), -float("inf"), tl.float32)
        firsts = tl.zeros((ROWS, BIN), tl.int32)
        for first in range(0, CODEWORDS, BIN):
            codewords, squares = _bin(table, first + in_bin, entry, cost, WIDTH)
            scores = tl.dot(pulls, codewords, input_precision=PRECISION) - multiple[:, None] * (squares / 2)[None, :]
            firsts = tl.where(scores > best, first, firsts)
            best = tl.where(scores > best, scores, best)
        chosen = tl.min(tl.where(best == tl.max(best, 1)[:, None], firsts + in_bin[None, :], CODEWORDS - 1), 1)
        own = live[:, None] & ((entry >= 0) & (entry < WIDTH))[None, :]
        levels = tl.load(table + chosen[:, None] * WIDTH + entry[None, :], own, other=0.0)
        tl.store(results + start * rows, levels * signs, own)
