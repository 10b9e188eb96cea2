"""Comparing mixes at the run's size. Each is really solved, on some of the samples, and scored on others.

With n blocks, steps 0 to n - 1 solve the even spread and the mix that the measurements give. Steps n to 2n - 1 go back
through that mix, for each linear's share of its KL. The last n solve the mix that those shares give.
"""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from bitlathe.core.events import Event, Finding, Phase
from bitlathe.core.network.block_pass import BlockPass
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.sample import Sample
from bitlathe.core.network.states import States, Streams, advanced, embedded
from bitlathe.core.planning.mixes import Mix
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.project.progress import COMPARE, StageProgress
from bitlathe.core.project.workfolder import comparison_path
from bitlathe.core.run.block.calibrate import BlockCalibration, CalibrationOptions, calibrate
from bitlathe.core.run.block.linears import LinearSolver
from bitlathe.core.run.block.solve import quantized_variant, solve_linears
from bitlathe.core.run.block.token_weights import TokenWeights
from bitlathe.core.run.mixes.divergence import Divergence
from bitlathe.core.run.mixes.errors import StoredErrors, write_errors
from bitlathe.core.run.mixes.plans import MixPlans, read_comparison
from bitlathe.core.run.mixes.samples import split_samples
from bitlathe.core.run.mixes.shares import gradients_and_shares
from bitlathe.core.run.reading import SourceReader
from bitlathe.core.run.stages.stage import RunState, Stage
from bitlathe.core.system.disk import flush_to_disk, write_atomically

# A stream is a part of the samples, with the model that it goes through.
Stream = tuple[str, str]
SOLVING, WEIGHED, GRADIENTS = ("solving", "original"), ("weighing", "alone"), ("weighing", "gradients")
JUDGING, WEIGHING = ("judging", "original"), ("weighing", "original")
FIRST_STREAMS = (SOLVING, JUDGING, WEIGHING, WEIGHED, ("judging", "alone"), ("judging", "even"))
LAST_STREAMS = (("solving", "again"), ("judging", "neighbours"))
CALIBRATIONS, SOLVES, JUDGED_PASSES = 2, 3, 9  # of each block, where the way back counts as three passes


