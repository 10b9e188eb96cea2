"""AWQ's scales for one block: searched on some of its rows, and folded into its weights."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from bitlathe.core.architecture.description import Input, Linear, numbered, source_rows
from bitlathe.core.formats.format import Scheme
from bitlathe.core.methods.awq import Curve, RoundedInputs, curve, search_scales
from bitlathe.core.methods.catalog import Method
from bitlathe.core.methods.hessian import damped, diagonal, doubt_for, pivots
from bitlathe.core.methods.quantizers.codebook import CodebookQuantizer
from bitlathe.core.methods.quantizers.registry import grouped_quantizer
from bitlathe.core.methods.ranges import narrowing_scales
from bitlathe.core.methods.scaled import ScaledBlock
from bitlathe.core.methods.sensitivity import Fisher
from bitlathe.core.methods.solver import importance
from bitlathe.core.methods.statistics import Statistics
from bitlathe.core.system.transfers import Arrival, download, upload

SEARCH_ROWS = 384
SEARCH_EXPERTS = 32  # from which those rows come, where all the experts share one input's scales
CPU_WEIGHTS, GPU_WEIGHTS = 1 << 20, 1 << 25  # whose scales are refined at once
Searched = tuple[list[Input], list[Tensor]]  # a batch of inputs, with their scales and losses


class ScaleSearch:
    def __init__(
        self,
        method: Method,
        scaled: ScaledBlock,
        linears: Mapping[str, Linear],
        schemes: Mapping[str, Scheme],
        fishers: Mapping[str, Fisher],
    ) -> None:
        """`linears` and `schemes` are of the linears that get quantized, by name."""
        self._method, self._scaled = method, scaled
        self._linears, self._schemes, self._fishers = linears, schemes, fishers
        self._searches: dict[str, tuple[Arrival, int]] = {}  # by module: its batch, and its entry
        self._unshared: list[tuple[list[Input], Arrival]] = []

    def search(self, input_: Input, statistics: Statistics, experts: Sequence[int] = ()) -> None:
        """Search and fold the scales of one input, or of that input in each of `experts`."""
        readers = [self._linears[name] for name in input_.linears if name in self._linears]
        if not (readers and input_.fold and self._method.scales):
            return
        if experts:
            (down,) = readers
            modules = [numbered(down.name, expert) for expert in experts]
            rows = self._scaled.stack(modules)[:, :: max(1, down.rows // SEARCH_ROWS)].float()
        else:
            rows = self._sampled_rows(readers, damped(statistics)[0])
        ties = source_rows(input_.fold.rows, rows.shape[-1]) if input_.fold.rows else ()

        schemes = [self._schemes[linear.name] for linear in readers]
        coarsest = min(schemes, key=lambda scheme: scheme.weights.bits)
        rounded = None
        if coarsest.activations:
            rounded = RoundedInputs(coarsest.activations, diagonal(damped(statistics)).clone())
        costs = importance(self._method, damped(statistics, None, doubt_for(input_.per_expert)))
        found = search_scales(rows, costs, coarsest.weights, ties, rounded)
        scales = found.scales
        if self._method.refits and not rounded and len(set(ties)) == len(ties):
            scales = self._narrowed(input_, readers, experts, coarsest, scales, costs)

        inputs = [input_.of_expert(expert) for expert in experts] or [input_]
        arrival = download(scales, found.losses)
        self._fold(inputs, scales, arrival)
        self._unshared.append((inputs, arrival))

    def curve(self, module: str) -> Curve:
        if module not in self._searches:
            return ()
        arrival, entry = self._searches[module]
        _, losses = arrival()
        return curve(losses[entry].tolist())

    def take_unshared(self) -> list[Searched]:
        """This worker's searches since the last call, on the host."""
        unshared, self._unshared = self._unshared, []
        return [(inputs, arrival()) for inputs, arrival in unshared]

    def adopt(self, searches: Sequence[Searched], device: torch.device) -> None:
        """Fold the scales that another worker found."""
        for inputs, tensors in searches:
            self._fold(inputs, upload(tensors[0], device), tensors.copy)

    def _fold(self, inputs: Sequence[Input], scales: Tensor, arrival: Arrival) -> None:
        for entry, input_ in enumerate(inputs):
            self._scaled.fold(input_, scales[entry])
            self._searches.update(dict.fromkeys(input_.linears, (arrival, entry)))

    def _narrowed(
        self,
        input_: Input,
        readers: Sequence[Linear],
        experts: Sequence[int],
        scheme: Scheme,
        scales: Tensor,
        costs: Tensor,
    ) -> Tensor:
        """The `scales` [batch, columns], refined on every row. The rows of all experts at once are too many to gain."""
        quantizer = grouped_quantizer(scheme)
        if not quantizer or isinstance(quantizer, CodebookQuantizer) or (input_.expert_readers and not experts):
            return scales
        signed = bool(input_.fold and input_.fold.signed) and not scheme.weights.symmetric
        span = quantizer.span(scales.shape[-1])
        weights = [self._scaled.stack([numbered(each.name, e) for e in experts] or [each.name]) for each in readers]
        row_costs = torch.cat([self._row_costs(each, scales.device) for each in readers])
        at_once = max(1, (GPU_WEIGHTS if scales.is_cuda else CPU_WEIGHTS) // (len(scales) * len(row_costs) * span))
        costs, factors = costs / scales.square(), []
        for start in range(0, scales.shape[-1], at_once * span):
            here = slice(start, start + at_once * span)
            some = torch.cat([each[..., here] for each in weights], 1) * scales[:, None, here]
            groups = some.unflatten(-1, (-1, span)).transpose(1, 2).flatten(0, 1).contiguous()
            found = narrowing_scales(groups, row_costs, costs[:, here].reshape(-1, span), signed=signed)
            factors.append(found.view(len(scales), -1))
        return scales * torch.cat(factors, 1)

    def _row_costs(self, linear: Linear, device: torch.device) -> Tensor:
        """What an error costs in each row, beside those of the input's other readers."""
        fisher = self._fishers.get(linear.name)
        if fisher is None or not fisher.tiles:
            return torch.ones(linear.rows, device=device) / linear.rows
        fisher = fisher.to(device, [])
        return torch.cat([pivots(tile[None])[0] for tile in fisher.tiles]) * fisher.sizes.mean()

    def _sampled_rows(self, readers: Sequence[Linear], hessian: Tensor) -> Tensor:
        """Some rows [1, rows, columns] of each, scaled alike, or q_proj would drown v_proj."""
        wanted = max(1, SEARCH_ROWS // len(readers))
        original, samples = self._scaled.original, []
        for linear in readers:
            modules = linear.names[:: math.ceil(linear.count / SEARCH_EXPERTS)]
            step = max(1, len(modules) * linear.rows // wanted)
            rows = torch.cat([original[f"{module}.weight"][::step].float() for module in modules])
            samples.append(rows / (rows @ hessian * rows).sum().sqrt().clamp(min=1e-30))
        return torch.cat(samples)[None]
