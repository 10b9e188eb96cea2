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

SKIP, CHANGE = "-:", "+:"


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


def bits_rules(paths: Sequence[str], bits: int) -> dict[str, Any]:
    """Entries for `dynamic` that give these layers other bits."""
    return {CHANGE + subtree(path): {"bits": bits} for path in paths}


def read_config(config: Mapping[str, Any]) -> Declaration:
    grid = read_grid(setting(config, int, "bits"), setting(config, int, "group_size"), setting(config, bool, "sym"))
    stored_as = setting(config, str, "checkpoint_format", "format", default="gptq").lower()
    # gptq_v2 differs in its zero points alone, which a symmetric grid never reads.
    if config.get("is_marlin_format") or not (stored_as == "gptq" or (stored_as == "gptq_v2" and grid.symmetric)):
        raise unsupported(f"is GPTQ in the {'marlin' if stored_as == 'gptq' else stored_as!r} layout")
    rules = setting(config, dict, "dynamic", default={})
    widths = []
    for pattern in (pattern for pattern in rules if not pattern.startswith(SKIP)):
        changes = setting(rules, dict, pattern, default={})
        bits = setting(changes, int, "bits", default=grid.bits)
        regrouped = any(changes.get(key, config.get(key)) != config.get(key) for key in ("group_size", "sym"))
        if regrouped or bits not in (grid.bits, 4, 8):
            raise unsupported(f"gives the layers {pattern!r} groups of their own, or bits other than 4 and 8")
        widths.append((matcher([pattern.removeprefix(CHANGE)]), bits))
    excluded = matcher(pattern.removeprefix(SKIP) for pattern in rules if pattern.startswith(SKIP))
    included = names(config, "modules_in_block_to_quantize")
    reordered = setting(config, bool, "desc_act") and grid.group_size != WHOLE_ROW

    holders = tuple({name.partition(".experts.")[0] + ".experts" for name in included if ".experts." in name})

    def skips(unit: str, parts: Sequence[str]) -> bool:
        if unit.endswith(".experts"):  # a list that names no expert says nothing about them
            return excluded(unit) or (bool(holders) and not unit.endswith(holders))
        return excluded(unit) or (bool(included and parts) and not any(name in parts[0] for name in included))

    def own_bits(unit: str) -> int | None:
        bits = next((bits for matches, bits in widths if matches(unit)), grid.bits)
        if bits != grid.bits and unit.endswith(".experts"):
            raise unsupported(f"gives the experts {unit} bits of their own")
        return None if bits == grid.bits else bits

    return Declaration(Scheme("gptq", grid, reordered=reordered), skips, not included, own_bits)
