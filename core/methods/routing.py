"""The tokens that reached a block's experts. H for all of them at once would not fit, so it is formed when needed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from bitlathe.core.methods.statistics import Accumulator, Statistics, statistics_of
from bitlathe.core.models.experts import Expert, slots_by_expert
from bitlathe.core.models.states import read_rows, write_rows

BORROWED_WEIGHT = 0.5  # of the mean routing weight: an expert's own tokens say more than the layer's


class RoutedTokens:
    """Inputs and routing, spilled to a file one micro-batch after another."""

    def __init__(self, path: Path, experts: int) -> None:
        self._path, self._experts = path, experts
        self._sizes: list[int] = []
        self._counts = torch.zeros(experts, dtype=torch.int64, device="cpu")
        path.write_bytes(b"")

    def add(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> None:
        """tokens [n, hidden]; chosen and weights [n, experts for each token]."""
        chosen = chosen.cpu().long()
        with self._path.open("ab") as file:
            for rows in (tokens, chosen, weights.float()):
                write_rows(file, rows)
        self._sizes.append(len(tokens))
        self._counts += chosen.flatten().bincount(minlength=self._experts)
        self._per_token = chosen.shape[1]

    @property
    def counts(self) -> list[int]:
        return self._counts.tolist()

    def statistics(self, numbers: Sequence[int], experts: Sequence[Expert]) -> tuple[Statistics, Statistics]:
        """Of these experts' inputs, and of their down projections' inputs, weighted as the router weighs them.

        An expert with fewer tokens than columns borrows the difference from tokens all over the layer.
        """
        gate = experts[0].gate
        outer, inner = ([Accumulator(size, gate.device) for _ in experts] for size in gate.shape[::-1])
        counts, total = self.counts, sum(self._sizes)
        for tokens, slots, weights in self._chunks(gate):
            for number, expert, outer_sum, inner_sum in zip(numbers, experts, outer, inner, strict=True):
                own = slots[number].to(gate.device, non_blocking=True)
                rows, pull = tokens.index_select(0, own // self._per_token), weights[own]
                if (lacking := max(gate.shape) - counts[number]) > 0:
                    borrowed = tokens[:: max(1, total // lacking)]
                    rows = torch.cat([rows, borrowed])
                    pull = torch.cat([pull, (weights.mean() * BORROWED_WEIGHT).expand(len(borrowed))])
                outer_sum.add(rows, pull)
                inner_sum.add(expert.inner(rows), pull)
        return statistics_of(outer), statistics_of(inner)

    def _chunks(self, like: Tensor) -> Iterator[tuple[Tensor, tuple[Tensor, ...], Tensor]]:
        with self._path.open("rb") as file:
            for size in self._sizes:
                tokens = read_rows(file, size, like.shape[1], like.dtype, like.device)
                chosen = read_rows(file, size, self._per_token, torch.int64, torch.device("cpu"))
                weights = read_rows(file, size, self._per_token, torch.float32, like.device)
                yield tokens, slots_by_expert(chosen, self._experts), weights.flatten()
