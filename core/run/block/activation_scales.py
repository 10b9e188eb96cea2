"""The scales that a server needs for a block's activations, from the peaks that calibration saw."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bitlathe.core.architecture.description import Block
from bitlathe.core.formats.activations import calibrated_scale
from bitlathe.core.formats.fp8 import BY_TENSOR
from bitlathe.core.methods.scaled import ScaledBlock
from bitlathe.core.planning.plan import Plan
from bitlathe.core.system.transfers import upload


def input_scales(plan: Plan, index: int, peaks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`peaks` are by module. Experts all get their largest, as kernels differ in whose they use."""
    tensors: dict[str, Tensor] = {}
    for linear in plan.architecture.blocks[index].linears:
        if linear.names[0] not in peaks:
            continue
        scheme = plan.scheme_of(index, linear)
        assert scheme.input_scale and scheme.activations
        suffix, stored = scheme.input_scale
        peak = torch.stack([peaks[name] for name in linear.names]).max()
        scale = calibrated_scale(scheme.activations, peak)
        if stored.of_inputs == "divisor":
            scale = scale.reciprocal()
        tensors |= {f"{name}.{suffix}": scale.clone() for name in linear.names}
    return tensors


def cache_scales(block: Block, scaled: ScaledBlock, keys: Tensor, values: Tensor) -> dict[str, Tensor]:
    """`values` are the peaks [KV heads, size] in the original block, before any scale is folded."""
    assert block.values
    for input_ in block.inputs:
        if input_.fold and input_.fold.source == block.values.name:
            folded = scaled.folded(input_.linears[:1])
            if folded.columns is not None:
                by_query = values.repeat_interleave(folded.columns.numel() // values.numel(), 0)
                values = folded.input_peaks(upload(by_query.view(1, -1), folded.columns.device)).cpu()
    peaks = zip(block.cache_scales, (keys, values.max()), strict=True)
    return {name: calibrated_scale(BY_TENSOR, peak) for name, peak in peaks}
