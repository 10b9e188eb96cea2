"""The calibration pass: one block, every sample, once."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from bitlathe.core.architecture.description import EXPERT, Block, Input
from bitlathe.core.families.experts import Projection, RoutedExperts, watching
from bitlathe.core.methods.statistics import Accumulator, stride_for
from bitlathe.core.network.cache_tap import tap_cache
from bitlathe.core.network.network import Network
from bitlathe.core.network.states import Batch, RowWriter, States
from bitlathe.core.run.block.routing import Spill, Spilling
from bitlathe.core.run.block.token_weights import TokenWeights


@dataclass(frozen=True)
class Observed:
    """What one worker saw of its own samples."""

    sums: dict[Input, Accumulator]  # for each input that all tokens pass
    spill: Spill | None
    states: States  # the block's output
    peak: float  # the largest activation
    broken: list[int]  # samples whose output is not finite; with any, the sums are worthless
    cache_peaks: list[Tensor]  # if asked for: of the keys, and of the values [heads, size]


def observe(
    network: Network,
    index: int,
    block: nn.Module,
    states: States,
    path: Path,
    tokens: int,
    *,
    weights: TokenWeights,
    cache: bool = False,
    coarse: bool = False,
    weighted: bool = False,
    saves: Mapping[Path, nn.Module] = {},
) -> Observed:
    """Run `states` through the block in micro-batches of `tokens`, writing the output to `path`.

    What each module of `saves` reads is written too. If `coarse`, H may rest on some of the tokens.
    Unless it is `weighted`, a dense H takes only the fixed `weights` and those of first tokens.
    """
    description = network.architecture.blocks[index]
    inputs = [input_ for input_ in description.inputs if not input_.per_expert]
    sums = {}
    for input_ in inputs:
        columns = columns_of(description, input_)
        stride = stride_for(sum(weights.lengths), columns) if coarse else 1
        sums[input_] = Accumulator(columns, network.device, peaks=True, stride=stride)
    spill = new_spill(description, states) if description.experts else None
    to_save: dict[Path, Tensor] = {}
    samples: list[int] = []
    peaks: list[Tensor] = []  # of each micro-batch's samples
    cache_peaks: list[Tensor] = []
    batch: Batch

    def note_cache(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        seen = [
            _channel_peaks(batch, keys).max(),
            _channel_peaks(batch, values).view(values.shape[1], -1),
        ]
        cache_peaks[:] = map(torch.maximum, seen, cache_peaks or seen)
        return keys, values

    def note_input(input_: Input, _module: nn.Module, given: Sequence[Tensor]) -> None:
        emphasis = weights.of(description, input_, states, batch) if weighted else weights.of_fixed(states, batch)
        sums[input_].add(batch.real(given[0]), emphasis)
        extra = weights.of_firsts(description, input_, states, batch)
        if extra is not None:
            sums[input_].emphasize(batch.firsts(given[0]), extra)

    def note_routing(*routing: Tensor) -> None:
        tokens, chosen, shares, inner = map(batch.real, routing)
        inward = next(input_ for input_ in inputs if input_.expert_readers)
        emphasis = weights.of(description, inward, states, batch)
        spilling.add(tokens, chosen, shares, inner, emphasis=emphasis)

    def save(file: Path, _module: nn.Module, given: Sequence[Tensor]) -> None:
        to_save[file] = batch.real(given[0]).to(states.dtype, copy=True)

    following = states.following(path)
    with ExitStack() as hooks:
        for input_ in inputs:
            hook = partial(note_input, input_)
            hooks.enter_context(reader_of(network, block, input_).register_forward_pre_hook(hook))
        if spill:
            spilling = hooks.enter_context(Spilling(spill))
            hooks.enter_context(watching(routed_experts(network, index, block), note_routing))
        for file, module in saves.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(save, file)))
        if cache and description.values:
            hooks.enter_context(tap_cache(network, description, block, note_cache))
        writer = hooks.enter_context(RowWriter(path, *saves))
        for batch in states.batches(tokens, network.device):
            output = network.run_block(index, block, batch.hidden)
            samples.extend(batch.samples)
            peaks.append(batch.peaks(output))
            writer.add(batch.real(output).to(states.dtype), *map(to_save.pop, saves))

    peaks += [each.peaks.max()[None] for each in sums.values() if each.peaks is not None]
    largest = torch.cat(peaks).cpu()  # the samples' come first
    finite = largest.isfinite().tolist()
    broken = [sample for place, sample in enumerate(samples) if not finite[place]]
    return Observed(sums, spill, following, largest.max().item(), broken, cache_peaks)


def _channel_peaks(batch: Batch, cached: Tensor) -> Tensor:
    """Keys or values [samples, heads, length, size] -> their peaks [heads * size]."""
    return batch.real(cached.transpose(1, 2).flatten(2)).abs().amax(0).float()


def columns_of(block: Block, input_: Input) -> int:
    return next(linear.columns for linear in block.linears if linear.name == input_.linears[0])


def reader_name(input_: Input) -> str:
    """The module whose first argument is this input. All routed experts are one module."""
    return input_.linears[0].partition(f".{EXPERT}")[0]


def reader_of(network: Network, block: nn.Module, input_: Input) -> nn.Module:
    return block.get_submodule(network.module_path(reader_name(input_)))


def routed_experts(network: Network, index: int, block: nn.Module) -> RoutedExperts:
    experts = network.architecture.blocks[index].experts
    assert experts
    module = block.get_submodule(network.module_path(experts.module))
    assert isinstance(module, RoutedExperts)
    return module


def wrap_experts(
    network: Network, index: int, block: nn.Module, wrap: Callable[[str, Projection], Projection]
) -> Callable[[], None]:
    """Pass each routed expert's projections, with their modules' names, through `wrap`. The result undoes that."""
    description = network.architecture.blocks[index].experts
    if not description:
        return lambda: None
    routed = routed_experts(network, index, block)
    own = routed.experts
    routed.experts = [[*map(wrap, description.names(number), each)] for number, each in enumerate(own)]
    return partial(setattr, routed, "experts", own)


def new_spill(block: Block, states: States) -> Spill:
    assert block.experts and block.down
    path = states.path.with_name(f"{states.path.name}.routed")
    return Spill(path, block.experts, block.down.columns)


def first_broken_layer(
    network: Network,
    index: int,
    block: nn.Module,
    states: States,
    sample: int,
) -> str:
    """The first module whose output for `sample` is not finite. The block's own name is empty."""
    found: list[str] = []

    def check(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        tensors = output if isinstance(output, tuple) else (output,)
        if any(isinstance(each, Tensor) and not each.isfinite().all() for each in tensors):
            found.append(name)

    batch = next(batch for batch in states.batches(1, network.device) if batch.samples == [sample])
    with ExitStack() as hooks:
        for name, module in block.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(check, name)))
        network.run_block(index, block, batch.hidden)
    return found[0] if found else ""
