"""Between a quantized linear in memory and its stored tensors, for any format."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bitlathe.core.formats.awq import packing as awq
from bitlathe.core.formats.compressed import packing as compressed
from bitlathe.core.formats.declaration import unsupported
from bitlathe.core.formats.exl2 import packing as exl2
from bitlathe.core.formats.fp8 import packing as fp8
from bitlathe.core.formats.gptq import packing as gptq
from bitlathe.core.formats.scheme import Scheme
from bitlathe.core.formats.weights import Fp8Weight, IntWeight, MixedWeight, QuantizedWeight

_PACK = {"awq": awq.pack, "gptq": gptq.pack, "compressed-tensors": compressed.pack}
_UNPACK = {"awq": awq.unpack, "gptq": gptq.unpack, "compressed-tensors": compressed.unpack}


def pack(scheme: Scheme, weight: QuantizedWeight, scale_dtype: torch.dtype = torch.float16) -> dict[str, Tensor]:
    """Contiguous tensors by suffix, such as "qweight". `scale_dtype` is for the integer formats."""
    if isinstance(weight, Fp8Weight):
        packed = fp8.pack(scheme, weight)
    elif isinstance(weight, MixedWeight):
        packed = exl2.pack(weight)
    else:
        packed = _PACK[scheme.format](scheme.at_bits(weight.bits), weight, scale_dtype)
    return {suffix: tensor.contiguous() for suffix, tensor in packed.items()}


def unpack(scheme: Scheme, packed: Mapping[str, Tensor]) -> IntWeight | Fp8Weight:
    """The inverse of `pack`. EXL2 has its own, which must be told the rows."""
    return _UNPACK[scheme.format](scheme, packed) if scheme.grid else fp8.unpack(scheme, packed)


def check_readable(scheme: Scheme) -> None:
    if (
        scheme.grid
        and scheme.format != "exl2"
        and scheme.grid.bits not in ((4,) if scheme.format == "awq" else (2, 4, 8))
    ):
        raise unsupported(f"is {scheme.grid.bits}-bit {scheme.format}")
