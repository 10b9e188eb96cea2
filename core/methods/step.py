"""One step of a run: calibrate a block and quantize it, working round NaNs and a full device where that is safe."""

import gc
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from bitlathe.core.devices import out_of_memory
from bitlathe.core.errors import RunFailed
from bitlathe.core.events import Event, LayerDone
from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.methods.block import BlockSolver
from bitlathe.core.methods.findings import BlockFindings
from bitlathe.core.methods.observe import Observed, first_broken_layer, observe
from bitlathe.core.methods.routing import RoutedTokens
from bitlathe.core.methods.solver import Method
from bitlathe.core.methods.statistics import Statistics
from bitlathe.core.models.description import EXPERT
from bitlathe.core.models.experts import RoutedExperts
from bitlathe.core.models.network import Network
from bitlathe.core.models.states import States, advanced
from bitlathe.core.planning.plan import Plan
from bitlathe.core.project.workfolder import Batching

FLOAT16_MAX = 65504
WORK_COPIES = 5  # float32 copies of an expert's H and weights that a solve holds at once


@dataclass(frozen=True)
class BlockResult:
    """All that the export and the next block need."""

    plain: dict[str, Tensor]
    quantized: dict[str, QuantizedWeight]
    states: States | None


@dataclass
class Stepper:
    plan: Plan
    method: Method
    network: Network
    batching: Batching  # shrinks when memory runs out
    dtype: torch.dtype  # of the tensors that stay in 16 bit

    def step(
        self, index: int, weights: Mapping[str, Tensor], states: States | None, path: Path
    ) -> Iterator[Event | BlockResult]:
        """Ends with the result. With no `states`, only weights are looked at; else the next ones go to `path`."""
        description = self.plan.architecture.blocks[index]
        findings = BlockFindings(self.plan.architecture.block_path(index), index)
        weights = {name: tensor.to(self.network.device, non_blocking=True) for name, tensor in weights.items()}
        block = self.network.build_block(index, weights) if states else None
        observed = (yield from self._calibrate(index, block, states, path, findings)) if states and block else None

        solver = BlockSolver(self.plan, index, self.method, weights, self.dtype)
        statistics = observed.statistics if observed else {}
        # Every scale first: a linear's rows are divided by the scales of what it feeds.
        for feed, each in statistics.items():
            if each.without_overflow():
                yield findings.statistics_not_finite(feed.readers[0].partition(f".{EXPERT}")[0])
            solver.scale(feed, each)
        for feed in description.feeds:
            yield from solver.solve(feed, statistics.pop(feed, None))
        if solver.has_experts:
            yield from self._solve_experts(index, solver, block, observed.routed if observed else None, findings)

        plain = {name: tensor.cpu() for name, tensor in solver.scaled.plain(solver.quantized).items()}
        for name, tensor in plain.items():
            if not tensor.isfinite().all():
                raise RunFailed(f"{findings.path}.{name} overflows {self.dtype} once rescaled. Use --method gptq.")
        yield BlockResult(plain, solver.quantized, observed.states if observed else None)

    def pass_through(self, index: int, weights: Mapping[str, Tensor], states: States, path: Path) -> States:
        block = self.network.build_block(index, weights)
        return advanced(states, self.network, index, block, self.batching.tokens, path)

    def _calibrate(
        self, index: int, block: nn.Module, states: States, path: Path, findings: BlockFindings
    ) -> Generator[Event, None, Observed]:
        while True:
            try:
                observed = observe(self.network, index, block, states, self.batching.tokens, path)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or self.batching.tokens <= min(states.lengths):
                    raise
            else:
                if not observed.broken:
                    break
                yield from self._report_broken(index, block, states, observed.broken, findings)
                states = states.without(observed.broken)
                continue
            self.batching.tokens //= 2
            _release_memory()
            yield findings.out_of_memory(f"micro-batches of {self.batching.tokens} tokens")
        if observed.peak > FLOAT16_MAX:
            yield findings.large_activations(observed.peak)
        return observed

    def _report_broken(
        self, index: int, block: nn.Module, states: States, broken: list[int], findings: BlockFindings
    ) -> Iterator[Event]:
        layer, total = first_broken_layer(self.network, index, block, states, broken[0]), len(states.kept_lengths)
        alert = findings.broken_samples(layer, len(broken), total, dropped=2 * len(broken) <= total)
        yield alert
        if alert.severity == "error":
            raise RunFailed(f"{alert.module}: {alert.message} {alert.advice}")

    def _solve_experts(
        self,
        index: int,
        solver: BlockSolver,
        block: nn.Module | None,
        routed: RoutedTokens | None,
        findings: BlockFindings,
    ) -> Iterator[Event]:
        experts = self.plan.architecture.blocks[index].experts
        assert experts
        width, hidden = solver.scaled.original[f"{experts.names(0)[0]}.weight"].shape
        each_bytes = 4 * WORK_COPIES * (hidden * hidden + width * width + 2 * hidden * width)
        if routed and min(routed.counts) < max(width, hidden):
            yield findings.starved_experts(experts.module, routed.counts, max(width, hidden))
        done = 0
        while done < experts.count:
            numbers = range(done, min(done + max(1, self.batching.expert_bytes // each_bytes), experts.count))
            try:
                events = list(self._solve_some_experts(index, solver, block, routed, numbers, findings))
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or len(numbers) == 1:
                    raise
            else:
                yield from events
                done = numbers.stop
                continue
            self.batching.expert_bytes = each_bytes * (len(numbers) // 2)
            _release_memory()
            yield findings.out_of_memory(f"{len(numbers) // 2} experts at a time")

    def _solve_some_experts(
        self,
        index: int,
        solver: BlockSolver,
        block: nn.Module | None,
        routed: RoutedTokens | None,
        numbers: Sequence[int],
        findings: BlockFindings,
    ) -> Iterator[Event]:
        description = self.plan.architecture.blocks[index]
        assert description.experts
        inward, down = (feed for feed in description.feeds if EXPERT in feed.readers[0])
        statistics: Sequence[Statistics | None] = (None, None)
        if routed and block:
            module = block.get_submodule(self.network.module_path(description.experts.module))
            assert isinstance(module, RoutedExperts)
            statistics = outer, inner = routed.statistics(numbers, [module.experts[e] for e in numbers])
            for entry in sorted({*outer.without_overflow(), *inner.without_overflow()}):
                yield findings.statistics_not_finite(f"{description.experts.module}.{numbers[entry]}")
            solver.scale(down, inner, numbers)
        for feed, each in zip((inward, down), statistics, strict=True):
            for event in solver.solve(feed, each, numbers):
                if routed and isinstance(event, LayerDone) and event.expert is not None:
                    event = event.model_copy(update={"tokens": routed.counts[event.expert]})  # without borrowed ones
                yield event


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
