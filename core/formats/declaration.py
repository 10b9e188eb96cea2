"""What the torch-free half of every format works with: tensor shapes, skip lists and a config's meaning."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from bitlathe.core.errors import Refused
from bitlathe.core.formats.scheme import WHOLE_ROW, Grid, Scheme

FLOATS = ("F16", "BF16", "F32")  # dtypes go by safetensors' names
MAX_RULES, MAX_PATTERN = 200_000, 4096
Value = TypeVar("Value")


class Stored(NamedTuple):
    """One tensor of a quantized linear. We write the first dtype; servers take them all."""

    dtypes: tuple[str, ...]
    shape: tuple[int, ...]
    optional: bool = False  # some servers do without it


@dataclass(frozen=True)
class Declaration:
    """What a `quantization_config` tells a server."""

    scheme: Scheme
    # Whether the config leaves a unit in 16 bit, given the unit's path and the paths of its parts.
    skips: Callable[[str, Sequence[str]], bool]
    detects: bool = False  # vLLM 0.35 also leaves alone whatever is stored as floats
    own_bits: Callable[[str], int | None] = lambda _unit: None  # for a unit's path, where they are not the scheme's


class Layout(Protocol):
    """A format's `layout` module."""

    def tensors(self, scheme: Scheme, rows: int, columns: int) -> dict[str, Stored]:
        """One linear's tensors by suffix; the first holds the codes."""

    def write_config(self, scheme: Scheme, unquantized: Sequence[str]) -> dict[str, Any]: ...

    def read_config(self, config: Mapping[str, Any]) -> Declaration: ...


def setting(config: Mapping[str, Any], kind: type[Value], *keys: str, default: Value | None = None) -> Value:
    """The value under the first of `keys` that has one."""
    value = next((config[key] for key in keys if config.get(key) is not None), default)
    if type(value) is not kind:
        found = "is missing" if value is None else f"is {value!r:.80}, not of type {kind.__name__}"
        raise Refused(f"In quantization_config, {keys[0]} {found}. Restore the checkpoint's original config.json.")
    return value


def names(config: Mapping[str, Any], *keys: str) -> list[str]:
    """A list of module names or patterns, which may be absent, or nested once."""
    entries = setting(config, list, *keys, default=[])
    flat = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry])]
    if len(flat) > MAX_RULES or not all(isinstance(name, str) for name in flat):
        raise Refused(f"In quantization_config, {keys[0]} must list at most {MAX_RULES} names. Correct config.json.")
    return flat


def read_grid(bits: int, group_size: int, symmetric: bool) -> Grid:
    if not 2 <= bits <= 8 or not (group_size > 0 or group_size == WHOLE_ROW):
        raise Refused(
            f"quantization_config gives {bits} bits in groups of {group_size}, which no server reads. "
            "Restore the checkpoint's original config.json."
        )
    return Grid(bits, group_size, symmetric)


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Whether any of the regular expressions matches at the start of a path."""
    try:
        compiled = [_compile(pattern) for pattern in patterns]
    except (re.error, RecursionError, OverflowError) as error:
        raise Refused(f"quantization_config holds a bad pattern ({error}). Correct it in config.json.") from None
    return lambda path: any(pattern.match(path) for pattern in compiled)


def _compile(pattern: str) -> re.Pattern[str]:
    if len(pattern) > MAX_PATTERN:
        raise re.error(f"longer than {MAX_PATTERN} characters")
    return re.compile(pattern)


def whole_or_parts(listed: Callable[[str], bool]) -> Callable[[str, Sequence[str]], bool]:
    """A unit is skipped by its own name, or by those of all its parts."""
    return lambda unit, parts: listed(unit) or (bool(parts) and all(map(listed, parts)))


def subtree(path: str) -> str:
    """A regular expression for a module and all below it, so that `mlp.gate` does not take `mlp.gate_proj` too."""
    return re.escape(path) + r"(\..*)?$"


def unsupported(what: str) -> Refused:
    return Refused(f"This checkpoint {what}, which bitlathe cannot read. Quantize the original model instead.")
