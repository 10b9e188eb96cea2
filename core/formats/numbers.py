"""What quantized numbers are, for weights and activations alike, apart from how any file stores them."""

import math
from dataclasses import dataclass
from typing import Literal

WHOLE = -1  # as a group's length: the whole row, or all the rows


@dataclass(frozen=True)
class Numbers:
    """A value is (code - zero) * scale, with a scale and a zero for each group."""

    bits: int
    group_size: int  # columns that share a scale
    symmetric: bool = True  # the zero is always the middle code, and for floats there is none
    element: Literal["int", "float"] = "int"
    group_rows: int = 1  # rows that share a scale
    dynamic: bool = False  # of activations: the server finds the scales as it runs
    # Where groups differ in their bits: each width with how many groups have it, the widest first.
    # `bits` is then their average, rounded.
    mix: tuple[tuple[int, int], ...] = ()
    block_type: str = ""  # ggml's name for them, which also says how the scales are stored

    @property
    def integer(self) -> bool:
        return self.element == "int"

    @property
    def has_fine_scales(self) -> bool:
        """Not so for floats and mixed widths, whose stored scales may move in steps of several percent."""
        return self.integer and not self.mix

    def groups(self, columns: int) -> int:
        """How many groups a row has. Some tools end it with a partial one."""
        return 1 if self.group_size == WHOLE else math.ceil(columns / self.group_size)

    def widths(self, columns: int) -> list[int]:
        """The bits of each of a row's groups, the widest first."""
        mix = self.mix or [(self.bits, self.groups(columns))]
        return [bits for bits, groups in mix for _ in range(groups)]

    def row_groups(self, rows: int) -> int:
        return 1 if self.group_rows == WHOLE else math.ceil(rows / self.group_rows)

    def words(self, codes: int) -> int:
        """How many 32-bit words hold this many codes."""
        return math.ceil(codes * self.bits / 32)
