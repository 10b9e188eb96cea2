"""Quantizing block after block. Reading the next and writing the last go on beside the arithmetic."""

from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

from bitlathe.core.events import Event, Finding, Phase
from bitlathe.core.exports.writer import write_block
from bitlathe.core.network.batching import Batching
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.states import States, Streams
from bitlathe.core.project.progress import QUANTIZE, Progress, StageProgress
from bitlathe.core.project.workfolder import held_out_path, sensitivity_path, states_path
from bitlathe.core.run.block.held_out import HeldOutInputs
from bitlathe.core.run.block.quantize import RunContext, pass_on, quantize_block
from bitlathe.core.run.block.sensitivity import Sensitivity
from bitlathe.core.run.block.solve import BlockResult
from bitlathe.core.run.block.token_weights import TokenWeights
from bitlathe.core.run.held_out import TOO_SMALL, held_out_digest, held_out_states, too_small
from bitlathe.core.run.pace import Pace
from bitlathe.core.run.preparation import Prepared
from bitlathe.core.run.reading import SourceReader
from bitlathe.core.run.stages.stage import RunState, Stage
from bitlathe.core.run.streams import saved_paths, starting_streams
from bitlathe.core.system.devices import peak_memory
from bitlathe.core.system.disk import flush_to_disk
from bitlathe.core.system.ranks import Ranks


class SampleShare(NamedTuple):
    """The samples in one worker's file of states."""

    lengths: list[int]
    numbers: list[int]

    @staticmethod
    def of(streams: Streams | None) -> "SampleShare":
        if streams is None:
            return SampleShare([], [])
        return SampleShare(list(streams.original.lengths), list(streams.original.numbers))


@dataclass(frozen=True)
class _UnsavedBlock:
    index: int
    result: BlockResult
    events: list[Event]  # none for a block that was solved before
    seconds: float
    batching: Batching
    shares: list[SampleShare]


def context_of(prepared: Prepared, batching: Batching, ranks: Ranks) -> RunContext:
    token_weights = TokenWeights.expected(prepared.samples)
    dtype = prepared.plain_dtype
    return RunContext(prepared.plan, prepared.network, batching, dtype, ranks, token_weights)


class QuantizeStage(Stage):
    """The leader reports a block as done only once it is on disk."""

    name = QUANTIZE
    shared = True
    phase_name = "quantize"
    passes = 1

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        progress = self.work.progress
        context = context_of(self.prepared, progress.batching.model_copy(), self.ranks)
        self._context = replace(context, calibrator=state.calibrator)
        readers = self.ranks.size * state.calibrator.runs
        self._reader = SourceReader(self.prepared, readers, hashes=self.ranks.leads)
        self._pass = self._context.block_pass(self._reader)
        self._pace = Pace(self.prepared)
        self._solved = set(progress.sources)  # after a damaged block, these only pass states on
        self._has_alerted = self.ranks.leads and any(map(self._has_alert, self._solved))
        self._streams: Streams | None = None
        self._held_out: States | None = None
        self._disk = ThreadPoolExecutor(1)
        self._saving: Future[list[Event]] | None = None

    def run(self) -> Iterator[Event]:
        prepared, ranks, work = self.prepared, self.ranks, self.work
        if ranks.leads:
            yield from work.finished_events()
        remaining = range(self.progress.done, self.blocks)
        if remaining:
            self._streams = starting_streams(prepared, ranks, work)
            self._held_out = yield from held_out_states(prepared, work, remaining[0], ranks.rank)
        with self._disk:
            yield from self._pass.run(remaining, self._step, self._phase)
            yield from self._wait_for_save()
        # The last block was packed after its step.
        yield from self._context.fallbacks.new(prepared.network.device)

    def _phase(self, index: int) -> Phase:
        return self.phase(index, f"block {index + 1} of {self.blocks}")

    def _step(self, block: LoadedBlock) -> Iterator[Event]:
        index, ranks = block.index, self.ranks
        self._pace.add("read", index, self._reader.seconds[index])
        result, events = yield from self._quantize(block)
        self._streams = result.streams
        if result.streams and not ranks.leads:
            result.streams.flush()
        shares = ranks.collect(SampleShare.of(result.streams))
        peak_bytes = max(ranks.collect(peak_memory(block.network.device)))
        seconds = self._pass.seconds
        if index not in self._solved:
            alert = None if self._has_alerted else too_small(events)
            if alert:
                self._has_alerted = True
                events.append(alert)
                yield alert
            events.append(self._pace.block_done(index, seconds, peak_bytes))
        if ranks.leads:
            batching = self._context.batching.model_copy()
            unsaved = _UnsavedBlock(index, result, events, seconds, batching, shares)
            self._saving = self._disk.submit(self._save, unsaved)

    def _quantize(self, block: LoadedBlock) -> Generator[Event, None, tuple[BlockResult, list[Event]]]:
        """The result comes with the events that a resumed run is to repeat."""
        index, folder = block.index, self.work.path
        sensitivity = Sensitivity.read(block.description, sensitivity_path(folder, index))
        held_out = yield from self._hold_out(block)
        path = states_path(folder, index + 1, self.ranks.rank, self.ranks.size)
        is_new = index not in self._solved
        if is_new:
            items = quantize_block(self._context, block, self._streams, path, sensitivity, held_out)
        else:
            items = pass_on(self._context, block, self._streams, path, sensitivity)
        events = []
        for item in items:
            yield from self._wait_for_save()  # so that the previous block's events come first
            if is_new and not isinstance(item, BlockResult):
                events.append(item)
                yield item
        assert isinstance(item, BlockResult)
        return item, events

    def _hold_out(self, block: LoadedBlock) -> Generator[Event, None, HeldOutInputs | None]:
        if not self._held_out:
            return None
        path = held_out_path(self.work.path, block.index + 1, self.ranks.rank)
        with self._pace.timing("held out", block.index):
            inputs = yield from self._context.calibrator.hold_out(block, self._held_out, path)
        self._held_out = inputs.following
        return inputs

    def _wait_for_save(self) -> list[Event]:
        saving, self._saving = self._saving, None
        return saving.result() if saving else []

    def _save(self, block: _UnsavedBlock) -> list[Event]:
        """Runs in the disk's thread. The result is the block's events that are yet to be reported."""
        prepared, work, index, result = self.prepared, self.work, block.index, block.result
        progress = self._progress_after(block)
        written = saved_paths(prepared, progress, work.path)
        if progress.held_out:
            written.append(held_out_path(work.path, index + 1))
            flush_to_disk(written[-1])
        if block.events:
            device = prepared.network.device
            plan = prepared.plan
            shard = write_block(work.staged, plan, index, result.plain, result.quantized, device)
            written += [shard, work.write_events(index, block.events)]
        if result.streams:
            result.streams.flush()
        spent = [*work.path.glob(f"states-{index}.*"), sensitivity_path(work.path, index)]
        work.record(progress, written, spent)
        return block.events[-1:] or list(work.events_of(index))

    def _progress_after(self, block: _UnsavedBlock) -> Progress:
        progress = self.work.progress.with_stage(self.name, StageProgress(done=block.index + 1))
        return progress.changed(
            seconds=progress.seconds + block.seconds,
            batching=block.batching,
            lengths=[share.lengths for share in block.shares],
            numbers=[share.numbers for share in block.shares],
            sources=progress.sources | {block.index: self._reader.digests[block.index]},
            held_out=held_out_digest(self.prepared),
            blames_model=False,
        )

    def _has_alert(self, index: int) -> bool:
        events = self.work.events_of(index)
        return any(isinstance(event, Finding) and event.code == TOO_SMALL for event in events)
