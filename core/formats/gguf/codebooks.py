"""The codebook types' tables, and their bytes after each block's float16 unit.

In memory, a weight's code is its magnitude's rank, plus MINUS if it is negative. So these types multiply as any
other with a table does, and codewords' numbers exist only in the file.
"""

from collections.abc import Sequence
from functools import cache

import torch
from gguf import quants
from torch import Tensor

from bitlathe.core.formats.gguf.types import SUPER_BLOCK, BlockType
from bitlathe.kernels.codewords import SIGN_RUN

MINUS = 8


@cache
def codewords(name: str) -> Tensor:
    """The type's table: float32 [codewords, width], of positive whole numbers."""
    decoder = getattr(quants, name)
    decoder.init_grid()
    return torch.tensor(decoder.grid[0, 0], dtype=torch.float32, device="cpu")


@cache
def levels(name: str) -> tuple[int, ...]:
    """The value of each of the 16 codes. Those that no weight has are 0."""
    magnitudes = [int(each) for each in sorted(set(getattr(quants, name).grid_map))]
    magnitudes += [0] * (MINUS - len(magnitudes))
    return (*magnitudes, *(-each for each in magnitudes))


def write(block_type: BlockType, codes: Tensor, multiples: Tensor) -> Tensor:
    """uint8 [..., blocks, bytes], from codes [..., blocks, 256] and the groups' odd multiples [..., blocks, groups]."""
    assert block_type.codebook
    _, numbers, base = _lookups(block_type.name, codes.device)
    keys = _number(codes & MINUS - 1, base, block_type.codebook.width)
    chosen = numbers.index_select(0, keys.flatten()).view(keys.shape)
    signs, scales = _number(codes >> 3, 2, SIGN_RUN), multiples.int() >> 1 & 15
    match block_type.name:
        case "IQ3_S":
            parts = [chosen, _number(chosen >> 8, 2, 8), signs, _number(scales, 16, 2)]
        case "IQ2_S":
            parts = [chosen, signs, _number(chosen >> 8, 4, 4), _number(scales, 16, 2)]
        case "IQ2_XS":
            parts = [_digits(chosen | signs << 9, 8, 2), _number(scales, 16, 2)]
        case "IQ3_XXS":
            parts = [chosen, _words(signs, scales).flatten(-2)]
        case _:
            parts = [torch.cat([chosen.unflatten(-1, (-1, 4)), _words(signs, scales)], -1).flatten(-2)]
    return torch.cat([each.to(torch.uint8) for each in parts], -1)  # which keeps the lowest 8 bits


def read(block_type: BlockType, octets: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `write`: uint8 codes and int8 multiples."""
    assert block_type.codebook
    octets = octets.int()
    match block_type.name:
        case "IQ3_S":
            low, high, signs, pairs = octets.split([64, 8, 32, 4], -1)
            chosen, scales = low | _digits(high, 1, 8) << 8, _digits(pairs, 4, 2)
        case "IQ2_S":
            low, signs, high, pairs = octets.split([32, 32, 8, 8], -1)
            chosen, scales = low | _digits(high, 2, 4) << 8, _digits(pairs, 4, 2)
        case "IQ2_XS":
            both = _number(octets[..., :64], 256, 2)
            chosen, signs, scales = both & 511, both >> 9, _digits(octets[..., 64:], 4, 2)
        case "IQ3_XXS":
            chosen, (signs, scales) = octets[..., :64], _from_words(octets[..., 64:])
        case _:
            low, words = octets.unflatten(-1, (-1, 2, 4)).unbind(-2)
            chosen, (signs, scales) = low.flatten(-2), _from_words(words.flatten(-2))
    ranks, _, _ = _lookups(block_type.name, octets.device)
    codes = _looked_up(ranks, chosen).bitwise_or_(_looked_up(_minuses(block_type.codebook.even, octets.device), signs))
    return codes.view(*octets.shape[:-1], SUPER_BLOCK), (2 * scales + 1).to(torch.int8)


def _words(signs: Tensor, scales: Tensor) -> Tensor:
    """[..., groups, 4 bytes]. A word holds four times 7 signs, and then their group's scale."""
    return _digits((_number(signs & 127, 128, 4) | scales << 28)[..., None], 8, 4)


def _from_words(octets: Tensor) -> tuple[Tensor, Tensor]:
    words = _number(octets, 256, 4)
    return _digits(words, 7, 4), words >> 28 & 15


def _number(digits: Tensor, base: int, count: int) -> Tensor:
    """Each `count` digits as one int32, the lowest digit first."""
    lowest, *higher = torch.unflatten(digits, -1, (-1, count)).unbind(-1)
    number = lowest.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
    for place, digit in enumerate(higher, 1):
        number.add_(digit, alpha=base**place)
    return number


def _digits(numbers: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each number, side by side."""
    return torch.stack([numbers >> place * bits & (1 << bits) - 1 for place in range(count)], -1).flatten(-2)


def _looked_up(table: Tensor, places: Tensor) -> Tensor:
    """Rows of 4 or 8 bytes, end to end. As whole words they are copied several times as fast."""
    words = table.view(torch.int32 if table.shape[1] == 4 else torch.int64)[:, 0]
    return words.index_select(0, places.flatten()).view(torch.uint8)


@cache  # copying them to a GPU makes the host wait
def _lookups(name: str, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """Each codeword's ranks; its number, at the place that those spell as digits; and the digits' base."""
    magnitudes, ranks = codewords(name).unique(return_inverse=True)
    (count, width), base = ranks.shape, len(magnitudes)
    numbers = torch.zeros(base**width, dtype=torch.int32, device="cpu")
    numbers[_number(ranks.int(), base, width)[:, 0]] = torch.arange(count, dtype=torch.int32, device="cpu")
    return ranks.to(device, torch.uint8), numbers.to(device), base


@cache
def _minuses(even: bool, device: torch.device) -> Tensor:
    """What each stored value of the signs adds to its 8 codes."""
    stored: Sequence[int] = [each | each.bit_count() % 2 << 7 for each in range(128)] if even else range(256)
    bits = _digits(torch.tensor(stored, device="cpu")[:, None], 1, SIGN_RUN)
    return (bits * MINUS).to(device, torch.uint8)
