"""Tuning's passes over the blocks. Each holds one block at a time, with the states on disk."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from bitlathe.core.events import Event, Phase
from bitlathe.core.network.block_pass import BlockPass, BlockReader
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.sample import Sample
from bitlathe.core.network.states import States, advanced, embedded
from bitlathe.core.planning.tuning import gain_counts
from bitlathe.core.project.workfolder import WorkFolder
from bitlathe.core.run.mixes.divergence import Divergence
from bitlathe.core.run.preparation import Prepared
from bitlathe.core.run.reading import SourceReader
from bitlathe.core.run.tuning.gradients import GainGradients, round_inputs
from bitlathe.core.run.tuning.staged import StagedBlock
from bitlathe.core.system.ranks import Ranks
from bitlathe.core.system.transfers import download
from bitlathe.kernels.memory import out_of_memory

Report = Callable[[int], Phase]  # from the number of blocks that a pass has done


class NoGradients(Exception):
    """Every worker raises it at the same block."""


class StagedReader(BlockReader):
    def __init__(self, prepared: Prepared, staged: Path, logarithms: Tensor) -> None:
        super().__init__(prepared.weights, prepared.network.device)
        self._prepared, self._staged = prepared, staged
        self._logarithms = logarithms.split(gain_counts(prepared.plan))

    def read(self, index: int) -> StagedBlock:
        plan, dtype = self._prepared.plan, self._prepared.network.dtype
        self.latest = StagedBlock(self._staged, plan, index, self._logarithms[index], self.device, dtype)
        return self.latest


class Passes:
    """Samples are dealt into `shares`, which stay the same though the number of workers changes."""

    def __init__(self, prepared: Prepared, work: WorkFolder, ranks: Ranks, shares: int) -> None:
        self._prepared, self._work, self._ranks, self._shares = prepared, work, ranks, shares
        self._network, self._blocks = prepared.network, len(prepared.plan.architecture.blocks)
        self.batching = work.progress.batching.model_copy()

    def states(self, name: str, samples: Sequence[Sample]) -> list[States]:
        """This worker's shares of `samples`, which are longest first."""
        found = []
        for share in self._ranks.mine(range(min(self._shares, len(samples)))):
            numbers = range(share, len(samples), self._shares)
            path = self._work.tuning / f"{name}.{share}"
            found.append(States.of(self._network, path, [len(samples[number]) for number in numbers], numbers))
        return found

    def original(self, parts: Mapping[str, Sequence[Sample]], report: Report) -> Iterator[Event]:
        """Leave the states that the original's last block gives for each part, under its name."""
        reader = SourceReader(self._prepared, self._ranks.size)
        entering = [each for name, samples in parts.items() for each in self._embedded(name, samples)]
        yield from self._forward(reader, entering, report)
        for states in entering:
            _at(states, self._blocks).path.replace(states.path)

    def export(
        self, name: str, samples: Sequence[Sample], logarithms: Tensor, report: Report
    ) -> Generator[Event, None, list[States]]:
        """The states that the solved model's last block gives with these gains."""
        entering = self._embedded(name, samples)
        yield from self._forward(StagedReader(self._prepared, self._work.staged, logarithms), entering, report)
        return [_at(states, self._blocks) for states in entering]

    def kl(self, wanted: Sequence[States], found: Sequence[States]) -> float:
        """For a token of any worker's."""
        divergence = Divergence(self._prepared.weights, self._network)
        mine = [(divergence.means(a, [b])[0], sum(a.lengths)) for a, b in zip(wanted, found, strict=True)]
        means = [each for theirs in self._ranks.collect(mine) for each in theirs]
        return sum(kl * tokens for kl, tokens in means) / sum(tokens for _, tokens in means)

    def gradients(
        self, name: str, samples: Sequence[Sample], logarithms: Tensor, there: Report, back: Report
    ) -> Generator[Event, None, Tensor]:
        """All the workers' `GainGradients.sums` for the KL from the original's states of that name, on the host."""
        reader = StagedReader(self._prepared, self._work.staged, logarithms)
        inputs, gradients = self._embedded("inputs", samples), self.states("gradients", samples)
        yield from self._forward(reader, inputs, there, keeps=True)
        self._at_head(self.states(name, samples), inputs, gradients)
        sums: list[Tensor] = []

        def visit(block: LoadedBlock) -> Iterator[Event]:
            round_inputs(block, reader.latest)
            sums.insert(0, (yield from self._step_back(block, inputs, gradients)))

        yield from self._pass(reader).run(range(self._blocks)[::-1], visit, lambda i: back(self._blocks - i - 1))
        for states in gradients:
            _at(states, 0).path.unlink()
        return torch.cat(sums, 1)

    def _pass(self, reader: BlockReader) -> BlockPass:
        return BlockPass(self._network, reader, self.batching, self._ranks)

    def _embedded(self, name: str, samples: Sequence[Sample]) -> list[States]:
        shares = self.states(name, samples)
        for states in shares:
            share = slice(states.numbers[0], None, self._shares)
            embedded(_at(states, 0).path, self._network, self._prepared.weights, samples, share)
        return shares

    def _forward(
        self, reader: BlockReader, shares: Sequence[States], report: Report, *, keeps: bool = False
    ) -> Iterator[Event]:
        """A pass that `keeps` leaves every block's input for the way back."""

        def visit(block: LoadedBlock) -> Iterator[Event]:
            index = block.index
            if isinstance(reader, StagedReader):
                round_inputs(block, reader.latest)

            def attempt(tokens: int) -> None:
                for each in shares:
                    advanced(self._network, index, block.module, _at(each, index), _at(each, index + 1).path, tokens)

            yield from block.backoff.over_samples(_longest(shares), attempt)
            for each in () if keeps else shares:
                _at(each, index).path.unlink()

        return self._pass(reader).run(range(self._blocks), visit, report)

    def _at_head(self, wanted: Sequence[States], inputs: Sequence[States], gradients: Sequence[States]) -> None:
        divergence = Divergence(self._prepared.weights, self._network)
        for original, states, found in zip(wanted, inputs, gradients, strict=True):
            _at(found, self._blocks).write(divergence.gradients(original, _at(states, self._blocks)))
            _at(states, self._blocks).path.unlink()

    def _step_back(
        self, block: LoadedBlock, inputs: Sequence[States], gradients: Sequence[States]
    ) -> Generator[Event, None, Tensor]:
        index = block.index

        def attempt(tokens: int) -> Tensor | None:
            found = GainGradients(block, self._prepared.plan)
            try:
                for states, each in zip(inputs, gradients, strict=True):
                    _at(each, index).write(found.run(_at(states, index), _at(each, index + 1), tokens))
            except RuntimeError as error:
                if out_of_memory(error) or self._network.architecture.family.differentiable:
                    raise
                return None
            return found.sums

        sums = yield from block.backoff.over_samples(_longest(inputs), attempt)
        if any(self._ranks.collect(sums is None)) or sums is None:
            raise NoGradients(block.path)
        self._ranks.add_up(sums)
        for states, each in zip(inputs, gradients, strict=True):
            _at(states, index).path.unlink()
            _at(each, index + 1).path.unlink()
        return download(sums)()[0].clone()


def _at(states: States, index: int) -> States:
    """Those that enter block `index`."""
    return replace(states, path=states.path.with_name(f"{states.path.name}.at-{index}"))


def _longest(shares: Sequence[States]) -> int:
    return max((states.longest for states in shares), default=0)
