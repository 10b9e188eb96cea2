"""Trying one block, to learn a run's time, memory and loss. Nothing is saved."""

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from bitlathe.core.events import BlockDone, Event, Phase
from bitlathe.core.network.block_pass import BlockPass, BlockReader
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.sample import Sample
from bitlathe.core.network.states import States, embedded
from bitlathe.core.planning.recipe import device_names
from bitlathe.core.project.workfolder import WorkFolder, held_out_path, states_path
from bitlathe.core.run.block.held_out import hold_out
from bitlathe.core.run.block.quantize import quantize_block
from bitlathe.core.run.block.sensitivity import Sensitivity
from bitlathe.core.run.block.solve import BlockResult
from bitlathe.core.run.held_out import held_out_states, too_small
from bitlathe.core.run.mixes.samples import split_samples
from bitlathe.core.run.pace import Pace
from bitlathe.core.run.preparation import Prepared, prepare
from bitlathe.core.run.reading import SourceReader, block_sizes
from bitlathe.core.run.stages.measured_samples import backward_samples, measured_samples
from bitlathe.core.run.stages.quantize import context_of
from bitlathe.core.run.starting import started
from bitlathe.core.run.streams import first_streams
from bitlathe.core.run.trial_measuring import TrialMeasuring
from bitlathe.core.settings import Job
from bitlathe.core.system.devices import peak_memory, tuned
from bitlathe.core.system.failures import explained
from bitlathe.core.system.ranks import Ranks


def try_block(job: Job) -> Iterator[Event]:
    """Quantize the first block of the commonest kind.

    The last event's `eta_seconds` is for all the rest of a run but the final check, with any backward pass.
    """
    allow = (*job.allow, "low-disk")  # no export is written
    alone = job.model_copy(update={"device": device_names(job)[0], "allow": allow})
    prepared = yield from prepare(alone)
    progress = prepared.fresh_progress()
    blocks = prepared.plan.architecture.blocks
    index = blocks.index(max(dict.fromkeys(blocks), key=blocks.count))
    with (
        explained(),
        tuned(progress.batching.threads),
        TemporaryDirectory(prefix="bitlathe-") as scratch,
    ):
        yield started(job, prepared, progress, Ranks())
        yield from prepared.findings
        work, pace = WorkFolder(Path(scratch), progress), Pace(prepared)
        measuring = yield from _measure(prepared, work, index)
        seconds = yield from _quantize(prepared, work, index, measuring.sensitivity, pace)
        memory = peak_memory(prepared.network.device)
    sizes = block_sizes(prepared)
    eta = seconds * (sum(sizes) / sizes[index] - 1) + measuring.seconds
    done = BlockDone(block=index, blocks=len(blocks), seconds=seconds, eta_seconds=eta, memory_bytes=memory)
    yield pace.with_check(done)


def _measure(prepared: Prepared, work: WorkFolder, index: int) -> Generator[Event, None, TrialMeasuring]:
    recipe = prepared.plan.recipe
    blocks = BlockPass(prepared.network, SourceReader(prepared), work.progress.batching.model_copy())
    measuring = TrialMeasuring(prepared, blocks, index, work.path)
    if recipe.method.refits or (recipe.fitted and not prepared.job.measurements):
        yield Phase(name="measure", detail=f"block {index + 1}", total=1)
        states = yield from _entering(prepared, work, index, backward_samples(prepared))
        yield from measuring.backward(states)
    if recipe.fitted and not prepared.job.measurements:
        states = yield from _entering(prepared, work, index, measured_samples(prepared))
        yield from measuring.weigh(states)
    if recipe.fitted and prepared.job.compare_mixes and (parts := split_samples(prepared.samples)):
        states = yield from _entering(prepared, work, index, parts.solving)
        yield from measuring.compare(states, sum(map(len, parts.judging)))
    return measuring


def _quantize(
    prepared: Prepared, work: WorkFolder, index: int, sensitivity: Sensitivity, pace: Pace
) -> Generator[Event, None, float]:
    """The result is the block's time in seconds."""
    streams = None
    if prepared.samples:
        streams = first_streams(prepared, (yield from _entering(prepared, work, index, prepared.samples)))
    held_out = yield from held_out_states(prepared, work, index)
    context = context_of(prepared, work.progress.batching, Ranks())
    reader = SourceReader(prepared)

    def visit(block: LoadedBlock) -> Iterator[Event]:
        inputs = None
        pace.add("read", index, reader.seconds[index])
        if held_out:
            with pace.timing("held out", index):
                inputs = yield from hold_out(block, held_out, held_out_path(work.path, index + 1))
        events = []
        for item in quantize_block(context, block, streams, work.path / "next", sensitivity, inputs):
            if not isinstance(item, BlockResult):
                events.append(item)
                yield item
        if alert := too_small(events):
            yield alert

    yield Phase(name="quantize", detail=f"block {index + 1}", total=1)
    blocks = context.block_pass(reader)
    yield from blocks.run([index], visit)
    return blocks.seconds


def _entering(
    prepared: Prepared, work: WorkFolder, index: int, samples: Sequence[Sample]
) -> Generator[Event, None, States]:
    """The samples as they enter block `index` of the original model."""

    def path(block: int) -> Path:
        return states_path(work.path, block, 0, 1)

    network, weights = prepared.network, prepared.weights
    states = embedded(path(0), network, weights, samples)
    batching = work.progress.batching.with_tokens(prepared.job.seq_len)
    blocks = BlockPass(network, BlockReader(weights, network.device), batching)
    return (yield from blocks.advance(states, range(index), path))
