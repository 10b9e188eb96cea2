"""Which quantizer serves which numbers."""

from bitlathe.core.formats.format import Scheme
from bitlathe.core.formats.gguf.types import TYPES
from bitlathe.core.formats.numbers import WHOLE, Numbers
from bitlathe.core.methods.quantizers.base import Quantizer
from bitlathe.core.methods.quantizers.codebook import CodebookQuantizer
from bitlathe.core.methods.quantizers.exl2 import Exl2Quantizer
from bitlathe.core.methods.quantizers.floats import Fp4Quantizer, Fp8Quantizer
from bitlathe.core.methods.quantizers.gguf import BlockQuantizer
from bitlathe.core.methods.quantizers.grid import GridQuantizer, Units
from bitlathe.core.methods.quantizers.integer import IntQuantizer

BY_CONTAINER = {"exl2": Exl2Quantizer}  # whose scales `Numbers` alone does not describe
BY_FLOAT_BITS: dict[int, type[GridQuantizer]] = {4: Fp4Quantizer, 8: Fp8Quantizer}


def quantizer_for(scheme: Scheme) -> Quantizer:
    if scheme.container.name in BY_CONTAINER:
        return BY_CONTAINER[scheme.container.name](scheme.weights)
    return _on_grids(scheme.weights)


def grouped_quantizer(scheme: Scheme | None) -> GridQuantizer | None:
    """The scheme's quantizer, if it gives each row's groups a grid, so that its error goes with their ranges."""
    if scheme is None or scheme.weights.group_size == WHOLE or scheme.weights.group_rows != 1:
        return None
    quantizer = quantizer_for(scheme)
    return quantizer if isinstance(quantizer, GridQuantizer) else None


def grid_quantizer(numbers: Numbers, units: Units) -> GridQuantizer:
    """The quantizer for these weights, as plain rounding and the search for scales need it."""
    return _on_grids(numbers).for_weights(units)


def _on_grids(numbers: Numbers) -> GridQuantizer:
    if numbers.block_type:
        return CodebookQuantizer(numbers) if TYPES[numbers.block_type].codebook else BlockQuantizer(numbers)
    return IntQuantizer(numbers) if numbers.integer else BY_FLOAT_BITS[numbers.bits](numbers)
