"""`rounding.steps` for use inside Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def steps(values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The nearest level counted from zero, with halves going to the even one. NaN stays NaN."""
    ratios = tl.div_rn(values, scales)  # Triton's `/` is approximate
    # float32 has no fractions near 1.5 * 2**23, so the sum rounds. libdevice's rint would not run in the interpreter.
    nearest = (ratios + 12582912.0) - 12582912.0
    return tl.clamp(nearest, -zeros, top - zeros, propagate_nan=tl.PropagateNan.ALL)
