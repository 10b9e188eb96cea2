"""A few steps on the gains of a solved model, each on text that it has not seen.

Tuning what a format stores in floating point follows QuIP# (Tseng et al., arXiv:2402.04396). A gradient is divided by
the root of the empirical Fisher information's diagonal. That is summed token by token, so one batch gives a steady
estimate. There are too few steps to search for a learning rate, so it is measured.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

DAMPING = 0.1  # of the median square: a gain that few tokens reach is not moved by chance
POWER = 0.75
TRIAL = 0.01  # the root mean square of a trial step, which is far enough for its rounding not to count
REACH = 0.01  # how far the first step moves the predictions, as a share of their KL from the original's
SLOWER, FASTER = 0.4, 3.0  # the most that one batch changes the rate
LARGEST = 0.2  # of a gain's logarithm


@dataclass
class Descent:
    """All are float32 [gains] on the host."""

    logarithms: Tensor
    squares: Tensor  # of the gradients, summed over all tokens so far
    last: Tensor  # the direction of the last step
    best: Tensor  # the logarithms with the least held-out KL so far

    @staticmethod
    def start(count: int) -> "Descent":
        return Descent(*(torch.zeros(count, device="cpu") for _ in range(4)))

    def direction(self, gradients: Tensor, squares: Tensor, step: int) -> Tensor:
        """This takes in a batch's sums. Steps count from 1."""
        self.squares += squares.nan_to_num(0, 0, 0)
        reached = self.squares[self.squares > 0]
        floor = DAMPING * reached.median() if len(reached) else 1.0
        return (-gradients / ((self.squares + floor) / step).pow_(POWER)).nan_to_num_(0, 0, 0)

    def slope(self, gradients: Tensor) -> float:
        """Along the last step."""
        return float((gradients * self.last).nan_to_num_(0, 0, 0).sum(dtype=torch.float64))

    def moved(self, direction: Tensor, rate: float) -> Tensor:
        return self.logarithms.add(direction, alpha=rate).clamp_(-LARGEST, LARGEST)

    def move(self, direction: Tensor, rate: float) -> None:
        self.logarithms, self.last = self.moved(direction, rate), direction


def trial_rate(direction: Tensor) -> float:
    return TRIAL / (float(direction.double().square().mean().sqrt()) or 1)


def first_rate(curvature: float, kl: float) -> float:
    """A step at a rate r moves the predictions by a KL of `curvature` · r²."""
    return math.sqrt(REACH * kl / curvature) if curvature > 0 and kl > 0 else 0.0


def next_rate(rate: float, curvature: float, slope: float, step: int) -> float:
    """New text's `slope` along the last step tells how long that should have been. Later batches count for less."""
    if not rate:
        return 0.0
    wanted = 1 - slope / (2 * curvature * rate)
    return rate * math.pow(min(max(wanted, SLOWER), FASTER), 1 / (step - 1))
