"""Rounding weights to FP8, with the scales that the server expects to be shared."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.core.formats.scheme import FP8_BLOCK, Scheme
from bitlathe.core.formats.weights import Fp8Weight, spread_blocks

FP8_MAX = 448.0
# For weights that are all zero. Marlin holds scales in 16 bits, so they stay clear of float16's underflow.
SMALLEST_SCALE = 2.0**-24


def round_unit(scheme: Scheme, weights: list[Tensor], input_peak: Tensor | None) -> list[Fp8Weight]:
    """Round the parts of one fused unit, or one expert's gate and up.

    They get one input scale and, with a scale for each tensor, one weight scale: the server keeps only the largest,
    and would round the other parts a second time. `input_peak` is the largest absolute input that calibration saw.
    """
    input_scale = None
    if scheme.static_activations:
        assert input_peak is not None
        input_scale = _scale(input_peak.max().reshape(1))
    if scheme.format == "fp8":
        scales = [_scale(torch.stack([weight.abs().max() for weight in weights]).max().reshape(1))] * len(weights)
    elif scheme.format == "fp8-channel":
        scales = [_scale(weight.abs().amax(1, keepdim=True)) for weight in weights]
    else:
        scales = [_scale(_block_peaks(weight)) for weight in weights]
    return [Fp8Weight(_round(weight, scale), scale, input_scale) for weight, scale in zip(weights, scales, strict=True)]


def _scale(peak: Tensor) -> Tensor:
    return (peak.float() / FP8_MAX).clamp_(min=SMALLEST_SCALE)


def _block_peaks(weight: Tensor) -> Tensor:
    rows, columns = weight.shape
    whole = pad(weight.abs(), (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK)).contiguous()
    return whole.view(len(whole) // FP8_BLOCK, FP8_BLOCK, -1, FP8_BLOCK).amax((1, 3))


def _round(weight: Tensor, scales: Tensor) -> Tensor:
    scaled = weight.float() / spread_blocks(scales, *weight.shape)
    return scaled.clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)  # the cast does not saturate
