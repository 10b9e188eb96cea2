"""Linears that a file stores otherwise than the model multiplies them.

Blocks of columns share their scales, so whatever moves a column must come before the solve.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bitlathe.core.architecture.description import Rows
from bitlathe.core.errors import BadWeights
from bitlathe.core.formats.format import Scheme
from bitlathe.core.formats.packing import pack
from bitlathe.core.formats.tensor_types import LatentSplit
from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.methods.catalog import METHODS, Method
from bitlathe.core.methods.hessian import damped
from bitlathe.core.methods.quantizers.base import Problem, join_rows
from bitlathe.core.methods.quantizers.registry import grid_quantizer, quantizer_for
from bitlathe.core.methods.sensitivity import Fisher
from bitlathe.core.methods.solver import Solver
from bitlathe.core.methods.statistics import Statistics
from bitlathe.core.methods.two_sided import in_stages

WEIGHTS_AT_ONCE = 1 << 22


def reordered_problem(problem: Problem, order: Tensor) -> Problem:
    """`order` [columns] gives the model's column for each stored one."""
    assert not problem.folded.column_rotation  # only linear attention is reordered, and a gate follows its values
    scales = problem.folded.columns
    folded = problem.folded._replace(columns=None if scales is None else scales[:, order])
    return replace(problem, target=problem.target[..., order], folded=folded)


def reordered_statistics(statistics: Statistics, order: Tensor) -> Statistics:
    """The drift is left out, as the targets have been moved by it already."""

    def both_ways(moments: Tensor) -> Tensor:
        return moments[:, order[:, None], order]

    peaks, unweighted = statistics.peaks, statistics.unweighted
    return Statistics(
        moments=both_ways(statistics.moments),
        tokens=statistics.tokens,
        peaks=None if peaks is None else peaks[:, order],
        unweighted=None if unweighted is None else both_ways(unweighted),
    )


def values_problem(problem: Problem, split: LatentSplit) -> Problem:
    """The rows that make values. G's tiles span the keys' rows too, and so are dropped."""

    def values(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 1, (split.heads, -1))[:, :, split.key_rows :].flatten(1, 2)

    divisors, rotation = problem.folded.rows, problem.folded.row_rotation
    if rotation:
        rotation = rotation._replace(places=Rows(rotation.places.run))
    return replace(
        problem,
        target=values(problem.target),
        folded=problem.folded._replace(rows=None if divisors is None else values(divisors), row_rotation=rotation),
        fisher=problem.fisher and Fisher(problem.fisher.sizes, []),
        tiles=(),
    )


def solve_keys(problem: Problem, split: LatentSplit, statistics: Statistics | None, method: Method) -> QuantizedWeight:
    """The rows that make keys, transposed within each head: [heads * latent, key_rows].

    The latent's channels are now rows, which make up for one another by the latent's H, as by a G.
    """
    by_head = problem.folded.scaled(problem.target)[0].unflatten(0, (split.heads, -1))
    weight = by_head[:, : split.key_rows].mT.contiguous()
    quantizer, solver = grid_quantizer(split.keys, [[weight]]), Solver(method, None)
    if statistics and method.compensates:
        tiles = list(damped(statistics, problem.folded.columns))
        solved = in_stages(weight, tiles, method.stages, lambda part, rows: solver.solve(part, quantizer.rows(rows)))
    else:
        solved = solver.solve(weight, quantizer)
    stack = quantizer.stack(solved)
    return stack.with_tensors(each.flatten(0, 1).cpu() for each in stack.tensors)


def joined_latent(keys: Tensor, values: Tensor, split: LatentSplit) -> Tensor:
    """The model's one weight [rows, latent], from the two that are stored."""
    by_head = torch.unflatten(keys, 0, (split.heads, -1)).mT, torch.unflatten(values, 0, (split.heads, -1))
    return torch.cat(by_head, 1).flatten(0, 1)


def rounded_alone(scheme: Scheme, name: str, weight: Tensor, device: torch.device, path: str = "") -> dict[str, Tensor]:
    """The packed tensors of a matrix whose inputs are not measured, such as an embedding. `path` precedes its name."""
    quantizer, solver, packed = quantizer_for(scheme), Solver(METHODS["rtn"], None), []
    for band in weight.split(max(1, WEIGHTS_AT_ONCE // weight.shape[1])):
        part = join_rows(quantizer.solve_bands([band], band.abs().amax(0).to(device).float(), solver))
        if not part.dequantize().isfinite().all():
            cause = f"{path}{name} has weights too large for this format's 16-bit scales."
            raise BadWeights(f"{cause} Keep it in 16 bit with --skip, or check the source model.", path + name)
        packed.append(pack(scheme, part))
    module = name.removesuffix(".weight")
    return {f"{module}.{suffix}": torch.cat([each[suffix] for each in packed]) for suffix in packed[0]}
