"""The loop over blocks: read, solve, write, drop. Reading and writing go on beside the arithmetic."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from bitlathe.core.devices import MIB, peak_memory
from bitlathe.core.events import BlockDone, Event, Phase
from bitlathe.core.formats.writer import write_block
from bitlathe.core.methods.solver import METHODS
from bitlathe.core.methods.step import BlockResult, Stepper
from bitlathe.core.models.padding import pad_block
from bitlathe.core.models.states import States, embedded
from bitlathe.core.preparation import Prepared
from bitlathe.core.project.workfolder import Batching, Progress, WorkFolder

READ_AHEAD_PARAMETERS = 128 * MIB  # on a CPU, a larger block would cost more in memory than it saves in time


def quantize_blocks(prepared: Prepared, work: WorkFolder) -> Iterator[Event]:
    """From the first unfinished block on. A block's BlockDone comes once it is safely on disk."""
    progress, plan = work.progress, prepared.plan
    blocks = range(progress.blocks_done, len(plan.architecture.blocks))
    stepper = stepper_for(prepared, progress.batching.model_copy())
    states = _saved_states(prepared, work) if progress.blocks_done else first_states(prepared, work.states(0))
    sizes = [sum(linear.parameters for linear in block.linears) for block in plan.architecture.blocks]
    read_ahead = prepared.network.device.type == "cuda" or max(sizes) < READ_AHEAD_PARAMETERS
    seconds: dict[int, float] = {}

    def save(result: BlockResult, progress: Progress, events: list[Event], done: BlockDone) -> BlockDone:
        write_block(work.staged, plan, done.block, result.plain, result.quantized)
        work.commit(progress, [*events, done])
        return done

    with ThreadPoolExecutor(2) as disk:
        coming: Future[dict[str, Tensor]] | None = None
        saving: list[Future[BlockDone]] = []
        for index in blocks:
            yield Phase(name="quantize", detail=f"block {index + 1} of {blocks.stop}", done=index, total=blocks.stop)
            began = time.monotonic()
            weights = coming.result() if coming else read_block(prepared, index)
            coming = disk.submit(read_block, prepared, index + 1) if read_ahead and index + 1 in blocks else None
            events: list[Event] = []
            for step in stepper.step(index, weights, states, work.states(index + 1)):
                while saving:
                    yield saving.pop().result()
                if not isinstance(step, BlockResult):
                    events.append(step)
                    yield step
            assert isinstance(step, BlockResult)
            states, seconds[index] = step.states, time.monotonic() - began
            progress = progress.after_block(seconds[index], stepper.batching, states.lengths if states else [])
            eta, memory = _eta(seconds, sizes), peak_memory(prepared.network.device)
            done = BlockDone(
                block=index, blocks=blocks.stop, seconds=seconds[index], eta_seconds=eta, memory_bytes=memory
            )
            saving.append(disk.submit(save, step, progress, events, done))
            del weights, step
        yield from (each.result() for each in saving)


def stepper_for(prepared: Prepared, batching: Batching) -> Stepper:
    return Stepper(prepared.plan, METHODS[prepared.job.chosen_method], prepared.network, batching, prepared.plain_dtype)


def read_block(prepared: Prepared, index: int) -> dict[str, Tensor]:
    weights = pad_block(prepared.checkpoint.block(index), prepared.plan.architecture, index)
    if prepared.network.device.type == "cuda":
        return {name: tensor.pin_memory() for name, tensor in weights.items()}
    return weights


def first_states(prepared: Prepared, path: Path) -> States | None:
    if not prepared.samples:
        return None
    table = prepared.checkpoint.tensor(prepared.plan.source.embedding)
    return embedded(path, prepared.network, table, prepared.samples)


def _saved_states(prepared: Prepared, work: WorkFolder) -> States | None:
    if not prepared.samples:
        return None
    progress, width = work.progress, prepared.plan.source.config.size("hidden_size")
    states = States(work.states(progress.blocks_done), progress.lengths, width, getattr(torch, progress.dtype))
    if not states.is_whole:
        raise work.damaged("its hidden states are missing or cut short")
    return states


def _eta(seconds: dict[int, float], sizes: list[int]) -> float | None:
    """From the time for each parameter. The first block pays for warming up, so it is left out."""
    timed = list(seconds)[1:]
    if not timed:
        return None
    return sum(seconds[i] for i in timed) / sum(sizes[i] for i in timed) * sum(sizes[timed[-1] + 1 :])
