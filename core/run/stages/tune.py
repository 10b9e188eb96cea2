"""Tuning the solved model against the original's predictions, and then storing the result.

No shard changes until the held-out samples have shown a gain.
"""

import math
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path

from torch import Tensor

from bitlathe.core.events import Event, Finding, Phase
from bitlathe.core.exports.files import block_shard, write_shard
from bitlathe.core.methods.tuning import Descent, first_rate, next_rate, trial_rate
from bitlathe.core.network.sample import longest_first
from bitlathe.core.planning.tuning import HELD_OUT_SHARE, STEPS, STEPS_FOR_A_CHECK, gain_counts
from bitlathe.core.project.progress import STORE_TUNED, TUNE, StageProgress
from bitlathe.core.run.preparation import samples_digest
from bitlathe.core.run.stages.stage import RunState, Stage
from bitlathe.core.run.tuning.passes import NoGradients, Passes, Report
from bitlathe.core.run.tuning.reasons import why_not_tuned
from bitlathe.core.run.tuning.record import TuningFigures, TuningRecord, record_path
from bitlathe.core.run.tuning.staged import StagedBlock
from bitlathe.core.system.disk import flush_to_disk

HELD_OUT = "held-out"
PROBED_TOKENS = 1024
# Progress is counted in forward passes over one step's samples.
ORIGINAL_COST, CHECK_COST, BACK_COST = STEPS + 2, 2, 2
ROUND_COST = STEPS_FOR_A_CHECK * (1 + BACK_COST) + CHECK_COST
TOTAL_COST = ORIGINAL_COST + CHECK_COST + STEPS // STEPS_FOR_A_CHECK * ROUND_COST


