"""What a quantizer is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from bitlathe.core.formats.numbers import Numbers
from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.methods.hessian import Factor
from bitlathe.core.methods.scaled import FoldedScales
from bitlathe.core.methods.sensitivity import Fisher

BY_ROW = (
    "codes",
    "scales",
    "zeros",
    "scale_codes",
    "minimums",
    "minimum_codes",
)  # a weight's tensors that have its rows
W = TypeVar("W", bound=QuantizedWeight)


@dataclass(frozen=True)
class Problem:
    """One dense linear, or one linear in several experts."""

    modules: list[str]
    unit: str  # the linears that a server fuses have the same
    routed: bool
    target: Tensor  # the unscaled weights [batch, rows, columns] that are to be approximated
    folded: FoldedScales
    numbers: Numbers
    fisher: Fisher | None  # by which the error's KL is estimated
    tiles: Sequence[Tensor]  # of the G that it is solved with, if any


@dataclass(frozen=True)
class Rounded:
    """A batch of weights on their grids."""

    levels: Tensor  # counted from zero, in bfloat16, which holds every level of 8 bits
    scales: Tensor  # [batch, rows, groups]
    zeros: Tensor | None  # the same; floats have none

    def dequantize(self) -> Tensor:
        groups: Tensor = self.levels.unflatten(-1, (self.scales.shape[-1], -1)).float()
        return groups.mul_(self.scales[..., None]).flatten(-2)

    def rows(self, chosen: Tensor | slice) -> Self:
        zeros = None if self.zeros is None else self.zeros[:, chosen]
        return replace(self, levels=self.levels[:, chosen], scales=self.scales[:, chosen], zeros=zeros)

    @staticmethod
    def joined(parts: Sequence["Rounded"]) -> "Rounded":
        """The parts, one below the other."""
        if len(parts) == 1:
            return parts[0]
        levels = torch.cat([each.levels for each in parts], 1)
        scales = torch.cat([each.scales for each in parts], 1)
        zeros = [each.zeros for each in parts if each.zeros is not None]
        return replace(parts[0], levels=levels, scales=scales, zeros=torch.cat(zeros, 1) if zeros else None)


class Solution(NamedTuple):
    stack: QuantizedWeight  # the batch as one weight, whose `entry` gives each
    decoded: Callable[[slice], Tensor]  # some rows of the scaled weights [batch, rows, columns]
    checksum: Tensor  # [batch], finite only where all of the weight is


class AnySolver(Protocol):
    """What a quantizer needs of `solver.Solver`, whose methods in turn ask it for grids."""

    factor: Factor | None

    def solve(self, weight: Tensor, quantizer: Any, tiles: Sequence[Tensor] = (), band: int = 0) -> Rounded: ...


@dataclass(frozen=True)
class Quantizer(ABC):
    """How weights become one kind of numbers. A `Solver` brings the method and the Hessian."""

    numbers: Numbers

    two_sided: ClassVar[bool] = True  # it can use a G, by which rows make up for one another
    rounds_alone: ClassVar[bool] = False  # a failed solve can give way to plain rounding
    searches_closely: ClassVar[bool] = False  # its grids are searched even with no data, and in GPTQ chosen late

    @abstractmethod
    def span(self, columns: int) -> int:
        """How many neighbouring columns get one scale."""

    @abstractmethod
    def solve(
        self, problems: Sequence[Problem], solver: AnySolver, band: int = 0, always_band: bool = True
    ) -> list[Solution]:
        """Solve linears that read one input, `band` rows at a time, or with 0 all at once.

        Without `always_band`, a solve that bands would slow down much takes all its rows at once.
        """

    @abstractmethod
    def solve_bands(self, bands: Sequence[Tensor], peaks: Tensor, solver: AnySolver) -> list[QuantizedWeight]:
        """Solve a weight that stays on the host, in bands of rows that `join_rows` can join.

        `peaks` are its columns' largest magnitudes, on the device that does the work.
        """


def join_rows(parts: Sequence[W]) -> W:
    """The weight that these bands of rows make, one below the other."""
    if len(parts) == 1:
        return parts[0]
    joined: dict[str, Any] = {}
    for name in BY_ROW:
        if vars(parts[0]).get(name) is not None:
            joined[name] = torch.cat([getattr(part, name) for part in parts])
    return replace(parts[0], **joined)
