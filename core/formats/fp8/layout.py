"""FP8's tensors, and its config under `quant_method: fp8`."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitlathe.core.formats.declaration import FLOATS, Declaration, Stored, names, setting, unsupported, whole_or_parts
from bitlathe.core.formats.scheme import FP8_BLOCK, Scheme

SCALE_DTYPES = FLOATS[::-1]


def scale_suffix(scheme: Scheme) -> str:
    """`weight_scale_inv` is a multiplier too, despite its name."""
    return "weight_scale_inv" if scheme.format == "fp8-block" and not scheme.compressed else "weight_scale"


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Stored]:
    blocks = (-(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK))
    # One scale has shape [1], as early vLLM 0.5 releases fail a bare assertion on a scalar.
    shape = {"fp8": (1,), "fp8-channel": (rows, 1), "fp8-block": blocks}[scheme.format]
    stored = {"weight": Stored(("F8_E4M3",), (rows, columns)), scale_suffix(scheme): Stored(SCALE_DTYPES, shape)}
    return stored | {"input_scale": Stored(SCALE_DTYPES, (1,))} if scheme.static_activations else stored


def write_config(scheme: Scheme, unquantized: Sequence[str]) -> dict[str, Any]:
    config = {
        "quant_method": "fp8",
        "activation_scheme": "static" if scheme.static_activations else "dynamic",
        "ignored_layers": list(unquantized),
    }
    if scheme.format == "fp8-block":  # transformers reads block FP8 too, with its own name for the list
        return config | {"weight_block_size": [FP8_BLOCK, FP8_BLOCK], "modules_to_not_convert": list(unquantized)}
    return config


def read_config(config: Mapping[str, Any]) -> Declaration:
    block = setting(config, list, "weight_block_size", default=[])
    if block not in ([], [FP8_BLOCK, FP8_BLOCK]):
        raise unsupported(f"is FP8 in blocks of {block}")
    static = setting(config, str, "activation_scheme") == "static"
    ignored = set(names(config, "ignored_layers") or names(config, "modules_to_not_convert"))
    # Naming one routed expert leaves all of its layer's in 16 bit.
    ignored |= {name.partition(".experts.")[0] + ".experts" for name in ignored if ".experts." in name}
    return Declaration(Scheme("fp8-block" if block else "fp8", None, static), whole_or_parts(ignored.__contains__))
