"""What a rotation of each head's values does to weights and to their Hessians. rotations.py learns it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.core.architecture.description import Rows

AT_ONCE = 1 << 22  # weights that are copied


class Rotation(NamedTuple):
    """Each head's values v become T v. Weights and H are changed in place."""

    matrices: Tensor  # T [heads, size, size]
    inverses: Tensor
    places: Rows

    def undone(self) -> "Rotation":
        return Rotation(self.inverses, self.matrices, self.places)

    def rows(self, weight: Tensor) -> Tensor:
        """The `weight` [rows, columns] that makes the values."""
        _multiply(head_rows(weight, self.places, len(self.matrices)), self.matrices)
        return weight

    def columns(self, weight: Tensor) -> Tensor:
        """A `weight` [rows, columns] that reads them."""
        return self._by_query(weight.T, self.inverses.mT).T

    def hessian(self, hessian: Tensor) -> Tensor:
        """That weight's H [1, columns, columns]."""
        self._by_query(self._by_query(hessian[0], self.matrices).T, self.matrices)
        return hessian

    def peaks(self, peaks: Tensor) -> Tensor:
        """A bound on its inputs [1, columns]."""
        return self._by_query(peaks.T.clone(), self.matrices.abs()).T

    def tiles(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        """New tiles of the values' G. A head may reach into the next tile."""
        starts = [0, *accumulate(map(len, tiles))]
        rotated = []
        for here, tile in enumerate(tiles):
            back = tile.new_zeros(starts[-1], len(tile))  # these columns of T⁻¹
            back.diagonal(-starts[here]).fill_(1)
            self.undone().rows(back)
            near = [(each, back[starts[i] : starts[i + 1]]) for i, each in enumerate(tiles) if abs(i - here) <= 1]
            rotated.append(torch.stack([part.T @ each @ part for each, part in near]).sum(0))
        return rotated

    def _by_query(self, matrix: Tensor, factors: Tensor) -> Tensor:
        by_head = matrix.unflatten(0, (-1, self.places.run))
        _multiply(by_head, factors.repeat_interleave(self.places.repeat, 0))
        return matrix


def head_rows(weight: Tensor, places: Rows, heads: int) -> Tensor:
    """A view [heads, size, columns] of the rows that make the values."""
    return weight[places.start :].unfold(0, places.run, places.stride or places.run)[:heads].mT


def head_columns(weight: Tensor, places: Rows) -> Tensor:
    """A copy [heads, rows * query heads of each, size] of a weight that reads the values."""
    by_head: Tensor = weight.unflatten(1, (-1, places.repeat, places.run)).transpose(0, 1)
    return by_head.flatten(1, 2).contiguous()


def _multiply(by_head: Tensor, factors: Tensor) -> None:
    at_once = max(1, AT_ONCE // by_head[0].numel())
    for some, by in zip(by_head.split(at_once), factors.split(at_once), strict=True):
        some.copy_(by @ some)
