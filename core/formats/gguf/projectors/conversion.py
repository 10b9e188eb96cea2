"""Making a projector's tensor from its source, and the source from its tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor

from bitlathe.core.formats.gguf.projectors.projector import CHANNELS, TowerTensor


def to_projector(tensor: TowerTensor, source: Tensor) -> Tensor:
    values = source[list(tensor.rows)] if tensor.rows else source
    if tensor.frame is not None:
        values = values[:, :, tensor.frame]
    if tensor.channels_last:
        values = values.unflatten(1, (-1, CHANNELS)).mT
    if tensor.plus_one:
        values = values.float() + 1
    return values.reshape(tensor.shape)


def from_projector(parts: Iterable[tuple[TowerTensor, Tensor]]) -> Tensor:
    """The one source of these tensors, given their values."""
    source = None
    for tensor, stored in parts:
        values = stored.reshape(tensor.shape)
        if tensor.plus_one:
            values = values - 1
        if tensor.channels_last:
            values = values.flatten(2).mT
        if source is None:
            source = torch.empty(tensor.source_shape, dtype=values.dtype, device="cpu")
        if tensor.rows:
            source[list(tensor.rows)] = values
        elif tensor.frame is not None:
            source[:, :, tensor.frame] = values
        else:
            source.copy_(values.reshape(tensor.source_shape))
    assert source is not None
    return source
