"""Hidden states between blocks. They lie on disk, so memory does not grow with the samples."""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from io import BufferedIOBase
from itertools import chain, islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from bitlathe.core.errors import RunFailed
from bitlathe.core.network.network import Network
from bitlathe.core.network.sample import Sample
from bitlathe.core.network.weights import Weights
from bitlathe.core.system.disk import flush_to_disk
from bitlathe.core.system.transfers import Arrival, download, upload


@dataclass(frozen=True)
class Batch:
    samples: list[int]  # their numbers in the file
    lengths: list[int]
    hidden: Tensor  # [samples, longest, width], padded on the right

    def real(self, tensor: Tensor) -> Tensor:
        """A tensor with a row for each position of the batch -> [tokens, width], less padding."""
        rows = tensor.reshape(len(self.lengths), max(self.lengths), -1)
        if min(self.lengths) == max(self.lengths):
            return rows.flatten(0, 1)
        return torch.cat(self._unpadded(rows))

    def firsts(self, tensor: Tensor) -> Tensor:
        """The same -> [samples, width], the first token of each."""
        return tensor.reshape(len(self.lengths), max(self.lengths), -1)[:, 0]

    def peaks(self, hidden: Tensor) -> Tensor:
        """[samples, longest, width] -> each sample's largest magnitude, without the padding."""
        by_token = hidden.abs().amax(-1)
        if min(self.lengths) == max(self.lengths):
            return by_token.amax(-1)
        return torch.stack([sample.amax() for sample in self._unpadded(by_token)])

    def _unpadded(self, samples: Tensor) -> list[Tensor]:
        return [sample[:length] for sample, length in zip(samples, self.lengths, strict=True)]


@dataclass(frozen=True)
class States:
    """A file of [tokens, width], one sample after another."""

    path: Path
    lengths: Sequence[int]
    width: int
    dtype: torch.dtype
    dropped: frozenset[int] = frozenset()  # in the file, but left out of the batches
    pads: bool = True  # False: a batch holds samples of one length only
    numbers: Sequence[int] = ()  # each sample's place among the run's, where that is known

    @classmethod
    def of(cls, network: Network, path: Path, lengths: Sequence[int], numbers: Sequence[int] = ()) -> "States":
        return cls(path, lengths, network.width, network.dtype, pads=network.pads, numbers=numbers)

    @property
    def remaining_lengths(self) -> list[int]:
        return [length for sample, length in enumerate(self.lengths) if sample not in self.dropped]

    @property
    def longest(self) -> int:
        return max(self.lengths, default=0)

    @property
    def is_whole(self) -> bool:
        size = sum(self.lengths) * self.width * self.dtype.itemsize
        return self.path.is_file() and self.path.stat().st_size == size

    def without(self, samples: Collection[int]) -> "States":
        return replace(self, dropped=self.dropped.union(samples))

    def following(self, path: Path) -> "States":
        """The file that these states' batches make when written in order."""
        numbers = [number for sample, number in enumerate(self.numbers) if sample not in self.dropped]
        return replace(self, path=path, lengths=self.remaining_lengths, dropped=frozenset(), numbers=numbers)

    @contextmanager
    def reading(self, device: torch.device) -> Iterator[Callable[[int], Tensor]]:
        """Gives a function for the file's next so many rows."""
        with self.path.open("rb") as file:
            yield lambda rows: _read_rows(file, rows, self.width, self.dtype, device)

    def batches(self, tokens: int, device: torch.device) -> Iterator[Batch]:
        with self.reading(device) as read:
            for group in micro_batches(self.lengths, tokens, self.pads):
                lengths = [self.lengths[sample] for sample in group]
                stored = read(sum(lengths))
                if lengths[0] == lengths[-1] and self.dropped.isdisjoint(group):
                    yield Batch(list(group), lengths, stored.view(len(group), lengths[0], self.width))
                    continue
                by_sample = dict(zip(group, stored.split(lengths), strict=True))
                remaining = [sample for sample in group if sample not in self.dropped]
                if remaining:
                    rows = [by_sample[sample] for sample in remaining]
                    hidden = pad_sequence(rows, batch_first=True)
                    yield Batch(remaining, [len(each) for each in rows], hidden)

    def write(self, chunks: Iterable[Tensor]) -> None:
        with RowWriter(self.path) as writer:
            for chunk in chunks:
                writer.add(chunk.to(self.dtype))


