"""A model's weights as the passes over it read them, whether from a source, an export or a transform of one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.network.lazy import LazyBlock


@dataclass(frozen=True)
class Vision:
    """What a model needs to see pictures, besides its language model."""

    document: dict[str, Any]  # the whole model's config.json
    tensors: Mapping[str, Tensor]  # the towers', under any names that transformers loads; read when asked for
    processor_files: Mapping[str, Mapping[str, Any]]  # preprocessor_config.json and processor_config.json, by name


class Weights(ABC):
    """Each call reads afresh, so callers may change them."""

    architecture: Architecture
    folder: Path

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """One tensor, by its full name."""

    def block(self, index: int) -> LazyBlock:
        """The tensors that `architecture.block_shapes(index)` lists. An expert's are read at each use."""
        path = self.architecture.block_path(index)
        return LazyBlock(self.architecture, index, lambda name: self.tensor(f"{path}.{name}"))

    def block_for(self, index: int, device: torch.device, room: int = 0) -> Mapping[str, Tensor]:
        """The same tensors, for use on `device`. A source keeps `room` bytes of its experts on the host."""
        return self.block(index)

    def vision(self) -> Vision | None:
        """None if it takes no pictures."""
        return None

    def embedding(self) -> Tensor:
        return self.tensor(self.architecture.embedding)

    def final_norm(self) -> Tensor:
        return self.tensor(self.architecture.final_norm)

    def head(self) -> Tensor:
        return self.tensor(self.architecture.head_weight)
