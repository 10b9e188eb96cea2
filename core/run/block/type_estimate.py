"""What rounding a linear to each of a format's named types would add to the KL. kl_estimate.py has the method."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.core.formats.tensor_types import TensorTypes
from bitlathe.core.methods.hessian import damped, doubt_for, pivots
from bitlathe.core.methods.quantizers.registry import grid_quantizer
from bitlathe.core.methods.solver import searched
from bitlathe.core.methods.statistics import Statistics

SAMPLED_ROWS, FEWEST_ROWS = 64, 8  # of a batch, and of each expert in it
GROUP = 32  # columns whose peak stands for their error


def costs_of_columns(statistics: Statistics, per_expert: bool) -> Tensor:
    """What GPTQ leaves of an error in each column [batch, columns]."""
    return pivots(damped(statistics, None, doubt_for(per_expert))) / statistics.moments.shape[-1]


def type_losses(types: TensorTypes, weights: Sequence[Tensor], row_costs: Tensor, column_costs: Tensor) -> Tensor:
    """The losses [types, batch], where a squared error costs its row's times its column's [batch, columns].

    Rows are padded with zeros to suit every type, so the result holds whether a plan pads them or not.
    """
    extra = (0, -column_costs.shape[1] % types.widest_block)
    costs = pad(column_costs, extra)
    rows = max(FEWEST_ROWS, SAMPLED_ROWS // len(weights))
    some = slice(None, None, len(row_costs) // rows | 1)  # odd, or it could meet the same rows of every head
    sample = pad(torch.stack([weight[some].float() for weight in weights]), extra)

    errors = []
    for name in types.names:
        quantizer = grid_quantizer(types.numbers(name), [[sample]])
        squares = searched(sample, costs, quantizer).dequantize().sub_(sample).square_()
        errors.append((squares.sum(1) * costs).sum(1))
    # Errors go with the square of a group's peak. Sampled rows give the factor, all rows the peaks.
    peaks = torch.stack([_costly_peaks(pad(weight, extra), each) for weight, each in zip(weights, costs, strict=True)])
    return torch.stack(errors) / peaks[:, some].sum(1).clamp(min=1e-30) * (peaks @ row_costs)


def _costly_peaks(weight: Tensor, costs: Tensor) -> Tensor:
    """[rows]"""
    peaks = torch.unflatten(weight, 1, (-1, GROUP)).abs().amax(-1).float()
    return peaks.square() @ costs.view(-1, GROUP).sum(1)
