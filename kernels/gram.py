"""XᵀX for many tokens, of which only one triangle is computed."""

from collections.abc import Sequence

import torch
from torch import Tensor

CPU_TILE, GPU_TILE = 128, 8192
CPU_TOKENS = 2048  # at once, so that they stay in the cache


def add_gram(total: Tensor, rows: Tensor) -> None:
    """Add rowsᵀ rows to `total` (float32), in the tiles on and below its diagonal."""
    tile = _tile(total)
    for some in (rows,) if rows.is_cuda else rows.split(CPU_TOKENS):
        for start in range(0, some.shape[1], tile):
            here = slice(start, start + tile)
            total[start:, here].add_(product(some[:, start:].T, some[:, here]))


def mirror(totals: Tensor) -> None:
    """Fill in the tiles that `add_gram` leaves out, of matrices [..., n, n]."""
    tile = _tile(totals)
    for stop in range(tile, totals.shape[-1], tile):
        totals[..., stop - tile : stop, stop:] = totals[..., stop:, stop - tile : stop].mT


def gram_products(weights: Sequence[Tensor], hessian: Tensor, tokens: Tensor | None) -> Tensor:
    """tr(W H Wᵀ) for each W [batch, rows, n], and then the same with tokensᵀ tokens for H: [batch, 1 or 2, weights].

    That is the sum of WᵀW times H, entry by entry. So one triangle of WᵀW serves both, a tile at a time.
    """
    tokens, products = None if tokens is None else tokens.float(), []
    for start in range(0, hessian.shape[-1], CPU_TILE):
        hessians = [hessian[:, start:, start : start + CPU_TILE]]
        if tokens is not None:
            hessians.append(_tile_of_gram(tokens, start))
        halves = torch.stack(hessians, 1)
        halves[:, :, CPU_TILE:] *= 2  # for their mirror images
        products.append(
            torch.stack([(halves * _tile_of_gram(each, start)[:, None]).sum((2, 3)) for each in weights], 2)
        )
    return torch.stack(products).sum(0)


def _tile_of_gram(rows: Tensor, start: int) -> Tensor:
    """A matrix at a time, since oneDNN's batched matmul would first copy these slices."""
    return torch.stack([each[:, start:].T @ each[:, start : start + CPU_TILE] for each in rows])


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, not rounded to 16 bits where the device can spare that."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left @ right


def _tile(total: Tensor) -> int:
    return GPU_TILE if total.is_cuda else CPU_TILE
