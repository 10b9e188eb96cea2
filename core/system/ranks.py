"""The workers of one run, and what they say to each other.

A lone worker does the same with no communication.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bitlathe.core.errors import BitlatheError, RunFailed
from bitlathe.core.events import Event
from bitlathe.kernels.memory import out_of_memory

PATIENCE_SECONDS = 30 * 60  # for a machine that vanishes without closing its connections
QUOTED_LENGTH = 600  # of a library's error
T = TypeVar("T")
AGAIN = "Run the same command again, with any number of workers: finished blocks are kept."
NCCL_ADVICE = (
    "Set NCCL_DEBUG=WARN to see NCCL's own account. In a container, give it more shared memory, "
    "as with docker's --shm-size=1g."
)


class WorkerLost(RunFailed):
    """The connection to another worker broke."""


class SumFailed(WorkerLost):
    """The workers could not add up their tensors. The cause may be known to this worker alone."""


@dataclass
class Ranks:
    """Every worker must make the same calls in the same order.

    Each call first asks whether any has failed.
    """

    rank: int = 0
    size: int = 1
    control: Any = None  # a Gloo group: unlike NCCL, it notices at once that a peer has gone
    has_met: bool = False
    ended: bool = False  # nobody is listening any more
    lost: bool = False  # an exchange broke off, so no other run can use these workers

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sharing(self, device: torch.device) -> int:
        """At most how many workers use this device's memory."""
        return self.size if device.type == "cpu" else 1

    def mine(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def my_share(self, costs: Sequence[float]) -> list[int]:
        """This worker's tasks. The costliest goes first, each to whoever has least so far."""
        loads = [0.0] * self.size
        owners = {}
        for task in sorted(range(len(costs)), key=lambda task: -costs[task]):
            owners[task] = loads.index(min(loads))
            loads[owners[task]] += costs[task]
        return sorted(task for task, owner in owners.items() if owner == self.rank)

    def collect(self, value: T) -> list[T]:
        """Every worker's value, on every worker."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self._connected():
            self._wait_for_all()
            dist.all_gather_object(values, value, self.control)
        for each in values:
            if isinstance(each, BitlatheError):
                self.ended = True
                raise each
        return values

    def gather(self, value: T) -> list[T]:
        """Every worker's value on the leader; the others get nothing."""
        if self.size == 1:
            return [value]
        self.collect(None)
        values: list[Any] = [None] * self.size if self.leads else []
        with self._connected():
            dist.gather_object(value, values or None, 0, self.control)
        return values

    def add_up(self, tensor: Tensor) -> None:
        """Replace a large tensor by its sum over the workers; between GPUs this goes through NCCL."""
        if self.size > 1:
            self.collect(None)
            try:
                dist.all_reduce(tensor)
            except RuntimeError as error:
                self.ended = self.lost = True
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise SumFailed(f"{_sum_failure(error, tensor.device)} {AGAIN}") from error

    def prove(self, device: torch.device) -> None:
        """NCCL connects and takes its buffers at its first use, which had better be before any download or work."""
        try:
            count = torch.ones(1, device=device)
            dist.all_reduce(count)
            if count.item() != self.size:
                raise RuntimeError(f"{self.size} ones added up to {count.item():g}")
        except RuntimeError as error:
            self.ended = self.lost = True
            raise SumFailed(_sum_failure(error, device)) from error

    def merged(self, events: Iterable[Event]) -> Iterable[Event]:
        """Every worker's events, once all have finished theirs.

        A lone worker's come as they happen.
        """
        return events if self.size == 1 else chain.from_iterable(self.collect(list(events)))

    def finish(self) -> None:
        """The last meeting. After it, a failure concerns only the worker that has it."""
        self.collect(None)
        self.ended = True

    def announce(self, error: BaseException) -> None:
        """Make the other workers' next call raise, with this worker's cause."""
        if self.size > 1 and not self.ended:
            kind = type(error) if isinstance(error, BitlatheError) else RunFailed
            cause = str(error) if isinstance(error, BitlatheError) else repr(error)
            with suppress(BitlatheError):
                self.collect(kind(f"Worker {self.rank}: {cause}"))

    def _wait_for_all(self) -> None:
        """Wait in Python, where Ctrl-C is heard.

        The first wait has no limit: downloads are slow.
        """
        arrived = threading.Event()
        everyone = dist.barrier(self.control, async_op=True).get_future()
        everyone.add_done_callback(lambda _: arrived.set())
        if not arrived.wait(PATIENCE_SECONDS if self.has_met else None):
            raise RuntimeError("no answer")
        everyone.wait()
        self.has_met = True

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.ended = self.lost = True
            if out_of_memory(error):
                raise
            raise WorkerLost(
                f"Another worker died or cannot be reached ({quoted(error)}); its own output has the cause. {AGAIN}"
            ) from error


def quoted(error: BaseException) -> str:
    """Quote an error on one line, without its C++ stack. NCCL puts the cause last."""
    text = " ".join(str(error).partition("Exception raised from")[0].split()).rstrip(".")
    return text if len(text) <= QUOTED_LENGTH else f"...{text[-QUOTED_LENGTH:]}"


def _sum_failure(error: RuntimeError, device: torch.device) -> str:
    if device.type == "cuda":
        return f"The GPUs cannot exchange data: {quoted(error)}. {NCCL_ADVICE}"
    return f"Another worker died or cannot be reached ({quoted(error)}); its own output has the cause."
