"""All that the methods know of the data: for each input X, its Hessian H = XᵀX / tokens."""

import math
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from bitlathe.core.system.ranks import Ranks
from bitlathe.core.system.transfers import upload
from bitlathe.kernels.gram import add_gram, mirror, product
from bitlathe.kernels.gram_int8 import add_gram_int8, suits_int8

STRIDE = 3  # odd, or it would meet every sample's first token
FEWEST_TOKENS, FEWEST_FOR_A_COLUMN = 8192, 5  # that a stride must leave


@dataclass(frozen=True)
class Drift:
    """How the quantized model's X goes with D, the original model's values less its own."""

    cross: Tensor  # DᵀX / tokens, [batch, D's width, columns]
    noise: Tensor  # the same with half of the tokens negated, which leaves what chance put there
    of_output: bool  # D is in what the linear adds to the residual stream; else in its input


@dataclass(frozen=True)
class Statistics:
    """What was measured of a batch of inputs: a dense layer's, or that of several experts."""

    moments: Tensor  # float32 [batch, columns, columns]
    tokens: tuple[int, ...]
    peaks: Tensor | None  # [batch, columns], the largest magnitudes seen
    drift: Drift | None = None
    unweighted: Tensor | None = None  # the moments with all tokens alike, for reporting errors

    @property
    def plain(self) -> Tensor:
        return self.moments if self.unweighted is None else self.unweighted

    def reset_overflowed(self) -> list[int]:
        """Replace each H that is not finite by the identity, in place, and say which."""
        totals = self.moments.sum((1, 2)).tolist()
        broken = [entry for entry, total in enumerate(totals) if not math.isfinite(total)]
        for entry in broken:
            self.moments[entry].zero_().diagonal().fill_(1)
            if self.unweighted is not None:
                self.unweighted[entry] = self.moments[entry]
            if self.drift:
                self.drift.cross[entry] = self.drift.noise[entry] = 0
        return broken


def stride_for(tokens: int, columns: int) -> int:
    """The stride for a method that only picks scales and grids, and needs less of H than GPTQ."""
    return STRIDE if tokens >= STRIDE * max(FEWEST_TOKENS, FEWEST_FOR_A_COLUMN * columns) else 1


class Accumulator:
    """Sums over micro-batches, and over workers, for a batch of inputs."""

    def __init__(
        self,
        columns: int,
        device: torch.device,
        drift_width: int = 0,
        batch: int = 1,
        *,
        peaks: bool = False,
        stride: int = 1,
    ) -> None:
        """With a `stride`, H is estimated from one token in so many."""
        self._stride = stride
        self._total = torch.zeros(batch, columns, columns, device=device)
        # One sum for each half of the tokens.
        self._cross = torch.zeros(2, batch, drift_width, columns, device=device)
        self.peaks = torch.zeros(batch, columns, device=device) if peaks else None
        self._tokens = [0] * batch
        self._emphasized: list[Tensor] = []

    def add(
        self,
        rows: Tensor,
        weights: Tensor | None = None,
        drift: Tensor | None = None,
        entry: int = 0,
    ) -> None:
        """Add `rows` [tokens, columns]. An error on a token counts as if multiplied by its weight.

        A `drift` with fewer rows is that of the leading tokens.
        """
        if not len(rows):
            return
        given, peaks = rows, None
        self._tokens[entry] += len(rows)
        if weights is not None:
            weights = upload(weights[:, None].to(rows.dtype), rows.device)
            rows = rows * weights
            drift = None if drift is None else drift * weights[: len(drift)]
        some = rows[:: self._stride]
        some = rows if len(some) == len(rows) else some * math.sqrt(len(rows) / len(some))
        if suits_int8(some):
            peaks = add_gram_int8(self._total[entry], some)
        else:
            add_gram(self._total[entry], some)
        if self.peaks is not None:
            if peaks is None or some is not given:
                peaks = given.amax(0).maximum(-given.amin(0))
            self.peaks[entry].clamp_min_(peaks)
        if drift is not None:
            halves = drift.tensor_split(2), rows[: len(drift)].tensor_split(2)
            for total, moved, inputs in zip(self._cross, *halves, strict=True):
                total[entry].add_(product(moved.T, inputs))

    def emphasize(self, rows: Tensor, weights: Tensor) -> None:
        """Make a few rows count more for the solver, as if each came again, times its weight."""
        self._emphasized.append(rows * upload(weights[:, None].to(rows.dtype), rows.device))

    def merge(self, ranks: Ranks) -> "Accumulator":
        """Take in what the other workers have summed."""
        if ranks.size > 1:
            self._tokens = [sum(each) for each in zip(*ranks.collect(self._tokens), strict=True)]
            if self.peaks is not None:
                self.peaks.copy_(torch.stack(ranks.collect(self.peaks.cpu())).amax(0))
            everyones = ranks.collect([each.cpu() for each in self._emphasized])
            self._emphasized = [upload(each, self._total.device) for each in chain(*everyones)]
            for total in (self._total, self._cross):
                if total.numel():
                    ranks.add_up(total)
        return self

    def statistics(self, drift_of_output: bool = False) -> Statistics:
        """This uses the sums up: a second copy of a wide H may not fit."""
        tokens = torch.tensor(self._tokens, device="cpu").clamp(min=1)[:, None, None]
        tokens = upload(tokens, self._total.device)
        unweighted = None
        if self._emphasized:
            unweighted = self._total / tokens
            mirror(unweighted)
            add_gram(self._total[0], torch.cat(self._emphasized))
        mirror(self._total)
        drift = None
        if self._cross.numel():
            first, second = self._cross.div_(tokens)
            drift = Drift(first + second, first - second, drift_of_output)
        moments = self._total.div_(tokens)
        return Statistics(moments, tuple(self._tokens), self.peaks, drift, unweighted)
