"""Solving a calibrated block for one plan: in which order its linears go, and to which worker."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from bitlathe.core.architecture.description import Input, Linear
from bitlathe.core.events import Event, LayerDone
from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.methods.sensitivity import Fisher
from bitlathe.core.methods.statistics import Accumulator, Statistics
from bitlathe.core.network.lazy import LazyBlock
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.states import Streams, advanced
from bitlathe.core.planning.plan import Plan
from bitlathe.core.run.block.attention_probe import probe_attention, probed_linears
from bitlathe.core.run.block.calibrate import BlockCalibration
from bitlathe.core.run.block.findings import BlockFindings
from bitlathe.core.run.block.held_out import HeldOutInputs
from bitlathe.core.run.block.linears import LinearSolver
from bitlathe.core.run.block.memory import SolveBackoff
from bitlathe.core.run.block.observe import columns_of, reader_name, routed_experts
from bitlathe.core.run.block.routing import RoutedTokens

# An expert's solve takes about as long as the statistics of this many tokens for each column.
SOLVE_TOKENS_PER_COLUMN = 6


@dataclass(frozen=True)
class BlockResult:
    """All that the export and the next block need. Only the leader's has all the weights."""

    plain: dict[str, Tensor]
    quantized: dict[str, QuantizedWeight]
    streams: Streams | None


def solve(
    block: LoadedBlock,
    calibration: BlockCalibration | None,
    plan: Plan,
    dtype: torch.dtype,
    fishers: Mapping[str, Fisher],
    held_out: HeldOutInputs | None = None,
) -> Generator[Event, None, BlockResult]:
    """Quantize the block as `plan` says, from its weights alone if there is no calibration.

    The calibration is not changed, and can serve another plan. The solve lets go of each Hessian
    once it has used it, so a caller that needs the memory drops the calibration before iterating.
    """
    return solve_linears(block, calibration, LinearSolver(plan, block, dtype, fishers), held_out)


def solve_linears(
    block: LoadedBlock,
    calibration: BlockCalibration | None,
    linears: LinearSolver,
    held_out: HeldOutInputs | None = None,
) -> Generator[Event, None, BlockResult]:
    """`solve`, for a caller that goes on to use the `linears`."""
    return _BlockSolve(block, calibration, linears, held_out).run()


def quantized_variant(block: LoadedBlock, linears: LinearSolver) -> nn.Module:
    """The block with the linears that are solved so far."""
    network = block.network
    solved = {f"{module}.weight": module for module in linears.of_linears}
    original = block.weights  # not through `block`, which would then hold a cycle

    def weight(name: str) -> Tensor:
        if name in solved:
            return linears.effective(solved[name]).to(network.dtype)
        return original[name]

    return block.variant(LazyBlock(network.architecture, block.index, weight))


