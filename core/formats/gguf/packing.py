"""Between a `BlockWeight` and ggml's bytes, on any device. Any bytes of the right length unpack."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.core.formats.format import Scheme
from bitlathe.core.formats.gguf import codebooks, type_of
from bitlathe.core.formats.gguf.types import BlockType
from bitlathe.core.formats.gguf.weights import BlockWeight


class Field(NamedTuple):
    """Some bits of each of a block's values of one kind.

    The lowest fields of `run` bytes hold `run` consecutive values, their next fields the next `run`, and so on.
    """

    of: str  # "q": codes; "s": the groups' scales and minimums; "d", "m": the two bytes of the block's own
    nbytes: int
    bits: int = 8
    run: int = 1
    shift: int = 0  # how many lower bits of the value lie in another field


D, M = Field("d", 2), Field("m", 2)
LAYOUTS = {
    "Q8_0": (D, Field("q", 32)),
    "Q4_0": (D, Field("q", 16, 4, 16)),
    "Q4_1": (D, M, Field("q", 16, 4, 16)),
    "Q5_0": (D, Field("q", 4, 1, 1, shift=4), Field("q", 16, 4, 16)),
    "Q5_1": (D, M, Field("q", 4, 1, 1, shift=4), Field("q", 16, 4, 16)),
    "IQ4_NL": (D, Field("q", 16, 4, 16)),
    "IQ4_XS": (D, Field("s", 2, 2, 1, shift=4), Field("s", 4, 4, 1), Field("q", 128, 4, 16)),
    "Q2_K": (Field("s", 16), Field("q", 64, 2, 32), D, M),
    "Q3_K": (
        Field("q", 32, 1, 32, shift=2),
        Field("q", 64, 2, 32),
        Field("s", 8, 4, 8),
        Field("s", 4, 2, 4, shift=4),
        D,
    ),
    "Q4_K": (D, M, Field("s", 12), Field("q", 128, 4, 32)),
    "Q5_K": (D, M, Field("s", 12), Field("q", 32, 1, 32, shift=4), Field("q", 128, 4, 32)),
    "Q6_K": (Field("q", 128, 4, 64), Field("q", 64, 2, 32, shift=4), Field("s", 16), D),
}
SCALE_BIAS = {"IQ4_XS": 32, "Q3_K": 32, "Q6_K": 0}  # what is added to a signed scale code to store it
SIGN = 0x80  # Q8_0 stores levels as int8, and so differs from their codes in this bit


def pack(scheme: Scheme, weight: BlockWeight, scale_dtype: torch.dtype) -> dict[str, Tensor]:
    return {"blocks": to_blocks(weight)}


def unpack(scheme: Scheme, packed: Mapping[str, Tensor]) -> BlockWeight:
    return from_blocks(packed["blocks"], type_of(scheme))


def to_blocks(weight: BlockWeight) -> Tensor:
    """uint8 [..., rows, row_bytes]."""
    name = weight.block_type.name

    def by_block(values: Tensor) -> Tensor:
        return torch.unflatten(values.contiguous().view(torch.uint8), -1, (weight.scales.shape[-1], -1))

    values = {"q": by_block(weight.codes), "d": by_block(weight.scales)}
    if weight.block_type.codebook:
        assert weight.scale_codes is not None
        rest = codebooks.write(weight.block_type, values["q"], by_block(weight.scale_codes))
        return torch.cat([values["d"], rest], -1).flatten(-2)
    if weight.minimums is not None:
        values["m"] = by_block(weight.minimums)
    if weight.scale_codes is not None and weight.minimum_codes is not None:
        values["s"] = _joined(by_block(weight.scale_codes), by_block(weight.minimum_codes))
    elif weight.scale_codes is not None:
        values["s"] = by_block(weight.scale_codes + SCALE_BIAS[name])
    blocks = torch.cat([_write(values[field.of], field) for field in LAYOUTS[name]], -1)
    if name == "Q8_0":  # in place, as a head is large
        blocks[..., D.nbytes :].bitwise_xor_(SIGN)
    return blocks.flatten(-2)


def from_blocks(blocks: Tensor, block_type: BlockType) -> BlockWeight:
    """`blocks` is uint8 [..., rows, row_bytes]."""
    name, by_block = block_type.name, torch.unflatten(blocks, -1, (-1, block_type.nbytes))
    if block_type.codebook:
        codes, multiples = codebooks.read(block_type, by_block[..., D.nbytes :])
        units = _read(by_block[..., : D.nbytes], D).flatten(-2).view(torch.float16)
        return BlockWeight(codes.flatten(-2), block_type, units, multiples.flatten(-2))
    parts = by_block.split([each.nbytes for each in LAYOUTS[name]], -1)
    values: dict[str, Tensor] = {}
    for field, octets in zip(LAYOUTS[name], parts, strict=True):
        read = _read(octets, field)
        values[field.of] = read.bitwise_or_(values[field.of]) if field.of in values else read

    codes, scales = values["q"].flatten(-2), values["d"].flatten(-2).view(torch.float16)
    minimums = values["m"].flatten(-2).view(torch.float16) if "m" in values else None
    scale_codes = minimum_codes = None
    if name in SCALE_BIAS:
        scale_codes = values["s"].flatten(-2).view(torch.int8) - SCALE_BIAS[name]
    elif "s" in values:
        scale_codes, minimum_codes = (each.flatten(-2).view(torch.int8) for each in _parted(values["s"]))
    codes = codes ^ SIGN if name == "Q8_0" else codes
    return BlockWeight(codes, block_type, scales, scale_codes, minimums, minimum_codes)


def _write(values: Tensor, field: Field) -> Tensor:
    if field.bits == 8:
        return values
    own = values >> field.shift & (1 << field.bits) - 1
    octets, *higher = torch.unflatten(own, -1, (-1, 8 // field.bits, field.run)).unbind(-2)
    for place, each in enumerate(higher, 1):
        octets = octets.add(each, alpha=1 << place * field.bits)
    return octets.flatten(-2)


def _read(octets: Tensor, field: Field) -> Tensor:
    """A new, contiguous tensor."""
    octets = octets.clone(memory_format=torch.contiguous_format)
    if field.bits == 8:
        return octets
    runs = torch.unflatten(octets, -1, (-1, field.run))
    values = torch.stack([runs >> low for low in range(0, 8, field.bits)], -2).flatten(-3)
    return values.bitwise_and_((1 << field.bits) - 1).mul_(1 << field.shift)


def _joined(scales: Tensor, minimums: Tensor) -> Tensor:
    """Q2_K's 16 pairs of 4 bits, or the 8 pairs of 6 bits that Q4_K and Q5_K hold in 12 bytes."""
    if scales.shape[-1] == 16:
        return scales | minimums << 4
    # The first four groups lie whole in a byte each, below the top two bits of the last four.
    firsts = [each[..., :4] | each[..., 4:] >> 4 << 6 for each in (scales, minimums)]
    return torch.cat([*firsts, scales[..., 4:] & 15 | minimums[..., 4:] << 4], -1)


def _parted(octets: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `_joined`."""
    if octets.shape[-1] == 16:
        return octets & 15, octets >> 4
    scales, minimums, lows = octets.chunk(3, -1)
    return (
        torch.cat([scales & 63, lows & 15 | scales >> 6 << 4], -1),
        torch.cat([minimums & 63, lows >> 4 | minimums >> 6 << 4], -1),
    )
