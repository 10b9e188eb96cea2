"""EXL2's tensors and config."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitlathe.core.formats.declaration import Declaration, Stored
from bitlathe.core.formats.scheme import Grid, Scheme
from bitlathe.core.models.description import Linear

WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP = 32  # columns in each of our groups, and the multiple to which rows are padded
FEWEST_BITS, DEFAULT_BITS, MOST_BITS = 2.5, 4.25, 8.0
DEFAULT_HEAD_BITS = 6
RELEASE = "0.3.2"  # of ExLlamaV2, whose layout this is
Mix = tuple[int, ...]  # how many of a linear's groups get each of WIDTHS
COUNTED = ("q_scale_max", "q_weight")  # their lengths are the numbers of groups and of words
_SPLIT = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def nominal(bits: float) -> Scheme:
    """With the one grid that is nearest to this average, for the searches and estimates that need one."""
    return Scheme("exl2", Grid(round(bits), GROUP, symmetric=True))


def padded(rows: int) -> int:
    return -(-rows // GROUP) * GROUP


def pieces(linear: Linear, name: str) -> dict[str, int]:
    """The names and rows under which one of `linear.names` is stored: ExLlamaV2 reads no fused quantized weight."""
    parent, _, leaf = name.rpartition(".")
    if leaf not in _SPLIT:
        return {name: linear.rows}
    return {f"{parent}.{piece}": part.rows for piece, part in zip(_SPLIT[leaf], linear.parts, strict=True)}


def shapes(rows: int, columns: int, groups: int, words: int) -> dict[str, Stored]:
    return {
        "q_weight": Stored(("I32",), (words, padded(rows))),
        "q_scale": Stored(("I32",), (groups, padded(rows) // 8)),
        "q_scale_max": Stored(("F16",), (groups,)),
        "q_groups": Stored(("I16",), (2 * groups,)),
        "q_invperm": Stored(("I32", "I16"), (columns,)),
    }


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Stored]:
    """As if every group had the nominal width."""
    return shapes(rows, columns, scheme.int_grid.groups(columns), scheme.int_grid.words(columns))


def bytes_for_a_bit(linear: Linear) -> int:
    """What one more bit in one group costs, in all the experts that the linear stands for."""
    return linear.count * sum(map(padded, pieces(linear, linear.name).values())) * GROUP // 8


def linear_bytes(linear: Linear, mix: Mix) -> int:
    """All five tensors."""
    each_group = sum(padded(rows) // 2 + 6 + 4 * GROUP for rows in pieces(linear, linear.name).values())
    codes = sum(width * count for width, count in zip(WIDTHS, mix, strict=True))
    return codes * bytes_for_a_bit(linear) + sum(mix) * each_group * linear.count


def all_at(width: int, columns: int) -> Mix:
    return tuple(columns // GROUP * (each == width) for each in WIDTHS)


def write_config(scheme: Scheme, unquantized: Sequence[str]) -> dict[str, Any]:
    """ExLlamaV2 goes by the tensors alone, so nothing is listed."""
    return {"quant_method": "exl2", "version": RELEASE}


def read_config(config: Mapping[str, Any]) -> Declaration:
    bits = config.get("bits")
    known = isinstance(bits, int | float) and WIDTHS[0] <= bits <= WIDTHS[-1] + 1
    return Declaration(nominal(config["bits"] if known else DEFAULT_BITS), lambda _unit, _parts: False)