class _BlockSolve:
    """One worker's part of a solve."""

    def __init__(
        self,
        block: LoadedBlock,
        calibration: BlockCalibration | None,
        linears: LinearSolver,
        held_out: HeldOutInputs | None,
    ) -> None:
        self._block, self._linears, self._held_out = block, linears, held_out
        self._ranks, self._backoff = block.ranks, SolveBackoff(block.backoff)
        self._inputs = [each for each in block.description.inputs if linears.quantizes(each)]
        # Only this dict holds the Hessians here, and each is popped as it is used.
        self._statistics = dict(calibration.statistics) if calibration else {}
        self._calibration = replace(calibration, statistics={}) if calibration else None

    def run(self) -> Generator[Event, None, BlockResult]:
        calibration, linears = self._calibration, self._linears
        if calibration:
            yield from self._solve_calibrated(calibration)
        else:
            yield from self._solve(self._inputs, {}, None, None)
        linears.share(leader_only=True)
        cache_peaks = calibration.cache_peaks if calibration else ()
        plain = linears.plain(cache_peaks) if self._ranks.leads else {}
        return BlockResult(plain, linears.of_linears, calibration.following if calibration else None)

    def _solve_calibrated(self, calibration: BlockCalibration) -> Iterator[Event]:
        block, linears = self._block, self._linears
        yield from self._report_starved(calibration.routed)
        # Scales first: a linear's rows are divided by the scales of what it feeds.
        for input_ in self._ranks.mine(list(self._statistics)):
            linears.scales.search(input_, self._statistics[input_])
        linears.share()
        for input_ in self._statistics:
            linears.rotations.search(input_, self._statistics[input_])

        if calibration.streams.refits:
            yield from self._refit(calibration)
            return
        probed = probed_linears(block.description, self._inputs) if linears.needs_probe else []
        if probed:
            probe = partial(probe_attention, block, calibration.streams.original, probed)
            linears.probed = yield from calibration.probes.get(tuple(probed), probe)
        yield from self._solve(self._inputs, self._statistics, block.module, calibration.routed)

    def _report_starved(self, routed: RoutedTokens | None) -> Iterator[Event]:
        down, inputs = self._block.description.down, _of_experts(self._inputs)
        if not (routed and down and inputs):
            return
        columns = max(down.rows, down.columns)
        if min(routed.counts) < columns:
            name = reader_name(inputs[0])
            yield BlockFindings.of(self._block).starved_experts(name, routed.counts, columns)

    def _refit(self, calibration: BlockCalibration) -> Iterator[Event]:
        """Solve one input after another, each on what the linears quantized before it give."""
        block, comparison, routed = self._block, calibration.comparison, calibration.routed
        current, states, attention = block.module, calibration.streams.quantized, None
        # Routed experts last, as they make up for all the drift that is left.
        for input_ in sorted(self._inputs, key=lambda input_: input_.per_expert):
            statistics = {}
            if comparison.covers(input_):
                weights = calibration.token_weights
                measure = partial(comparison.measure, input_, current, states, weights)
                measured = yield from self._block.backoff.over_samples(states.longest, measure)
                routed = RoutedTokens.collect(measured.spill, self._ranks) or routed
                if measured.sums:
                    statistics[input_] = yield from self._remeasured(calibration, input_, measured.sums)
            yield from self._solve([input_], statistics, current, routed)
            self._linears.share()
            current = quantized_variant(block, self._linears)
            if comparison.ends_attention(input_):  # which is then final, and need not run again
                attention = input_
                halfway = partial(comparison.after_attention, input_, current, states)
                states = yield from self._block.backoff.over_samples(states.longest, halfway)
            if attention:
                comparison.silence(attention, current)

        path = calibration.following.quantized.path
        advance = partial(advanced, block.network, block.index, current, states, path)
        yield from self._block.backoff.over_samples(states.longest, advance)

    def _remeasured(
        self, calibration: BlockCalibration, input_: Input, sums: Accumulator
    ) -> Generator[Event, None, Statistics]:
        """An input's statistics in the quantized model. Errors are reported on the original's."""
        of_output = calibration.comparison.writes_residual(input_)
        found = sums.merge(self._ranks).statistics(of_output)
        unweighted = self._statistics.pop(input_).plain
        if not found.reset_overflowed():
            return replace(found, unweighted=unweighted)
        if input_ not in calibration.overflowed:
            yield BlockFindings.of(self._block).statistics_not_finite(reader_name(input_))
        return found

    def _solve(
        self,
        inputs: Sequence[Input],
        statistics: dict[Input, Statistics],
        module: nn.Module | None,
        routed: RoutedTokens | None,
    ) -> Iterator[Event]:
        """The workers divide these inputs and the experts among them. This empties `statistics`."""

        def mine() -> Iterator[Event]:
            for input_ in self._ranks.mine([each for each in inputs if not each.per_expert]):
                yield from self._solve_dense(input_, statistics.pop(input_, None))
            statistics.clear()  # other workers' inputs
            down, expert_inputs = self._block.description.down, _of_experts(inputs)
            if down and expert_inputs:
                attempt = partial(self._solve_experts, expert_inputs, module, routed)
                numbers = self._my_experts(down, routed)
                yield from self._backoff.over_experts(numbers, down, attempt, banded=True)

        yield from self._ranks.merged(mine())

    def _solve_dense(self, input_: Input, statistics: Statistics | None) -> Iterator[Event]:
        description = self._block.description
        rows = sum(each.rows for each in description.linears if each.name in input_.readers)
        held_out = self._held_out.rows(input_) if self._held_out else None

        def attempt(band: int) -> Iterator[Event]:
            always_band = self._backoff.batching.always_band
            return self._linears.solve(input_, statistics, (), held_out, band, always_band)

        columns, tiled = columns_of(description, input_), self._linears.has_tiles(input_)
        return self._backoff.over_rows(rows, columns, attempt, tiled=tiled)

    def _my_experts(self, down: Linear, routed: RoutedTokens | None) -> list[int]:
        """Routers are far from even, and an expert's tokens take as much time as its solve."""
        counts = routed.counts if routed else [0] * down.count
        solve_cost = SOLVE_TOKENS_PER_COLUMN * down.rows
        return self._ranks.my_share([solve_cost + count for count in counts])

    def _solve_experts(
        self,
        inputs: list[Input],
        module: nn.Module | None,
        routed: RoutedTokens | None,
        numbers: Sequence[int],
    ) -> Iterator[Event]:
        """One batch of experts. `outer` is of what they read, `inner` of what their down reads."""
        block, linears = self._block, self._linears
        inward, down = _of_experts(block.description.inputs)
        outer = inner = None
        if routed and module:
            outer, inner = routed.statistics(
                numbers,
                routed_experts(block.network, block.index, module),
                block.network.device,
                outer=inward in inputs,
                peaks=linears.needs_peaks,
            )
            overflowed = inner.reset_overflowed() + (outer.reset_overflowed() if outer else [])
            for entry in sorted(set(overflowed)):
                name = f"{reader_name(inward)}.{numbers[entry]}"
                yield BlockFindings.of(block).statistics_not_finite(name)
            if inward in inputs:
                linears.scales.search(down, inner, numbers)

        for input_ in inputs:
            held_out = self._held_out.rows(input_, numbers) if self._held_out else None
            statistics = outer if input_ == inward else inner
            band = self._backoff.expert_band
            for event in linears.solve(input_, statistics, numbers, held_out, band):
                yield _with_own_tokens(event, routed)
            outer = None  # the largest thing in memory


def _of_experts(inputs: Sequence[Input]) -> list[Input]:
    return [input_ for input_ in inputs if input_.expert_readers]


def _with_own_tokens(event: Event, routed: RoutedTokens | None) -> Event:
    """An expert's count of tokens is reported without those that it borrowed."""
    if routed and isinstance(event, LayerDone) and event.expert is not None:
        return event.model_copy(update={"tokens": routed.counts[event.expert]})
    return event
