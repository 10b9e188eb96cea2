"""Channel scales that narrow each group's range: a factor for each column, and a sign.

AWQ's scales follow one formula for all columns. These corrections are our own. They minimise the loss that GPTQ is
expected to leave, Σ rows' costs · range² · Σ columns' costs, where a norm of a high power stands for the peak.
Weights are float32 [groups, rows, span].
"""

import math
from functools import cache

import torch
from torch import Tensor

from bitlathe.core.system.transfers import upload

POWER = 8
SMALLEST = 1e-3  # of a group's peak. Smaller weights would give denormal powers, which are slow
FACTOR_STEPS, MOST_FACTOR = 12, 2.0
SIGN_STEPS, SIGN_STARTS = 40, 8


def narrowing_scales(weights: Tensor, row_costs: Tensor, column_costs: Tensor, *, signed: bool) -> Tensor:
    """Multipliers [groups, span]. `row_costs` are [rows], and `column_costs` [groups, span]."""
    powers = weights.abs()
    peaks = powers.amax(-1, keepdim=True).clamp_(min=1e-30)
    powers.div_(peaks).clamp_(min=SMALLEST).square_().square_().square_()
    costs = row_costs[:, None] * (peaks / peaks.amax(1, keepdim=True)).square()
    factors = _factors(powers, costs, column_costs[..., None])
    if signed:
        factors *= _signs(powers.mul_(factors.mT.pow(POWER)).copysign_(weights), costs)
    return factors[..., 0]


def _factors(powers: Tensor, row_costs: Tensor, column_costs: Tensor) -> Tensor:
    """[groups, span, 1]. Each step goes to where the loss's gradient would vanish if the ranges stayed."""
    factors = torch.ones_like(column_costs)
    for _ in range(FACTOR_STEPS):
        sums = powers @ factors.pow(POWER)
        losses = row_costs * sums.pow(2 / POWER)
        pulls = powers.mT @ (losses / sums)  # of each column on the ranges
        factors = (column_costs / pulls).pow(1 / (POWER + 2))
        factors = (factors / factors.log().mean(1, keepdim=True).exp()).nan_to_num(1, 1, 1)
        factors.clamp_(1 / MOST_FACTOR, MOST_FACTOR)
    return factors


def _signs(powers: Tensor, row_costs: Tensor) -> Tensor:
    """Signs [groups, span, 1] that put each row's largest weights on one side, which a zero point can use.

    Pairs of columns pull to agree or to differ. A few random starts follow those pulls, and the best one wins.
    """
    sums = powers.abs().sum(-1, keepdim=True)
    shares = powers.mul_(row_costs.sqrt() * sums.pow(1 / POWER - 1))
    pulls = shares.mT @ shares
    pulls.diagonal(dim1=1, dim2=2).zero_()
    span = pulls.shape[-1]
    pulls /= (torch.linalg.matrix_norm(pulls, keepdim=True) / math.sqrt(span)).clamp(min=1e-30)
    signs = _starts(span, pulls.device).expand(len(pulls), -1, -1)
    for _ in range(SIGN_STEPS):
        signs = signs.baddbmm(pulls, signs, alpha=0.5).clamp_(-1, 1)
    signs = 1 - 2 * (signs < 0).float()
    best = (pulls @ signs * signs).sum(1, keepdim=True).argmax(2, keepdim=True)
    return signs.gather(2, best.expand(-1, span, -1))


@cache
def _starts(span: int, device: torch.device) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return upload(0.1 * torch.randn(span, SIGN_STARTS, generator=generator, device="cpu"), device)