class CompareStage(Stage):
    name = COMPARE
    passes = 3

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        parts = split_samples(self.prepared.samples)
        assert parts
        self._samples: Mapping[str, Sequence[Sample]] = parts._asdict()
        self._network, self._plans = self.prepared.network, MixPlans(self.prepared, self.work)
        self._found = read_comparison(self.work, self._found_path(self.progress.done))
        self._found.tokens = sum(map(len, parts.judging))

    def run(self) -> Iterator[Event]:
        if self._plan("alone").schemes == self._plan("even").schemes:  # the size leaves no choice
            return
        self.work.measuring.mkdir(exist_ok=True)
        count, batching = self.blocks, self.work.progress.batching.model_copy()
        blocks = BlockPass(self._network, SourceReader(self.prepared), batching, copies=2)
        if self.progress.done < count:
            yield from self._forward(blocks, FIRST_STREAMS, ["alone", "even"], 0)
        if self.progress.done < 2 * count:
            yield from self._backward(blocks)
        if self._plan("neighbours").schemes != self._plan("alone").schemes:
            yield from self._forward(blocks, LAST_STREAMS, ["neighbours"], 2 * count)
            self._judge(["neighbours"])
        path = write_atomically(comparison_path(self.work.path), self._found.model_dump_json())
        spent = list(self.work.measuring.glob("compare-*"))
        self.record(StageProgress(done=3 * count, finished=True), path, spent=spent)

    def _plan(self, mix: Mix) -> Plan:
        return compared_plan(self._plans.allocate(mix, self._found)[0])

    def _forward(
        self, blocks: BlockPass, streams: Sequence[Stream], mixes: Sequence[Mix], before: int
    ) -> Iterator[Event]:
        """A pass whose first step follows so many steps `before` it. Its first stream calibrates."""
        plans, start = {mix: self._plan(mix) for mix in mixes}, self.progress.done - before
        if start == 0:
            for stream in streams:
                embedded(self._states(stream, 0).path, self._network, self.prepared.weights, self._samples[stream[0]])

        def step(block: LoadedBlock) -> Iterator[Event]:
            yield from of_memory(self._solve_block(block, streams, plans))
            index = block.index
            written = [self._states(stream, index + 1).path for stream in streams]
            if WEIGHED in streams:  # its inputs stay for the way back
                written += [self._errors_path(index), self._states(WEIGHED, index).path]
            entered = [self._states(stream, index).path for stream in streams if stream != WEIGHED]
            spilled = entered[0].parent.glob(f"{entered[0].name}.*")
            self._save(before + index + 1, written, [*entered, *spilled])

        def phase(index: int) -> Phase:
            return self.phase(before + index, f"trying mixes on block {index + 1}")

        yield from blocks.run(range(start, self.blocks), step, phase)

    def _solve_block(self, block: LoadedBlock, streams: Sequence[Stream], plans: Mapping[Mix, Plan]) -> Iterator[Event]:
        calibration = None
        if next(iter(plans.values())).recipe.method.needs_data:
            calibration = yield from self._calibrate(block, streams[0])
        else:
            self._states(streams[0], block.index + 1).path.touch()
        yield from self._advance(block, block.module, [each for each in streams[1:] if each[1] == "original"])
        for mix, plan in plans.items():
            linears = LinearSolver(plan, block, self.prepared.plain_dtype, {})
            yield from solve_linears(block, calibration, linears)
            own = [stream for stream in streams if stream[1] == mix]
            yield from self._advance(block, quantized_variant(block, linears), own)
            if mix == WEIGHED[1]:
                write_errors(self._errors_path(block.index), linears.of_linears, linears.effective, block.weights)

    def _calibrate(self, block: LoadedBlock, stream: Stream) -> Generator[Event, None, BlockCalibration]:
        options = CalibrationOptions(TokenWeights.expected(self._samples[stream[0]]))
        states, following = self._states(stream, block.index), self._states(stream, block.index + 1)
        calibration = yield from calibrate(block, Streams(states), following.path, options)
        if calibration.streams.original.dropped:  # they stay in the next file, so that its lengths need not be saved
            yield from self._advance(block, block.module, [stream])
        return calibration

    def _advance(self, block: LoadedBlock, module: nn.Module, streams: Sequence[Stream]) -> Iterator[Event]:
        for stream in streams:
            states, following = self._states(stream, block.index), self._states(stream, block.index + 1)
            attempt = partial(advanced, self._network, block.index, module, states, following.path)
            yield from block.backoff.over_samples(states.longest, attempt)

    def _judge(self, mixes: Sequence[Mix]) -> None:
        original, ends = self._states(JUDGING, self.blocks), [self._states(("judging", m), self.blocks) for m in mixes]
        means = Divergence(self.prepared.weights, self._network).means(original, ends)
        self._found.kl |= {mix: kl for mix, kl in zip(mixes, means, strict=True) if math.isfinite(kl)}

    def _backward(self, blocks: BlockPass) -> Iterator[Event]:
        count = self.blocks
        if self.progress.done == count:
            self._judge(["alone", "even"])
            ends = self._states(WEIGHING, count), self._states(WEIGHED, count)
            self._states(GRADIENTS, count).write(Divergence(self.prepared.weights, self._network).gradients(*ends))

        def step(block: LoadedBlock) -> Iterator[Event]:
            index = block.index
            inputs, errors = self._states(WEIGHED, index), StoredErrors(self._errors_path(index), self._network.device)
            given, found = self._states(GRADIENTS, index + 1), self._states(GRADIENTS, index)
            attempt = partial(gradients_and_shares, block, errors, inputs, given, found)
            self._found.shares[index] = yield from block.backoff.over_samples(inputs.longest, attempt)
            del errors, attempt  # Windows deletes no file that is open
            self._save(2 * count - index, [found.path], [inputs.path, given.path, self._errors_path(index)])

        def phase(index: int) -> Phase:
            return self.phase(2 * count - index - 1, f"back through quantized block {index + 1}")

        yield from blocks.run(range(2 * count - self.progress.done)[::-1], step, phase)

    def _save(self, done: int, written: list[Path], spent: list[Path]) -> None:
        for path in written:
            flush_to_disk(path)
        found = write_atomically(self._found_path(done), self._found.model_dump_json())
        self.record(StageProgress(done=done), found, *written, spent=[*spent, self._found_path(done - 1)])

    def _states(self, stream: Stream, index: int) -> States:
        """Those that enter block `index`."""
        lengths = [len(sample) for sample in self._samples[stream[0]]]
        path = self.work.measuring / f"compare-{'-'.join(stream)}-{index}"
        return States.of(self._network, path, lengths, range(len(lengths)))

    def _errors_path(self, index: int) -> Path:
        return self.work.measuring / f"compare-errors-{index}"

    def _found_path(self, done: int) -> Path:
        return self.work.measuring / f"compare-found-{done}"


def compared_plan(plan: Plan) -> Plan:
    """A refit would take several times as long, so the default method stands in for it."""
    if plan.recipe.method.refits:
        return replace(plan, recipe=Recipe(plan.target.model_copy(update={"method": None})))
    return plan


def of_memory(events: Iterable[Event]) -> Iterator[Event]:
    """The layers' events and findings come when the chosen mix is solved for the export."""
    return (event for event in events if isinstance(event, Finding) and event.code == "out-of-memory")
