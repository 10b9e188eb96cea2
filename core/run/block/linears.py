"""Quantizing the linears that read one input, and collecting a block's results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from bitlathe.core.architecture.description import EXPERT, Input, numbered
from bitlathe.core.errors import BadWeights
from bitlathe.core.events import Event, LayerDone
from bitlathe.core.formats.packing import pack
from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.methods.catalog import METHODS
from bitlathe.core.methods.correction import corrections
from bitlathe.core.methods.hessian import damped, damping_for
from bitlathe.core.methods.losses import ErrorMeter
from bitlathe.core.methods.quantizers.base import Problem, Solution
from bitlathe.core.methods.quantizers.registry import quantizer_for
from bitlathe.core.methods.scaled import ScaledBlock
from bitlathe.core.methods.sensitivity import Fisher
from bitlathe.core.methods.solver import Solver
from bitlathe.core.methods.statistics import Statistics
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.planning.plan import Plan
from bitlathe.core.run.block.activation_scales import cache_scales, input_scales
from bitlathe.core.run.block.findings import BlockFindings
from bitlathe.core.run.block.packed import PackedWeight
from bitlathe.core.run.block.results import LinearResult, results_of
from bitlathe.core.run.block.rotations import RotationSearch
from bitlathe.core.run.block.scales import ScaleSearch
from bitlathe.core.run.block.stored_forms import (
    joined_latent,
    reordered_problem,
    reordered_statistics,
    rounded_alone,
    solve_keys,
    values_problem,
)
from bitlathe.core.system.transfers import upload

_KEYS = " keys"  # after a module's name


class LinearSolver:
    """One block's scales and quantized weights. A call that runs out of memory can be repeated."""

    def __init__(self, plan: Plan, block: LoadedBlock, dtype: torch.dtype, fishers: Mapping[str, Fisher]) -> None:
        index, description = block.index, plan.architecture.blocks[block.index]
        self._plan, self._index, self._fishers = plan, index, fishers
        self._method = plan.recipe.method
        self._device, self._ranks = block.network.device, block.ranks
        self._findings, self._path = BlockFindings.of(block), plan.architecture.block_path(index)

        linears = [each for each in description.linears if (index, each.name) in plan.schemes]
        self._linears = {each.name: each for each in linears}
        self._schemes = {each.name: plan.scheme_of(index, each) for each in linears}
        self._quantizers = {name: quantizer_for(each) for name, each in self._schemes.items()}
        self._scaled = ScaledBlock(block.weights, dtype, description.full_precision)
        self._orders = {each.name: order for each in linears if (order := plan.column_order(index, each))}
        self._splits = {each.name: split for each in linears if (split := plan.latent_split(index, each))}
        self._shared: set[str] = set()
        self._input_peaks: dict[str, Tensor] = {}  # by module, where a scheme has a scale for them

        self.scales = ScaleSearch(self._method, self._scaled, self._linears, self._schemes, fishers)
        # A latent's many heads would multiply the default's launches on a GPU.
        steps = self._method.rotation_steps if description.values or self._method.refits else 0
        self.rotations = RotationSearch(steps, self._scaled, self._schemes, block.ranks)
        self.probed: Mapping[str, Sequence[Tensor]] = {}  # tiles of G, with no backward pass
        self.quantized: dict[str, QuantizedWeight] = {}  # as they are stored; see stored_forms.py

    @property
    def of_linears(self) -> dict[str, QuantizedWeight]:
        """`quantized` without the keys of a latent, which `plain` gives."""
        return {module: weight for module, weight in self.quantized.items() if not module.endswith(_KEYS)}

    @property
    def needs_peaks(self) -> bool:
        return any(scheme.input_scale for scheme in self._schemes.values())

    @property
    def needs_probe(self) -> bool:
        """Whether attention's linears could use a G, and no backward pass gives one."""
        two_sided = all(each.two_sided for each in self._quantizers.values())
        return two_sided and self._method.compensates and not self._method.refits

    def quantizes(self, input_: Input) -> bool:
        return any(reader in self._linears for reader in input_.linears)

    def has_tiles(self, input_: Input) -> bool:
        """Whether all of an input's dense readers are solved with a G."""
        names = [name for name in input_.readers if name in self._linears]
        return all(self._tiles(name, self._fishers.get(name)) for name in names)

    def solve(
        self,
        input_: Input,
        statistics: Statistics | None,
        experts: Sequence[int],
        held_out: Tensor | None,
        band: int,
        always_band: bool = True,
    ) -> Iterator[Event]:
        """Quantize an input's dense readers, or its readers in each of `experts`.

        `band` and `always_band` are as for `Quantizer.solve`.
        """
        readers = input_.expert_readers if experts else input_.readers
        names = [name for name in readers if name in self._linears]
        if not names:
            return
        problems = self._problems(names, experts, statistics)
        for name in self._splits.keys() & names:
            self.quantized[name + _KEYS] = solve_keys(problems[name], self._splits[name], statistics, self._method)
        problems = {name: self._as_stored(name, problem) for name, problem in problems.items()}
        if self._orders.keys() & names:
            (name,) = names  # no other linear reads that input
            statistics = statistics and reordered_statistics(statistics, self._order(name))
            held_out = None if held_out is None else held_out[..., self._order(name)]
        solutions, extra_damping = self._solve_batch(input_, problems, statistics, band, always_band)
        for module, extra in zip(problems[names[0]].modules, extra_damping, strict=True):
            if extra != 0:
                yield self._findings.hard_to_factor(module, extra)

        meter, is_plain = ErrorMeter(statistics, held_out), not self._method.needs_data
        arriving = {}
        for name, problem in problems.items():
            arriving[name] = results_of(problem, solutions.pop(name), meter, band, is_plain=is_plain)
        self._note_peaks(problems, statistics)
        # Last first: once that has arrived, all have, and the host waits only once.
        results = {name: arriving[name]() for name in reversed(names)}

        for entry, extra in enumerate(extra_damping):
            expert = experts[entry] if experts else None
            tokens = statistics.tokens[entry] if statistics else None
            for name, problem in problems.items():
                module, result = problem.modules[entry], results[name][entry]
                if not result.errors.error < math.inf:
                    result = self._plainly_rounded(name, experts, entry, meter, band)
                    yield self._findings.solve_not_finite(module)
                self.quantized[module] = result.weight
                yield self._layer_done(name, module, expert, result, tokens, extra)

    def share(self, *, leader_only: bool = False) -> None:
        """The workers exchange what they have scaled and solved since the last call."""
        ranks = self._ranks
        if ranks.size == 1:
            return
        solved = {}
        if not (leader_only and ranks.leads):
            for module, weight in self.quantized.items():
                if module not in self._shared:
                    solved[module] = PackedWeight.of(weight)
        mine = self.scales.take_unshared(), solved, self._input_peaks
        everyones = ranks.gather(mine) if leader_only else ranks.collect(mine)
        for rank, (searches, packed, peaks) in enumerate(everyones):
            if rank != ranks.rank:
                self.scales.adopt(searches, self._device)
                self.quantized |= {module: each.unpacked() for module, each in packed.items()}
                self._input_peaks |= peaks
        self._shared = set(self.quantized)

    def effective(self, module: str) -> Tensor:
        """What a quantized weight amounts to in the unscaled block."""
        decoded = self._decoded(module)
        if module in self._orders:
            decoded = decoded[:, self._order(module).argsort()]
        if module in self._splits:
            decoded = joined_latent(self._decoded(module + _KEYS), decoded, self._splits[module])
        return self._scaled.folded([module]).unscaled(decoded[None])[0]

    def plain(self, cache_peaks: Sequence[Tensor]) -> dict[str, Tensor]:
        """The block's other tensors, as they are to be stored."""
        plain = self._scaled.plain(self.quantized)
        plain.update(input_scales(self._plan, self._index, self._input_peaks))
        if cache_peaks:
            description = self._plan.architecture.blocks[self._index]
            plain.update(cache_scales(description, self._scaled, *cache_peaks))
        for name, tensor in plain.items():
            if not tensor.isfinite().all():
                path = f"{self._path}.{name}"
                message = f"{path} overflows 16 bits once rescaled. Use --method gptq."
                raise BadWeights(message, path)
        for name, split in self._splits.items():
            scheme = replace(self._schemes[name], weights=split.keys)
            (plain[f"{name}.{split.suffix}"],) = pack(scheme, self.quantized[name + _KEYS]).values()
        for name in list(plain):
            if own := self._plan.rounded.get(f"{self._path}.{name}"):
                plain |= rounded_alone(own, name, plain.pop(name), self._device, f"{self._path}.")
        return plain

    def _decoded(self, module: str) -> Tensor:
        weight = self.quantized[module]
        return weight.with_tensors(upload(each, self._device) for each in weight.tensors).dequantize()

    def _order(self, name: str) -> Tensor:
        return upload(torch.tensor(self._orders[name], device="cpu"), self._device)

    def _as_stored(self, name: str, problem: Problem) -> Problem:
        if name in self._orders:
            return reordered_problem(problem, self._order(name))
        return values_problem(problem, self._splits[name]) if name in self._splits else problem

    def _tiles(self, name: str, fisher: Fisher | None) -> Sequence[Tensor]:
        """The G that a linear is solved with, if any."""
        if not self._quantizers[name].two_sided:
            return ()
        return fisher.tiles if fisher and self._method.refits else self.probed.get(name, ())

    def _problems(self, names: list[str], experts: Sequence[int], statistics: Statistics | None) -> dict[str, Problem]:
        """Where the statistics show a drift, the targets are moved to make up for it."""
        drift = statistics.drift if statistics else None
        fitted = None
        if statistics and drift:
            fitted = corrections(statistics, drift, damped(statistics))
        problems = {}
        for name in names:
            modules = [numbered(name, expert) for expert in experts] or [name]
            target = self._scaled.stack(modules)
            if drift and fitted is not None:
                target = target + (fitted if drift.of_output else target.float() @ fitted)
            fisher = None
            if name in self._fishers:
                fisher = self._fishers[name].to(self._device, list(experts))
            problems[name] = Problem(
                modules=modules,
                unit=self._linears[name].unit,
                routed=bool(experts),
                target=target,
                folded=self._scaled.folded(modules),
                numbers=self._schemes[name].weights,
                fisher=fisher,
                tiles=self._tiles(name, fisher),
            )
        return problems

    def _solve_batch(
        self,
        input_: Input,
        problems: dict[str, Problem],
        statistics: Statistics | None,
        band: int,
        always_band: bool,
    ) -> tuple[dict[str, Solution], Sequence[float | None]]:
        """The result also has the extra damping that each entry needed."""
        name, first = next(iter(problems.items()))
        folded, columns = first.folded, first.target.shape[-1]
        solver = Solver.of(self._method, self._quantizers[name], statistics, folded, per_expert=input_.per_expert)
        solutions: dict[str, Solution] = {}
        # In a parallel block the MLP shares attention's input, and has no G.
        runs = groupby(problems, lambda name: (self._quantizers[name], name in self.probed))
        for (quantizer, _), run in runs:
            names = list(run)
            if quantizer.searches_closely and solver.factor and solver.factor.span != quantizer.span(columns):
                del solver  # its order of columns would split these groups
                solver = Solver.of(self._method, quantizer, statistics, folded, per_expert=input_.per_expert)
            solved = quantizer.solve([problems[name] for name in names], solver, band, always_band)
            solutions.update(zip(names, solved, strict=True))
        if solver.factor:
            return solutions, solver.factor.extra_damping
        return solutions, [0.0] * len(first.modules)

    def _note_peaks(self, problems: dict[str, Problem], statistics: Statistics | None) -> None:
        for name, problem in problems.items():
            if self._schemes[name].input_scale and statistics:
                assert statistics.peaks is not None
                peaks = problem.folded.input_peaks(statistics.peaks)
                for module, peak in zip(problem.modules, peaks.amax(1).cpu(), strict=True):
                    self._input_peaks[module] = peak.clone()

    def _plainly_rounded(
        self, name: str, experts: Sequence[int], entry: int, meter: ErrorMeter, band: int
    ) -> LinearResult:
        """What stands in for a solution that is not finite."""
        quantizer = self._quantizers[name]
        problem = replace(self._as_stored(name, self._problems([name], experts, None)[name]), tiles=())
        if quantizer.rounds_alone:
            (solution,) = quantizer.solve([problem], Solver(METHODS["rtn"], None))
            is_plain = not self._method.needs_data
            result = results_of(problem, solution, meter, band, is_plain=is_plain)()[entry]
            if result.errors.error < math.inf:
                return result
        path = f"{self._path}.{problem.modules[entry]}"
        raise BadWeights(
            f"{path} has weights too large for this format's 16-bit scales. "
            "Keep it in 16 bit with --skip, or check the source model.",
            path,
        )

    def _layer_done(
        self,
        name: str,
        module: str,
        expert: int | None,
        result: LinearResult,
        tokens: int | None,
        extra_damping: float | None,
    ) -> LayerDone:
        linear, damping = self._linears[name], None
        if tokens is not None and self._method.compensates and extra_damping is not None:
            damping = damping_for(tokens, linear.columns) + extra_damping
        return LayerDone(
            module=f"{self._path}.{module}",
            block=self._index,
            projection=name.replace(f".{EXPERT}", ""),
            expert=expert,
            **result.errors._asdict(),
            kl_estimate=result.kl,
            tokens=tokens,
            search=self.scales.curve(module) or self.scales.curve(name),
            damping=damping,
            bits=self._plan.bits_of(self._index, linear),
            block_type=self._schemes[name].weights.block_type or None,
        )
