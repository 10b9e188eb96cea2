"""What a format fixes about the stored numbers."""

from dataclasses import dataclass

from bitlathe.core.project.settings import FormatName


@dataclass(frozen=True)
class Grid:
    """The integer values that a solver may choose from: w = (code - zero) * scale, for each group of columns."""

    bits: int
    group_size: int
    symmetric: bool  # the zero is always 2 ** (bits - 1)


@dataclass(frozen=True)
class Scheme:
    format: FormatName
    grid: Grid | None  # None for FP8
    static_activations: bool = False
