"""Reading the blocks in turn. The next is read beside the arithmetic, as far as the host's memory allows."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.core.models.lazy import LazyBlock
from bitlathe.core.run.preparation import Prepared
from bitlathe.core.system.devices import HOST, MIB, total_memory
from bitlathe.core.system.shares import READ_AHEAD
from bitlathe.core.system.transfers import pinned

READ_AHEAD_PARAMETERS = 128 * MIB  # on a CPU, a larger block would cost more in memory than it saves in time


class Read(NamedTuple):
    weights: Mapping[str, Tensor]
    digest: str
    seconds: float


class BlockReader(AbstractContextManager["BlockReader"]):
    def __init__(self, prepared: Prepared, indices: Sequence[int], workers: int, *, digests: bool = False) -> None:
        self._prepared, self._waiting, self._digests = prepared, [*indices], digests
        sizes = (sum(each.parameters for each in block.linears) for block in prepared.plan.architecture.blocks)
        self._ahead = prepared.network.device.type == "cuda" or max(sizes) < READ_AHEAD_PARAMETERS
        self._room = int(READ_AHEAD * total_memory(HOST)) // workers if self._ahead else 0
        self._disk = ThreadPoolExecutor(1)
        self._coming: Future[Read] | None = None

    def take(self) -> Read:
        """The next of the blocks."""
        read = self._coming.result() if self._coming else self._read(self._waiting.pop(0))
        self._coming = self._disk.submit(self._read, self._waiting.pop(0)) if self._ahead and self._waiting else None
        return read

    def __exit__(self, *_: object) -> None:
        self._disk.shutdown()

    def _read(self, index: int) -> Read:
        began, prepared = time.monotonic(), self._prepared
        source, device = prepared.weights, prepared.network.device
        path = source.architecture.block_path(index)
        weights = LazyBlock(
            source.architecture, index, lambda name: pinned(source.tensor(f"{path}.{name}"), device), self._room
        )
        weights.fill()
        seconds = time.monotonic() - began
        return Read(weights, source_digest(prepared, index, weights) if self._digests else "", seconds)


def source_digest(prepared: Prepared, index: int, weights: Mapping[str, Tensor]) -> str:
    """A digest of what a block is made from: its weights as they are read, and for the first also its input."""
    digest = hashlib.sha256()
    entering = [prepared.weights.embedding()] if index == 0 and prepared.samples else []
    for tensor in chain(entering, (weights[name] for name in sorted(weights))):
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
