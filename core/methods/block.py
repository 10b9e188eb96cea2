"""Quantize one block from its statistics: scale, solve each input's readers, then the experts in batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from bitlathe.core.errors import RunFailed
from bitlathe.core.events import Event, LayerDone
from bitlathe.core.formats.fp8.rounding import round_unit
from bitlathe.core.formats.weights import IntWeight, QuantizedWeight
from bitlathe.core.methods.awq import Curve, search_scales
from bitlathe.core.methods.findings import BlockFindings
from bitlathe.core.methods.grids import round_to_nearest
from bitlathe.core.methods.losses import relative_errors
from bitlathe.core.methods.metric import damped, damping_for
from bitlathe.core.methods.scaled import ScaledBlock, for_expert, source_rows
from bitlathe.core.methods.solver import Method
from bitlathe.core.methods.statistics import Statistics
from bitlathe.core.models.description import EXPERT, Feed
from bitlathe.core.planning.plan import Plan

SEARCH_ROWS = 384


class BlockSolver:
    """Collects one block's result in `scaled` and `quantized`. A call can be repeated after running out of memory."""

    def __init__(self, plan: Plan, index: int, method: Method, weights: Mapping[str, Tensor], dtype: torch.dtype):
        self._plan, self._index, self._method = plan, index, method
        self._path = plan.architecture.block_path(index)
        self._block = plan.architecture.blocks[index]
        self._linears = {each.name: each for each in self._block.linears if plan.quantizes(index, each.unit)}
        self._curves: dict[str, Curve] = {}
        self._findings = BlockFindings(self._path, index)
        self.scaled = ScaledBlock(weights, plan.architecture.family.norm_offset, dtype)
        self.quantized: dict[str, QuantizedWeight] = {}

    @property
    def has_experts(self) -> bool:
        return any(linear.kind == "expert" for linear in self._linears.values())

    def scale(self, feed: Feed, statistics: Statistics, experts: Sequence[int] = ()) -> None:
        """Search and fold the scales of one feed, or of that feed in each of `experts`."""
        feeds, grid = [for_expert(feed, e) for e in experts] or [feed], self._plan.scheme.grid
        readers = [self._linears[name] for name in feed.readers if name in self._linears]
        if not (readers and grid and self._method.scales):
            return
        metric = damped(statistics)
        if experts:
            rows = torch.stack([self._sample(each.readers, SEARCH_ROWS) for each in feeds])
        else:
            # Each linear counts by its relative error, or a small v_proj would be drowned by q_proj.
            samples = [self._sample(linear.names, SEARCH_ROWS // len(readers)) for linear in readers]
            rows = torch.cat([each / (each @ metric[0] * each).sum().sqrt().clamp(min=1e-30) for each in samples])[None]
        ties = feed.rows and source_rows(feed.rows, rows.shape[-1], rows.device)
        search = search_scales(rows, self._method.importance(metric), grid, ties)
        for each, scales, curve in zip(feeds, search.scales, search.curves, strict=True):
            self.scaled.fold(each, scales)
            self._curves.update(dict.fromkeys(each.readers, curve))

    def solve(self, feed: Feed, statistics: Statistics | None, experts: Sequence[int] = ()) -> Iterator[Event]:
        """Quantize the feed's dense readers, or its readers in each of `experts`."""
        patterns = [name for name in feed.readers if name in self._linears and (EXPERT in name) == bool(experts)]
        if not patterns:
            return
        batch = [[name.replace(EXPERT, str(e)) for name in patterns] for e in experts] or [patterns]
        if self._plan.scheme.grid is None:
            results, extras = self._round_fp8(patterns, batch, statistics), [0.0] * len(batch)
        else:
            results, extras = self._solve_integers(batch, statistics)
        for entry, (names, weights, extra) in enumerate(zip(batch, results, extras, strict=True)):
            moments = statistics.moments[entry] if statistics else None
            if extra != 0:
                yield self._findings.hard_to_factor(names[0], extra)
            for pattern, name, weight in zip(patterns, names, weights, strict=True):
                error, rtn_error = self._errors(name, weight, moments)
                if not error < torch.inf:
                    weight, (error, rtn_error) = self._fall_back(name, moments)
                    yield self._findings.solve_not_finite(name)
                self.quantized[name] = _on_cpu(weight)
                tokens = statistics.tokens[entry] if statistics else None
                damping = None
                if tokens is not None and self._method.compensates and extra is not None:
                    damping = damping_for(tokens, self._linears[pattern].columns) + extra
                yield LayerDone(
                    module=f"{self._path}.{name}",
                    block=self._index,
                    projection=pattern.replace(f".{EXPERT}", ""),
                    expert=experts[entry] if experts else None,
                    error=error,
                    rtn_error=rtn_error,
                    tokens=tokens,
                    search=self._curves.get(name) or self._curves.get(pattern, ()),
                    damping=damping,
                )

    def _sample(self, modules: Sequence[str], count: int) -> Tensor:
        """About `count` unscaled rows, evenly spread over these modules."""
        weights = [self.scaled.original[f"{module}.weight"] for module in modules]
        step = max(1, sum(map(len, weights)) // count)
        return torch.cat([weight[::step] for weight in weights]).float()

    def _solve_integers(
        self, batch: list[list[str]], statistics: Statistics | None
    ) -> tuple[list[list[QuantizedWeight]], Sequence[float | None]]:
        assert self._plan.scheme.grid
        weight = torch.stack([torch.cat([self.scaled.weight(name) for name in names]) for names in batch])
        metric = None
        if statistics:
            metric = damped(statistics)
            for matrix, names in zip(metric, batch, strict=True):
                if (scales := self.scaled.column_scales(names[0])) is not None:
                    matrix.div_(scales).div_(scales[:, None])
        solved, extras = self._method.solve(weight, metric, self._plan.scheme.grid)
        sizes = [len(self.scaled.original[f"{name}.weight"]) for name in batch[0]]
        entries = zip(solved.codes, solved.scales, solved.zeros, strict=True)
        parts = (zip(*(tensor.split(sizes) for tensor in entry), strict=True) for entry in entries)
        return [[IntWeight(c, s, z, solved.bits) for c, s, z in entry] for entry in parts], extras

    def _round_fp8(
        self, patterns: list[str], batch: list[list[str]], statistics: Statistics | None
    ) -> list[list[QuantizedWeight]]:
        results: list[list[QuantizedWeight]] = [[] for _ in batch]
        for entry, names in enumerate(batch):
            for _, unit in groupby(zip(patterns, names, strict=True), lambda pair: self._linears[pair[0]].unit):
                weights = [self.scaled.weight(name) for _, name in unit]
                results[entry] += round_unit(
                    self._plan.scheme, weights, statistics.peaks[entry] if statistics else None
                )
        return results

    def _errors(self, name: str, weight: QuantizedWeight, moments: Tensor | None) -> tuple[float, float]:
        original, grid = self.scaled.original[f"{name}.weight"].float(), self._plan.scheme.grid
        result = self.scaled.unscaled(name, weight.dequantize())
        plain = round_to_nearest(original, grid).dequantize() if grid and self._method != Method() else result
        error, rtn_error = relative_errors(original, result, plain, moments).tolist()
        return error, error if plain is result else rtn_error

    def _fall_back(self, name: str, moments: Tensor | None) -> tuple[QuantizedWeight, tuple[float, float]]:
        if grid := self._plan.scheme.grid:
            weight = round_to_nearest(self.scaled.weight(name), grid)
            if (errors := self._errors(name, weight, moments))[0] < torch.inf:
                return weight, errors
        raise RunFailed(
            f"{self._path}.{name} has weights too large for this format's 16-bit scales. "
            "Keep it in 16 bit with --skip, or check the source model."
        )


def _on_cpu(weight: QuantizedWeight) -> QuantizedWeight:
    return replace(weight, **{name: value.cpu() for name, value in vars(weight).items() if isinstance(value, Tensor)})
