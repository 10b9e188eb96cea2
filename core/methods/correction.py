"""The change to a linear that makes up for the drift that its input predicts."""

import torch
from torch import Tensor

from bitlathe.core.methods.hessian import diagonal
from bitlathe.core.methods.statistics import Drift, Statistics

OUTPUT_STRENGTH = 0.85  # in full, correcting the residual stream fits the calibration text at the cost of other text
LONGEST_DRIFT = 3.0  # times the median token's


def tamed(drift: Tensor) -> Tensor:
    """[tokens, width] with its outliers shortened: an attention sink's can be so large that the fit serves it alone."""
    size: Tensor = drift.float().norm(dim=-1, keepdim=True)
    return drift * (LONGEST_DRIFT * size.median() / size.clamp(min=1e-30)).clamp(max=1).to(drift.dtype)


def corrections(statistics: Statistics, drift: Drift, hessian: Tensor) -> Tensor:
    """The ridge regression of the drift on the input, [batch, drift's width, columns]. `hessian` is the damped H."""
    lower, failures = torch.linalg.cholesky_ex(hessian)
    size = diagonal(statistics.moments).mean(-1).clamp(min=1e-30)[:, None, None]
    found, chance = (
        torch.linalg.solve_triangular(lower, (each / size).mT, upper=False) for each in (drift.cross, drift.noise)
    )
    # Only what exceeds chance is believed, and chance is itself known only to about this share.
    doubt = (2 / hessian.shape[-1]) ** 0.5
    share = chance.square().sum(1) / found.square().sum(1).clamp(min=1e-30)
    belief: Tensor = (1 - (1 + doubt) * share).clamp(0, 1)
    fitted: Tensor = torch.linalg.solve_triangular(lower.mT, found, upper=True).mT
    belief *= OUTPUT_STRENGTH if drift.of_output else 1
    return fitted.mul_(belief[..., None] * (failures == 0)[:, None, None]).nan_to_num_(0, 0, 0)
