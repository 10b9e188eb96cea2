"""Timing, on one block, the passes that `best` and a size budget make before the first block."""

import time
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from bitlathe.core.events import Event
from bitlathe.core.network.block_pass import BlockPass
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.states import States, Streams, advanced
from bitlathe.core.run.block.backward import Backward
from bitlathe.core.run.block.calibrate import CalibrationOptions, calibrate
from bitlathe.core.run.block.kl_estimate import estimate_kl
from bitlathe.core.run.block.observe import observe
from bitlathe.core.run.block.sensitivity import UNKNOWN, Sensitivity
from bitlathe.core.run.block.solve import solve
from bitlathe.core.run.block.token_weights import TokenWeights
from bitlathe.core.run.preparation import Prepared
from bitlathe.core.run.stages.compare import CALIBRATIONS, JUDGED_PASSES, SOLVES, compared_plan, of_memory
from bitlathe.core.run.stages.labels import gradients_at_head
from bitlathe.core.run.stages.measured_samples import measured_samples
from bitlathe.core.system.ranks import Ranks
from bitlathe.kernels.memory import out_of_memory

T = TypeVar("T")


class TrialMeasuring:
    """The block stands in for the last, so its gradients take a run's time, and are only like a run's."""

    def __init__(self, prepared: Prepared, blocks: BlockPass, index: int, scratch: Path) -> None:
        self._prepared, self._blocks, self._index, self._scratch = prepared, blocks, index, scratch
        self._count = len(prepared.plan.architecture.blocks)
        self.sensitivity = UNKNOWN
        self.seconds = 0.0  # for the whole model

    def backward(self, states: States) -> Iterator[Event]:
        """Forward through the block, through the head, which a run passes only once, and back."""
        network = self._prepared.network
        outputs, given, found = (states.following(self._scratch / name) for name in ("outputs", "given", "found"))

        def step_forward(block: LoadedBlock) -> Iterator[Event]:
            attempt = partial(advanced, network, block.index, block.module, states, outputs.path)
            yield from block.backoff.over_samples(states.longest, attempt)

        def step_back(block: LoadedBlock) -> Iterator[Event]:
            def attempt(tokens: int) -> Sensitivity | None:
                backward = Backward(network, block.index, block.module)
                try:
                    found.write(backward.run(states, given, tokens))
                except RuntimeError as error:
                    if out_of_memory(error) or network.architecture.family.differentiable:
                        raise
                    return None  # a run goes on without gradients too
                return backward.merge(Ranks())

            self.sensitivity = (yield from block.backoff.over_samples(states.longest, attempt)) or UNKNOWN

        yield from self._blocks.run([self._index], step_forward)
        self.seconds += self._count * self._blocks.seconds
        began = time.monotonic()
        given.write(gradients_at_head(self._prepared.weights, network, outputs))
        self.seconds += time.monotonic() - began
        yield from self._blocks.run([self._index], step_back)
        self.seconds += self._count * self._blocks.seconds

    def weigh(self, states: States) -> Generator[Event, None, None]:
        """Predict each layer's KL at each width, as a size budget needs."""
        weights = TokenWeights.expected(measured_samples(self._prepared))
        types = self._prepared.plan.recipe.format.tensor_types

        def step(block: LoadedBlock) -> Iterator[Event]:
            observing = partial(observe, block.network, block.index, block.module, weights=weights, weighted=True)
            attempt = partial(observing, states, self._scratch / "weighed")
            observed = yield from block.backoff.over_samples(states.longest, attempt)
            yield from estimate_kl(block, observed, self.sensitivity.fishers, types)

        if self.sensitivity is not UNKNOWN:
            yield from self._blocks.run([self._index], step)
            self.seconds += self._count * self._blocks.seconds

    def compare(self, states: States, judged_tokens: int) -> Iterator[Event]:
        """What comparing mixes does, once each. `states` are of the samples that they are solved on."""
        prepared, following = self._prepared, self._scratch / "compared"
        plan = compared_plan(prepared.plan)
        options = CalibrationOptions(TokenWeights(states.lengths, [1.0] * len(states.lengths)))

        def timed(times: float, work: Generator[Event, None, T]) -> Generator[Event, None, T]:
            began = time.monotonic()
            result = yield from work
            self.seconds += times * self._count * (time.monotonic() - began)
            return result

        def step(block: LoadedBlock) -> Iterator[Event]:
            attempt = partial(advanced, block.network, block.index, block.module, states, following)
            passes = JUDGED_PASSES * judged_tokens / sum(states.lengths)
            yield from timed(passes, block.backoff.over_samples(states.longest, attempt))
            calibration = None
            if plan.recipe.method.needs_data:
                calibration = yield from timed(CALIBRATIONS, calibrate(block, Streams(states), following, options))
            yield from timed(SOLVES, solve(block, calibration, plan, prepared.plain_dtype, {}))

        yield from of_memory(self._blocks.run([self._index], step))
