"""All that the searches know of the calibration data: for each input X, its second moment H = XᵀX / tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.kernels.gram import add_gram, mirrored

ROWS_AT_ONCE = 2048  # fewer, and adding to H costs more than computing it


@dataclass(frozen=True)
class Statistics:
    """For a batch of inputs of one width: one input of a dense layer, or that of several experts."""

    moments: Tensor  # float32 [batch, columns, columns]
    tokens: tuple[int, ...]
    peaks: Tensor  # [batch], the largest magnitude seen

    def without_overflow(self) -> list[int]:
        """Replace each H that is not finite by the identity, in place, and say which."""
        broken: list[int] = (~self.moments.sum((1, 2)).isfinite()).nonzero().flatten().tolist()
        for entry in broken:
            self.moments[entry].zero_().diagonal().fill_(1)
        return broken


class Accumulator:
    """Sums over micro-batches. Its totals are plain sums, so those of several workers can be added too."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self.total = torch.zeros(columns, columns, device=device)
        self.peak = torch.zeros((), device=device)
        self.tokens = 0
        self._waiting: list[Tensor] = []

    def add(self, rows: Tensor, weights: Tensor | None = None) -> None:
        """rows [tokens, columns]; an error on a token counts as if multiplied by its weight."""
        if len(rows):
            self.peak = self.peak.maximum(rows.amax().maximum(-rows.amin()))
            self.tokens += len(rows)
            self._waiting.append(rows if weights is None else rows * weights[:, None].to(rows.dtype))
        if sum(map(len, self._waiting)) >= ROWS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            add_gram(self.total, torch.cat(self._waiting) if len(self._waiting) > 1 else self._waiting[0])
            self._waiting = []


def statistics_of(accumulators: Sequence[Accumulator]) -> Statistics:
    for each in accumulators:
        each.flush()
    moments = torch.stack([mirrored(each.total).div_(max(each.tokens, 1)) for each in accumulators])
    peaks = torch.stack([each.peak for each in accumulators])
    return Statistics(moments, tuple(each.tokens for each in accumulators), peaks)