class TuneStage(Stage):
    """Its first step finds the original's outputs and the KL to beat. Each later one moves the gains."""

    name = TUNE
    shared = True

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        samples = self.prepared.texts.tuning
        held_out = math.ceil(HELD_OUT_SHARE * len(samples))
        self._parts = {HELD_OUT: longest_first(samples[:held_out])}
        self._parts |= {f"step-{step + 1}": longest_first(samples[held_out + step :: STEPS]) for step in range(STEPS)}
        self._text, self._done, self._shares = samples_digest(samples), self.progress.done, self.progress.shares

    def run(self) -> Iterator[Event]:
        if why_not_tuned(self.prepared):
            return
        self.work.tuning.mkdir(exist_ok=True)
        record = TuningRecord.read(self.work, self._done) if self._done else None
        self.ranks.collect(None)  # the last shard is written, and every worker has read the record
        if record and record.figures.text != self._text:
            self.record(StageProgress(), spent=self._files())
            record, self._done = None, 0
        if record is None:
            self._shares = self.ranks.size
        self._passes = Passes(self.prepared, self.work, self.ranks, self._shares)
        record = record or (yield from self._begin())
        try:
            while (yield from self._step(record)):
                self._save(record)
        except NoGradients as failure:
            record.figures.trouble = f"no gradients can be computed at {failure}"
        self._save(record, finished=True)

    def _begin(self) -> Generator[Event, None, TuningRecord]:
        yield from self._passes.original(self._parts, self._report(0, ORIGINAL_COST, "the original's predictions"))
        descent = Descent.start(sum(gain_counts(self.prepared.plan)))
        kl = yield from self._held_out_kl(descent.best, ORIGINAL_COST)
        record = TuningRecord(TuningFigures(text=self._text, kl_before=kl, kl=kl), descent)
        mine = [each.path for name, samples in self._parts.items() for each in self._passes.states(name, samples)]
        for path in mine:
            flush_to_disk(path)
        self._save(record, *(path for theirs in self.ranks.collect(mine) for path in theirs))
        return record

    def _step(self, record: TuningRecord) -> Generator[Event, None, bool]:
        """The result says whether to go on."""
        (figures, descent), step = record, self._done
        name, title = f"step-{step}", f"step {step} of at most {STEPS}"
        before = ORIGINAL_COST + CHECK_COST * (1 + (step - 1) // STEPS_FOR_A_CHECK) + (step - 1) * (1 + BACK_COST)
        reports = self._report(before, 1, title), self._report(before + 1, BACK_COST, title)
        sums = yield from self._passes.gradients(name, self._parts[name], descent.logarithms, *reports)
        tokens, before = sum(map(len, self._parts[name])), before + 1 + BACK_COST
        direction = descent.direction(sums[0], sums[1], step)
        if step == 1:
            figures.curvature = yield from self._curvature(descent, direction, before)
            figures.rate = first_rate(figures.curvature, figures.kl_before)
        else:
            figures.rate = next_rate(figures.rate, figures.curvature, descent.slope(sums[0]) / tokens, step)
        descent.move(direction, figures.rate)
        figures.tokens += tokens
        if step % STEPS_FOR_A_CHECK:
            return True
        kl = yield from self._held_out_kl(descent.logarithms, before)
        if not kl < figures.kl:
            return False
        figures.kl, descent.best = kl, descent.logarithms.clone()
        return step < STEPS

    def _curvature(self, descent: Descent, direction: Tensor, before: int) -> Generator[Event, None, float]:
        """Models differ widely in how far a step moves them, so one is tried."""
        samples = self._parts[HELD_OUT]
        samples = samples[: max(1, PROBED_TOKENS // len(samples[0]))]
        trial, report = trial_rate(direction), self._report(before, 0, "trying a step")
        still = yield from self._passes.export("still", samples, descent.logarithms, report)
        moved = yield from self._passes.export("moved", samples, descent.moved(direction, trial), report)
        return self._passes.kl(still, moved) / trial**2

    def _held_out_kl(self, logarithms: Tensor, before: int) -> Generator[Event, None, float]:
        samples, report = self._parts[HELD_OUT], self._report(before, CHECK_COST, "checking on held-out text")
        found = yield from self._passes.export("checked", samples, logarithms, report)
        return self._passes.kl(self._passes.states(HELD_OUT, samples), found)

    def _report(self, before: int, cost: int, detail: str) -> Report:
        total = TOTAL_COST * self.blocks
        return lambda blocks: Phase(name="tune", detail=detail, done=before * self.blocks + cost * blocks, total=total)

    def _save(self, record: TuningRecord, *written: Path, finished: bool = False) -> None:
        self.ranks.collect(None)  # no worker is still reading what is spent
        spent = self._files() if finished else [record_path(self.work, self._done)]
        self._done += 1
        if self.ranks.leads:
            written += (record.write(self.work, self._done),)
        self.record(StageProgress(done=self._done, finished=finished, shares=self._shares), *written, spent=spent)

    def _files(self) -> list[Path]:
        return sorted(self.work.tuning.iterdir())


class StoreTunedStage(Stage):
    """Each step replaces one block's shard. It is never skipped, so that a resumed run says what tuning found."""

    name = STORE_TUNED

    def run(self) -> Iterator[Event]:
        tuning = self.work.progress.stage(TUNE)
        if not tuning.finished:
            if self.prepared.job.tune != "never":
                yield _not_tuned(why_not_tuned(self.prepared))
            return
        figures, descent = TuningRecord.read(self.work, tuning.done)
        before, after = f"{figures.kl_before:.3g}", f"{figures.kl:.3g}"
        if not figures.kl < figures.kl_before:
            yield _not_tuned(figures.trouble or f"trying it did not lower the KL of {before} on held-out text")
            return
        plan, network = self.prepared.plan, self.prepared.network
        by_block = descent.best.split(gain_counts(plan))
        for index in range(self.progress.done, self.blocks):
            yield Phase(name="export", detail=f"storing the tuned block {index + 1}", done=index, total=self.blocks)
            block = StagedBlock(self.work.staged, plan, index, by_block[index], network.device, network.dtype)
            progress = self.work.progress.with_stage(self.name, StageProgress(done=index + 1))
            self.work.replace(
                block_shard(self.work.staged, index), partial(write_shard, tensors=block.tensors()), progress
            )
        gain = f"{1 - figures.kl / figures.kl_before:.1%}"
        message = f"Tuning on {figures.tokens:,} tokens lowered the held-out KL by {gain}, from {before} to {after}."
        yield Finding(code="tuned", severity="info", message=message, setting="tune")


def _not_tuned(reason: str) -> Finding:
    return Finding(code="not-tuned", severity="info", message=f"The export is not tuned: {reason}.", setting="tune")
