"""The samples' two passes through a block. Neither depends on the format, so a sweep's runs share them."""

import shutil
from collections.abc import Generator, Hashable
from copy import copy
from dataclasses import replace
from pathlib import Path

from bitlathe.core.checkpoint.files.digests import whole_digest
from bitlathe.core.events import Event
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.states import States, Streams
from bitlathe.core.run.block.calibrate import BlockCalibration, CalibrationOptions, calibrate
from bitlathe.core.run.block.held_out import HeldOutInputs, hold_out
from bitlathe.core.run.block.memo import Memo


class Calibrator:
    """That of a run alone, which holds on to nothing."""

    runs = 1  # that read blocks ahead at the same time

    def calibrate(
        self, block: LoadedBlock, streams: Streams, path: Path, options: CalibrationOptions
    ) -> Generator[Event, None, BlockCalibration]:
        return calibrate(block, streams, path, options)

    def hold_out(self, block: LoadedBlock, states: States, path: Path) -> Generator[Event, None, HeldOutInputs]:
        return hold_out(block, states, path)


class SharedCalibrator(Calibrator):
    """Runs of one model that take each block in turn get the pass that the first of them made.

    A pass is known by all that goes into it, so each run gets just what it would have computed.
    Its files lie in `scratch`, this worker's folder, since a run deletes its own as soon as its block is saved.
    """

    def __init__(self, scratch: Path, runs: int) -> None:
        self.runs = runs
        self._scratch = scratch
        self._calibration, self._held_out = Memo(latest_only=True), Memo(latest_only=True)

    def calibrate(
        self, block: LoadedBlock, streams: Streams, path: Path, options: CalibrationOptions
    ) -> Generator[Event, None, BlockCalibration]:
        if streams.refits:  # which calibrates on its own quantized model
            self.clear()
            return (yield from calibrate(block, streams, path, options))

        def make() -> Generator[Event, None, BlockCalibration]:
            entering = replace(streams.original, path=self._scratch / "entering")
            shutil.copyfile(streams.original.path, entering.path)
            return calibrate(block, Streams(entering), self._scratch / "leaving", options)

        weights = options.token_weights
        key = _key(block, streams.original), options.cache, options.coarse, tuple(weights.firsts)
        shared = yield from _agreed(self._calibration, key, block).get(key, make)
        shutil.copyfile(shared.comparison.output, path)
        return replace(shared, comparison=replace(shared.comparison, output=path))

    def hold_out(self, block: LoadedBlock, states: States, path: Path) -> Generator[Event, None, HeldOutInputs]:
        key, leaving = _key(block, states), self._scratch / "held-out"
        shared = yield from _agreed(self._held_out, key, block).get(key, lambda: hold_out(block, states, leaving))
        shutil.copyfile(leaving, path)
        own = copy(shared)
        own.following = replace(shared.following, path=path)
        return own

    def clear(self) -> None:
        self._calibration.clear()
        self._held_out.clear()


def _agreed(memo: Memo, key: Hashable, block: LoadedBlock) -> Memo:
    """A pass takes all the workers, so all repeat it if one lacks it."""
    if not all(block.ranks.collect(key in memo)):
        memo.clear()
    return memo


def _key(block: LoadedBlock, states: States) -> Hashable:
    """The description differs where a plan pads the block, and the batches where memory ran out."""
    samples = whole_digest(states.path), tuple(states.lengths), tuple(states.numbers), states.dropped
    return block.index, block.description, block.backoff.batching.tokens, samples
