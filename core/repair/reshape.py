"""Exact changes to one quantized weight: smaller groups, and more rows or columns that decode to zero."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.core.formats.scheme import FP8_BLOCK, WHOLE_ROW, Scheme
from bitlathe.core.formats.weights import Fp8Weight, IntWeight


def reshape(
    weight: IntWeight | Fp8Weight, scheme: Scheme, rows: int, columns: int, parts: int = 1
) -> IntWeight | Fp8Weight:
    """`scheme`'s groups must divide the weight's. Each of the `parts` runs of rows grows at its own end."""
    if isinstance(weight, IntWeight):
        return _reshape_int(weight, scheme.int_grid.group_size, rows, columns, parts)
    return _reshape_fp8(weight, scheme, rows, columns, parts)


def _reshape_int(weight: IntWeight, group_size: int, rows: int, columns: int, parts: int) -> IntWeight:
    held, size = weight.codes.shape[1], columns if group_size == WHOLE_ROW else group_size
    # A new group takes the scale and zero of its first column; one of padding alone takes the row's last.
    firsts = torch.arange(0, columns, size, device=weight.codes.device).clamp_(max=held - 1)
    source = firsts // (held // weight.scales.shape[1])
    scales, zeros = weight.scales[:, source], weight.zeros[:, source]
    codes = torch.cat([weight.codes, weight.zeros[:, -1:].expand(-1, columns - held)], 1)
    middle = 1 << weight.bits - 1
    return IntWeight(
        _add_rows(codes, rows, parts, middle),
        _add_rows(scales, rows, parts, 1),
        _add_rows(zeros, rows, parts, middle),
        weight.bits,
    )


def _reshape_fp8(weight: Fp8Weight, scheme: Scheme, rows: int, columns: int, parts: int) -> Fp8Weight:
    octets = pad(weight.values.view(torch.uint8), (0, columns - weight.values.shape[1]))  # zero is all bits clear
    scales = weight.scales
    if scheme.format == "fp8-channel":
        scales = _add_rows(scales, rows, parts, 1)
    elif scheme.format == "fp8-block":
        wide = pad(scales, (0, -(-columns // FP8_BLOCK) - scales.shape[1]), value=1)
        scales = _add_rows(wide, -(-rows // FP8_BLOCK), parts, 1)
    return replace(weight, values=_add_rows(octets, rows, parts, 0).view(weight.values.dtype), scales=scales)


def _add_rows(tensor: Tensor, rows: int, parts: int, value: int) -> Tensor:
    if len(tensor) == rows:
        return tensor
    return pad(tensor.unflatten(0, (parts, -1)), (0, 0, 0, (rows - len(tensor)) // parts), value=value).flatten(0, 1)