class RowWriter(AbstractContextManager["RowWriter"]):
    """Files that grow side by side. Rows are written one call late, so a GPU need not wait."""

    def __init__(self, *paths: Path) -> None:
        self._files = [path.open("wb") for path in paths]
        self._arriving: Arrival | None = None

    def add(self, *rows: Tensor) -> None:
        """One tensor for each file."""
        earlier, self._arriving = self._arriving, download(*rows)
        self._write(earlier)

    def __exit__(self, failure: object, *_: object) -> None:
        with ExitStack() as files:
            for file in self._files:
                files.enter_context(file)
            self._write(None if failure else self._arriving)

    def _write(self, arriving: Arrival | None) -> None:
        if arriving:
            for file, rows in zip(self._files, arriving(), strict=True):
                file.write(rows.contiguous().view(torch.uint8).numpy().data)


@dataclass(frozen=True)
class Streams:
    """The hidden states that enter one block. They are saved, checked and reshared together."""

    original: States
    refits: bool = False  # the model as it is quantized so far has states of its own

    @property
    def quantized(self) -> States:
        path = self.original.path
        return replace(self.original, path=path.with_name(f"{path.name}.quantized"))

    def __iter__(self) -> Iterator[States]:
        return iter((self.original, self.quantized) if self.refits else (self.original,))

    def following(self, path: Path) -> "Streams":
        return replace(self, original=self.original.following(path))

    def flush(self) -> None:
        for states in self:
            flush_to_disk(states.path)


def micro_batches(lengths: Sequence[int], tokens: int, pads: bool = True) -> Iterator[range]:
    """Runs of samples, longest first, that hold at most `tokens` once padded, or one sample."""
    first = 0
    while first < len(lengths):
        last = min(first + max(1, tokens // lengths[first]), len(lengths))
        if not pads:
            last = first + lengths[first:last].count(lengths[first])
        yield range(first, last)
        first = last


def embedded(
    path: Path, network: Network, weights: Weights, samples: Sequence[Sample], share: slice = slice(None)
) -> States:
    """The first block's input for a `share` of `samples`, which are longest first."""
    numbers, samples = range(len(samples))[share], samples[share]
    states = States.of(network, path, [len(sample) for sample in samples], numbers)
    states.write(network.embed_samples(weights, samples))
    return states


def reshared(shares: Sequence[Streams], rank: int, size: int, path: Path) -> Streams:
    """One worker's share of the streams that another number of workers left."""
    files = [share.original for share in shares]
    lengths = sorted(chain.from_iterable(file.lengths for file in files), reverse=True)
    known = (zip(file.lengths, file.numbers, strict=False) for file in files)
    numbers = [number for _, number in heapq.merge(*known, key=lambda pair: -pair[0])]
    original = replace(files[0], path=path, lengths=lengths[rank::size], numbers=numbers[rank::size])
    mine = replace(shares[0], original=original)
    for states, *parts in zip(mine, *shares, strict=True):
        samples = (part.batches(1, torch.device("cpu")) for part in parts)
        ordered = heapq.merge(*samples, key=lambda batch: -batch.lengths[0])
        states.write(batch.hidden[0] for batch in islice(ordered, rank, None, size))
    return mine


def advanced(network: Network, index: int, block: nn.Module, states: States, path: Path, tokens: int) -> States:
    """`states` after block `index`, written to `path`."""
    following = states.following(path)
    batches = states.batches(tokens, network.device)
    following.write(batch.real(network.run_block(index, block, batch.hidden)) for batch in batches)
    return following


def _read_rows(file: BufferedIOBase, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    buffer = torch.empty(rows, width, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    if file.readinto(buffer.view(torch.uint8).numpy().data) != buffer.nbytes:
        raise RunFailed("A file of hidden states in the work folder is cut short. Delete that folder and start again.")
    return upload(buffer, device)
