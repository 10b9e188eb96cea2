"""A whole run, as a stream of events. Killed at any moment, the same job goes on from its last finished block."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bitlathe import __version__
from bitlathe.core.devices import peak_memory, tuned
from bitlathe.core.evaluation.scoring import score
from bitlathe.core.events import BlockDone, Event, Finding, Finished, Phase, Scores, Started, parse_event
from bitlathe.core.failures import explained
from bitlathe.core.formats.card import write_model_card
from bitlathe.core.formats.files import block_shard
from bitlathe.core.formats.layout import serve_command
from bitlathe.core.formats.reader import Export
from bitlathe.core.formats.writer import finish_export
from bitlathe.core.methods.step import BlockResult
from bitlathe.core.models.network import Network
from bitlathe.core.preparation import Prepared, prepare
from bitlathe.core.project.log import logged
from bitlathe.core.project.output import LOG_NAME, check_output, claimed_work_folder, publish
from bitlathe.core.project.settings import Job
from bitlathe.core.project.workfolder import Progress, WorkFolder, only_tidying_left
from bitlathe.core.streaming import first_states, quantize_blocks, read_block, stepper_for


def run(job: Job) -> Iterator[Event]:
    """Raises Refused before any work, or RunFailed during it."""
    job = job.model_copy(update={"output": job.output.expanduser().resolve()})
    overwrite = job.overwrite or only_tidying_left(job.output)
    check_output(job.output, None, overwrite)
    prepared = yield from prepare(job)
    check_output(job.output, prepared.checkpoint.folder, overwrite)
    with explained(), claimed_work_folder(job.output) as folder:
        work = WorkFolder(folder, prepared.fresh_progress())
        if work.published and (job.output / LOG_NAME).exists():
            yield from map(parse_event, (job.output / LOG_NAME).read_bytes().splitlines())
            return
        check_output(job.output, None, job.overwrite)
        with tuned(job.threads or work.progress.batching.threads):
            for event in logged(_work(prepared, work), folder / LOG_NAME):
                if isinstance(event, Finished):
                    finished = event
                else:
                    yield event
        shutil.copyfile(folder / LOG_NAME, work.staged / LOG_NAME)
        publish(folder, job.output, job.overwrite)
        work.close()
    yield finished


def _work(prepared: Prepared, work: WorkFolder) -> Iterator[Event]:
    job, plan, began = prepared.job, prepared.plan, time.monotonic() - work.progress.seconds
    if not all(block_shard(work.staged, index).is_file() for index in range(work.progress.blocks_done)):
        raise work.damaged("a finished block's weights are missing")
    with explained():
        yield _started(prepared, work.progress)
        yield from prepared.findings
        yield from _changed_machine(prepared, work.progress)
        if (dtype := getattr(torch, work.progress.dtype)) != prepared.network.dtype:
            prepared.network = Network(plan.architecture, prepared.network.device, dtype)
        yield from work.finished_events()
        yield from quantize_blocks(prepared, work)

        yield Phase(name="export")
        finish_export(work.staged, plan, prepared.checkpoint)
        export, scores = Export(work.staged), None
        if job.eval:
            scores = yield from score(prepared.checkpoint, export, prepared.scoring, work.path, prepared.network.device)
        overflows = any(isinstance(e, Finding) and e.code == "float16-overflow" for e in work.finished_events())
        command = serve_command(plan, job.output, "bfloat16" if overflows else None)
        write_model_card(work.staged, plan, job, scores, command)
        yield Finished(
            output=str(job.output),
            seconds=time.monotonic() - began,
            source_bytes=prepared.checkpoint.size_bytes,
            size_bytes=sum(path.stat().st_size for path in work.staged.glob("*.safetensors")),
            quantized_share=plan.quantized_share,
            scores=scores,
            checks=_checks(prepared, scores),
            serve_command=command,
        )


def try_block(job: Job) -> Iterator[Event]:
    """Quantize the first block of the commonest kind and keep nothing, to learn the time, the memory and the loss."""
    prepared = yield from prepare(job)
    progress, blocks = prepared.fresh_progress(), prepared.plan.architecture.blocks
    index = blocks.index(max(dict.fromkeys(blocks), key=blocks.count))
    with explained(), tuned(progress.batching.threads), TemporaryDirectory(prefix="bitlathe-") as scratch:
        yield _started(prepared, progress)
        yield from prepared.findings
        stepper = stepper_for(prepared, progress.batching)
        states = first_states(prepared, Path(scratch, "0"))
        for earlier in range(index if states else 0):
            assert states
            states = stepper.pass_through(
                earlier, read_block(prepared, earlier), states, Path(scratch, str(earlier + 1))
            )
        yield Phase(name="quantize", detail=f"block {index + 1}", total=1)
        began = time.monotonic()
        steps = stepper.step(index, read_block(prepared, index), states, Path(scratch, "out"))
        yield from (step for step in steps if not isinstance(step, BlockResult))
        seconds, memory = time.monotonic() - began, peak_memory(prepared.network.device)
    eta = seconds * (len(blocks) - 1)
    yield BlockDone(block=index, blocks=len(blocks), seconds=seconds, eta_seconds=eta, memory_bytes=memory)


def _started(prepared: Prepared, progress: Progress) -> Started:
    plan = prepared.plan
    return Started(
        release=__version__,
        time=time.time(),
        job=prepared.job,
        family=plan.source.family.title,
        blocks=len(plan.source.blocks),
        resumed_blocks=progress.blocks_done,
        method=prepared.job.chosen_method,
        group_size=plan.scheme.grid.group_size if plan.scheme.grid else None,
        device=str(prepared.network.device),
        dtype=progress.dtype,
    )


def _changed_machine(prepared: Prepared, progress: Progress) -> Iterator[Finding]:
    threads = progress.batching.threads
    before = progress.device, threads, progress.release
    if before != (prepared.network.device.type, prepared.job.threads or threads, __version__):
        message = (
            f"This run began on {progress.device} with {threads} threads under bitlathe {progress.release}. "
            "Its result will be as good, but not the same bytes as an unbroken run's."
        )
        yield Finding(code="resumed-elsewhere", severity="info", message=message)


def _checks(prepared: Prepared, scores: Scores | None) -> tuple[str, ...]:
    checks = [
        f"Every layer meets the rules of {prepared.plan.engine} at TP {prepared.job.tp} (no server was started).",
        "Every source weight and every quantized layer is finite.",
    ]
    if scores:
        checks.append(f"The export was read back from disk and scored on {scores.tokens:,} held-out tokens.")
    return tuple(checks)
