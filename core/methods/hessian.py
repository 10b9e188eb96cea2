"""From measured statistics to a Hessian that a solver can trust: damped, and then factored.

The factor is the LDL form that gptq.py cites. Damping that grows with columns / tokens is our own.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.core.methods.statistics import Statistics
from bitlathe.core.system.transfers import upload

DAMPING = 0.03  # of each diagonal entry
FLOOR = 0.001  # of the mean diagonal entry, for channels that the data hardly uses
DOUBT, EXPERT_DOUBT = 1.8, 2.5  # of the median diagonal entry, with one token for each column
RETRIES = (0.1, 1.0)  # extra damping for a matrix that will not factor


def chance_in(tokens: int, columns: int) -> float:
    """Measured correlations are noise in proportion to columns / tokens."""
    return 0.2 * columns / max(tokens, 1)


def damping_for(tokens: int, columns: int) -> float:
    return DAMPING + chance_in(tokens, columns)


def doubt_for(per_expert: bool) -> float:
    """What a solve gives `damped`. A few of an expert's tokens make up most of what its down projection reads."""
    return EXPERT_DOUBT if per_expert else DOUBT


def damped(statistics: Statistics, scales: Tensor | None = None, doubt: float = 0) -> Tensor:
    """The Hessians [batch, columns, columns], positive definite, with a mean diagonal near 1.

    With `scales` [batch, columns], they are then made those of the inputs divided by these.
    With `doubt`, the diagonal rises further, by so many times √(columns / tokens) of its median.
    That is how far the eigenvalues of a sample's covariance stray, by Marchenko and Pastur's law.
    """
    moments = statistics.moments
    columns, shares = moments.shape[-1], []
    for tokens in statistics.tokens:
        scarce = math.sqrt(columns / max(tokens, 1))
        shares.append([damping_for(tokens, columns), FLOOR + 4 / max(tokens, 1), scarce])
    damping, floor, scarcity = upload(torch.tensor(shares, device="cpu"), moments.device).split(1, -1)
    hessian = moments / diagonal(moments).mean(-1).clamp(min=1e-30)[:, None, None]
    if doubt:  # of the median, as a few channels can make up most of the mean
        median = diagonal(hessian).sort().values[:, columns // 2, None]
        floor = floor + doubt * scarcity * median
    diagonal(hessian).mul_(1 + damping).add_(floor)
    return hessian if scales is None else hessian.div_(scales[:, None]).div_(scales[..., None])


def diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def pick(matrices: Tensor, rows: Tensor) -> Tensor:
    """Of each matrix [batch, n, m], that entry's `rows` [batch, k]."""
    batch, count, _ = matrices.shape
    flat = rows
    if batch > 1:
        flat = rows + torch.arange(0, batch * count, count, device=rows.device)[:, None]
    return matrices.flatten(0, 1).index_select(0, flat.flatten()).view(*rows.shape, -1)


def transposed(matrices: Tensor) -> Tensor:
    """[batch, n, m] -> a contiguous [batch, m, n]."""
    if matrices.is_cuda:
        return matrices.mT.contiguous()
    # A CPU transposes only a lone matrix in tiles that suit its cache.
    result = matrices.new_empty(matrices.mT.shape)
    for each, matrix in zip(result, matrices, strict=True):
        each.copy_(matrix.T)
    return result


def _reorder(matrices: Tensor, order: Tensor) -> Tensor:
    """Put each matrix's rows and columns in that entry's `order` [batch, n], in place."""
    return torch.gather(pick(matrices, order), 2, order[:, None].expand_as(matrices), out=matrices)


@dataclass(frozen=True)
class Factor:
    """H = (I + C)ᵀ D (I + C), with columns in `order` and C strictly lower.

    The loss is then a sum of squares. D is an error's cost once later columns make up for it.
    """

    order: Tensor  # [batch, columns], the most important column first
    coupling: Tensor  # C: how much of each earlier column's error a column makes up for
    importance: Tensor  # D, in the original order
    extra_damping: list[float | None]  # for each entry; None where none helped and C is zero
    span: int = 1  # the order keeps each group of so many columns together


def factor(hessian: Tensor, span: int = 1) -> Factor:
    """This uses `hessian` up, so that at most two matrices of its size exist at a time."""
    rising = _rising(diagonal(hessian), span)
    lower, failures = torch.linalg.cholesky_ex(_reorder(hessian, rising))
    extra: list[float | None] = [0.0] * len(hessian)
    for entry, failure in enumerate(failures.tolist()):
        if failure:
            lower[entry], extra[entry] = _factor_damped(hessian[entry])
    del hessian
    roots = diagonal(lower).clone()
    importance = torch.empty_like(roots).scatter_(-1, rising, roots.square())
    coupling = lower.div_(roots[:, None]).mT.flip(-2, -1).contiguous()
    diagonal(coupling).zero_()
    return Factor(rising.flip(-1), coupling, importance, extra, span)


def _rising(sizes: Tensor, span: int) -> Tensor:
    """The groups from the least to the greatest, and so too the columns within each."""
    if span == 1:
        return sizes.argsort(stable=True)
    groups = torch.unflatten(sizes, -1, (-1, span))
    outer = groups.sum(-1).argsort(stable=True)
    return (pick(groups.argsort(stable=True), outer) + span * outer[..., None]).flatten(1)


def pivots(hessian: Tensor) -> Tensor:
    """A factor's `importance` alone, with no wait for a GPU. This too uses `hessian` up.

    A matrix that will not factor gives its diagonal.
    """
    plain, rising = diagonal(hessian).sort(stable=True)
    lower, failures = torch.linalg.cholesky_ex(_reorder(hessian, rising))
    found = plain.where(failures[:, None] != 0, diagonal(lower).square())
    return torch.empty_like(plain).scatter_(-1, rising, found)


def _factor_damped(matrix: Tensor) -> tuple[Tensor, float | None]:
    for extra in RETRIES:
        lower, failure = torch.linalg.cholesky_ex(matrix + (extra * matrix.diagonal()).diag())
        if not failure:
            return lower, extra
    return matrix.diagonal().sqrt().diag(), None
