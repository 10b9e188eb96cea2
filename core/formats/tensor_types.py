"""What the planner asks of a format in which every matrix has a named type, the embedding and the head included."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bitlathe.core.architecture.description import Linear
from bitlathe.core.architecture.model import Architecture, Shapes
from bitlathe.core.events import Finding
from bitlathe.core.formats.numbers import Numbers
from bitlathe.core.formats.tower_file import TowerFile

TypeName = str | None  # None: 16 bit


@dataclass(frozen=True)
class Matrix:
    """Weights that get one type: a linear in all its experts, two that are stored as one, or a table."""

    source: str  # the full name of the model's tensor, or of the first
    block: int | None
    parameters: int
    linears: tuple[Linear, ...] = field(compare=False)  # none for what the solve of a block does not reach
    sizes: Mapping[TypeName, int] = field(compare=False)  # its bytes in each type that its rows allow


class LatentSplit(NamedTuple):
    """Latent attention's up-projection, stored as its values' rows and, apart, its keys' rows transposed."""

    heads: int
    key_rows: int  # the first of each head's rows
    keys: Numbers
    suffix: str  # of the keys' packed tensor


class TensorTypes(ABC):
    labels: Mapping[str, str]  # the mixes by which an export that was fitted to a size may go, with their main types

    @abstractmethod
    def matrices(self, model: Architecture) -> Sequence[Matrix]:
        """All that can be quantized. A model that the format does not cover is refused."""

    @abstractmethod
    def other_bytes(self, model: Architecture) -> Mapping[int | None, int]:
        """What all its other tensors take, by block; None for those outside."""

    @abstractmethod
    def header_bytes(self, model: Architecture) -> range:
        """The usual size of the rest of the file, which the tokenizer makes up, to the most that is known."""

    @abstractmethod
    def tower_file(
        self, model: Architecture, stored: Shapes | None, allow: Collection[str]
    ) -> tuple[TowerFile | None, list[Finding]]:
        """The file for the model's vision tower, if it gets one. `stored` is what the source carries, if known."""

    @abstractmethod
    def of_quant(self, model: Architecture, quant: str) -> dict[Matrix, TypeName]:
        """The types of a named mix."""

    @abstractmethod
    def head_type(self, head: Matrix, bits: int) -> TypeName:
        """The type that `--head-bits` asks for."""

    @abstractmethod
    def numbers(self, name: str) -> Numbers: ...

    @abstractmethod
    def usual_error(self, name: TypeName) -> float:
        """The mean squared error of a type, on weights with a variance of 1."""

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """Every type."""

    @abstractmethod
    def block_of(self, name: str) -> int:
        """What the length of a row in this type is a multiple of."""

    @property
    def widest_block(self) -> int:
        """Rows that are a multiple of this can have any type."""
        return math.lcm(*map(self.block_of, self.names))

    @abstractmethod
    def column_order(self, model: Architecture, block: int, linear: Linear) -> Sequence[int]:
        """For each stored column, the model's. It is empty where they are in order."""

    @abstractmethod
    def latent_split(self, model: Architecture, block: int, linear: Linear, numbers: Numbers) -> LatentSplit | None: ...
