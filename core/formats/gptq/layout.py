"""GPTQ's tensors and config."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitlathe.core.formats.declaration import (
    FLOATS,
    Declaration,
    Stored,
    matcher,
    names,
    read_grid,
    setting,
    subtree,
    unsupported,
)
from bitlathe.core.formats.scheme import WHOLE_ROW, Scheme

SKIP = "-:"


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Stored]:
    grid = scheme.int_grid
    return {
        "qweight": Stored(("I32",), (grid.words(columns), rows)),
        "qzeros": Stored(("I32",), (grid.groups(columns), grid.words(rows))),
        "scales": Stored(FLOATS, (grid.groups(columns), rows)),
        "g_idx": Stored(("I32",), (columns,), optional=not scheme.reordered),
    }


def write_config(scheme: Scheme, unquantized: Sequence[str]) -> dict[str, Any]:
    return {
        "quant_method": "gptq",
        "bits": scheme.int_grid.bits,
        "group_size": scheme.int_grid.group_size,
        "sym": scheme.int_grid.symmetric,
        "desc_act": False,
        "checkpoint_format": "gptq",
        "lm_head": False,
        "dynamic": {SKIP + subtree(path): {} for path in unquantized},
    }


def read_config(config: Mapping[str, Any]) -> Declaration:
    grid = read_grid(setting(config, int, "bits"), setting(config, int, "group_size"), setting(config, bool, "sym"))
    stored_as = setting(config, str, "checkpoint_format", "format", default="gptq").lower()
    # gptq_v2 differs in its zero points alone, which a symmetric grid never reads.
    if config.get("is_marlin_format") or not (stored_as == "gptq" or (stored_as == "gptq_v2" and grid.symmetric)):
        raise unsupported(f"is GPTQ in the {'marlin' if stored_as == 'gptq' else stored_as!r} layout")
    rules = setting(config, dict, "dynamic", default={})
    for pattern in (pattern for pattern in rules if not pattern.startswith(SKIP)):
        changes = setting(rules, dict, pattern, default={})
        if any(changes.get(key, config.get(key)) != config.get(key) for key in ("bits", "group_size", "sym")):
            raise unsupported(f"gives the layers {pattern!r} bits or groups of their own")
    excluded = matcher(pattern.removeprefix(SKIP) for pattern in rules if pattern.startswith(SKIP))
    included = names(config, "modules_in_block_to_quantize")
    reordered = setting(config, bool, "desc_act") and grid.group_size != WHOLE_ROW

    holders = tuple({name.partition(".experts.")[0] + ".experts" for name in included if ".experts." in name})

    def skips(unit: str, parts: Sequence[str]) -> bool:
        if unit.endswith(".experts"):  # a list that names no expert says nothing about them
            return excluded(unit) or (bool(holders) and not unit.endswith(holders))
        return excluded(unit) or (bool(included and parts) and not any(name in parts[0] for name in included))

    return Declaration(Scheme("gptq", grid, reordered=reordered), skips, detects=not included)
