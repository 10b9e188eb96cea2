"""`pack_words` in one pass over the codes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

WORDS = 512  # for each program


def pack_words(codes: Tensor, bits: int, dim: int, order: Sequence[int] | None = None) -> Tensor:
    runs = codes.unflatten(dim, (-1, 32 // bits)).movedim(dim + 1, -1)  # [rows, columns, codes of a word], a view
    words: Tensor = runs.new_empty(runs.shape[:2], dtype=torch.int32)
    _pack[(triton.cdiv(words.numel(), WORDS),)](
        runs,
        runs.stride(),
        words,
        words.numel(),
        words.shape[1],
        BITS=bits,
        ORDER=tuple(order or range(32 // bits)),
        WORDS=WORDS,
        enable_fp_fusion=True,  # there are no floats here, but Triton 3.9 warns unless it is told
    )
    return words


@triton.jit
def _pack(
    runs: tl.tensor,
    strides: tl.tuple,
    words: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    BITS: tl.constexpr,
    ORDER: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    starts = runs + place // columns * strides[0] + place % columns * strides[1]
    word = tl.zeros((WORDS,), tl.int32)
    for slot in tl.static_range(32 // BITS):
        word |= tl.load(starts + ORDER[slot] * strides[2], place < count, other=0).to(tl.int32) << slot * BITS
    tl.store(words + place, word, place < count)
