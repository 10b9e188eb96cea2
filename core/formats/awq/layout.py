"""AWQ's tensors and config."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitlathe.core.formats.declaration import (
    FLOATS,
    Declaration,
    Stored,
    names,
    read_grid,
    setting,
    unsupported,
    whole_or_parts,
)
from bitlathe.core.formats.scheme import Scheme


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Stored]:
    grid = scheme.int_grid
    return {
        "qweight": Stored(("I32",), (columns, grid.words(rows))),
        "qzeros": Stored(("I32",), (grid.groups(columns), grid.words(rows))),
        "scales": Stored(FLOATS, (grid.groups(columns), rows)),
    }


def write_config(scheme: Scheme, unquantized: Sequence[str]) -> dict[str, Any]:
    return {
        "quant_method": "awq",
        "bits": scheme.int_grid.bits,
        "group_size": scheme.int_grid.group_size,
        "zero_point": not scheme.int_grid.symmetric,
        "version": "gemm",
        "modules_to_not_convert": list(unquantized),
    }


def read_config(config: Mapping[str, Any]) -> Declaration:
    version = setting(config, str, "version", "format", default="gemm")
    if version.lower() != "gemm":  # vLLM never reads this key, and would take the tensors for GEMM's
        raise unsupported(f"is AWQ in the {version!r} layout, not vLLM's GEMM")
    grid = read_grid(
        setting(config, int, "bits", "w_bit"),
        setting(config, int, "group_size", "q_group_size"),
        symmetric=not setting(config, bool, "zero_point"),
    )
    skipped = names(config, "modules_to_not_convert")
    skips = whole_or_parts(lambda path: any(name in path for name in skipped))
    return Declaration(Scheme("awq", grid), skips, detects=not skipped)
