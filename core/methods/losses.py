"""The losses that are reported for each linear. Weights are float32 [batch, rows, columns]."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.core.methods.hessian import chance_in, diagonal
from bitlathe.core.methods.statistics import Statistics
from bitlathe.core.system.devices import fast_dtype
from bitlathe.core.system.shares import TILE
from bitlathe.core.system.transfers import upload
from bitlathe.kernels.gram import gram_products

GRAM_ROWS = 384  # from so many on, a CPU measures a linear faster through XᵀX


class Errors(NamedTuple):
    """Squared output errors over the squared output: of the result and of plain rounding."""

    error: float
    rtn_error: float
    held_out_error: float | None = None
    held_out_rtn_error: float | None = None

    @staticmethod
    def of(energies: Sequence[float]) -> "Errors":
        """The errors from one entry's sums of `ErrorMeter.energies`."""
        error, rtn_error, output, *held_out = energies
        seen = error / max(output, 1e-30), rtn_error / max(output, 1e-30)
        if not held_out:
            return Errors(*seen)
        error, rtn_error, output = held_out
        if output > 0 and math.isfinite(sum(held_out)):
            return Errors(*seen, error / output, rtn_error / output)
        return Errors(*seen)


class ErrorMeter:
    """Measures a batch of inputs' readers. With no statistics, errors are the weights' own."""

    def __init__(self, statistics: Statistics | None, held_out: Tensor | None = None) -> None:
        """`held_out` [batch, tokens, columns] are inputs that took no part in the statistics."""
        self._statistics = statistics
        self._moments = self._coarse = None
        if statistics:  # both are made small, or squares could overflow
            self._moments = statistics.plain / _trace(statistics.plain)[:, None, None]
            self._coarse = self._moments.to(fast_dtype(self._moments.device))
        self._held_out = None
        if held_out is not None:
            self._held_out = held_out / held_out.abs().amax((1, 2), keepdim=True)

    def energies(self, original: Tensor, result: Tensor, plain: Tensor) -> Tensor:
        """tr(X H Xᵀ) for X = the error of `result`, that of `plain`, and `original`.

        The same three on held-out tokens follow. The result [batch, 3 or 6] adds up over bands.
        """
        error = result - original
        plain_error = None if plain is result else plain - original
        if self._moments is not None and error.is_cpu and error.shape[1] >= GRAM_ROWS:
            weights = [error, error if plain_error is None else plain_error, original]
            return gram_products(weights, self._moments, self._held_out).abs().flatten(1)
        # A solved error cancels in H's strong directions, which only float32 resolves.
        ours = _energy(error, self._moments)
        rtn = ours if plain_error is None else _energy(plain_error, self._coarse)
        found = [ours, rtn, _energy(original, self._coarse)]
        if self._held_out is not None:
            ours = _energy_on(self._held_out, error)
            rtn = ours if plain_error is None else _energy_on(self._held_out, plain_error)
            found += [ours, rtn, _energy_on(self._held_out, original)]
        return torch.stack(found, 1)

    def fisher_energy(self, error: Tensor, tiles: Sequence[Tensor], rows: int) -> Tensor:
        """tr(G E H Eᵀ) [batch] for a band of a linear's `rows`, with that band's tiles of G."""
        assert self._statistics
        moments = self._statistics.moments
        chance = [[chance_in(tokens, error.shape[-1])] for tokens in self._statistics.tokens]
        error = error * _trace(moments).rsqrt()[:, None, None]
        # Undamped, H would credit GPTQ with what it fitted to chance.
        unseen = upload(torch.tensor(chance, device="cpu"), error.device) * diagonal(moments)
        output = (error * unseen[:, None]).baddbmm_(error, moments)
        if not tiles:
            return (output * error).sum((1, 2)).abs() / rows
        pairs = zip(tiles, error.split(TILE, 1), strict=True)
        weighted = torch.cat([tile @ part for tile, part in pairs], 1)
        return (output * weighted).sum((1, 2)).abs()


def _trace(moments: Tensor) -> Tensor:
    return diagonal(moments).sum(-1).clamp(min=1e-30)


def _energy(weight: Tensor, moments: Tensor | None) -> Tensor:
    output = weight if moments is None else weight.to(moments.dtype) @ moments
    return (output * weight).sum((1, 2)).abs()


def _energy_on(tokens: Tensor, weight: Tensor) -> Tensor:
    return (tokens @ weight.to(tokens.dtype).mT).float().square_().sum((1, 2))
