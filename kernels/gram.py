"""XᵀX for many tokens, of which only one triangle is computed."""

import torch
from torch import Tensor

CPU_TILE = 192


def add_gram(total: Tensor, rows: Tensor) -> None:
    """Add rowsᵀ rows to the lower triangle of `total` (float32); what lies above it is undefined."""
    if rows.is_cuda:
        total += rows.T @ rows if rows.dtype == torch.float32 else torch.mm(rows.T, rows, out_dtype=torch.float32)
        return
    columns = rows.T.contiguous()
    for start in range(0, len(columns), CPU_TILE):
        stop = start + CPU_TILE
        total[start:, start:stop] += columns[start:] @ columns[start:stop].T


def mirrored(total: Tensor) -> Tensor:
    """The symmetric matrix whose lower triangle is in `total`."""
    lower = total.tril(-1)
    return lower.add(lower.mT).add_(total.diagonal(dim1=-2, dim2=-1).diag_embed())
