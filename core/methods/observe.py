"""The calibration pass: one block, every sample, once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from bitlathe.core.methods.routing import RoutedTokens
from bitlathe.core.methods.statistics import Accumulator, Statistics, statistics_of
from bitlathe.core.models.description import EXPERT, Feed
from bitlathe.core.models.network import Network
from bitlathe.core.models.states import Batch, States


@dataclass(frozen=True)
class Observed:
    statistics: dict[Feed, Statistics]  # for each feed that all tokens pass
    routed: RoutedTokens | None
    states: States  # the block's output
    peak: float  # the largest activation
    broken: list[int]  # samples whose output is not finite; if there are any, the statistics are worthless


def observe(network: Network, index: int, block: nn.Module, states: States, tokens: int, path: Path) -> Observed:
    """Run `states` through the block in micro-batches of `tokens`, writing the output to `path`."""
    description = network.architecture.blocks[index]
    columns = {linear.name: linear.columns for linear in description.linears}
    feeds = [feed for feed in description.feeds if EXPERT not in feed.source]
    sums = {feed: Accumulator(columns[feed.readers[0]], network.device) for feed in feeds}
    routed = description.experts and RoutedTokens(path.with_name("routed.bin"), description.experts.count)
    peaks: dict[int, Tensor] = {}
    batch: Batch

    def note_input(feed: Feed) -> Callable[[nn.Module, tuple[Tensor, ...]], None]:
        def hook(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            sums[feed].add(batch.real(inputs[0]))
            if routed and EXPERT in feed.readers[0]:
                routed.add(*map(batch.real, inputs))

        return hook

    def outputs() -> Iterator[Tensor]:
        nonlocal batch
        for batch in states.batches(tokens, network.device):
            output = batch.real(network.run_block(index, block, batch.hidden))
            peaks.update(zip(batch.samples, (rows.abs().amax() for rows in output.split(batch.lengths)), strict=True))
            yield output

    following = states.following(path)
    with ExitStack() as hooks:
        for feed in feeds:
            hooks.enter_context(reader_of(network, block, feed).register_forward_pre_hook(note_input(feed)))
        following.write(outputs())

    statistics = {feed: statistics_of([sums.pop(feed)]) for feed in feeds}
    finite = torch.stack(list(peaks.values())).isfinite().tolist()
    peak = torch.stack([*peaks.values(), *(each.peaks[0] for each in statistics.values())]).max().item()
    broken = [sample for sample, ok in zip(peaks, finite, strict=True) if not ok]
    return Observed(statistics, routed, following, peak, broken)


def reader_of(network: Network, block: nn.Module, feed: Feed) -> nn.Module:
    """The module whose first argument is the feed's input. All routed experts are one module."""
    return block.get_submodule(network.module_path(feed.readers[0].partition(f".{EXPERT}")[0]))


def first_broken_layer(network: Network, index: int, block: nn.Module, states: States, sample: int) -> str:
    """The first module that gives `sample` a non-finite output, by its name in the block; empty for the block's sum."""
    found: list[str] = []

    def check(name: str) -> Callable[[nn.Module, object, object], None]:
        def hook(_module: nn.Module, _inputs: object, output: object) -> None:
            tensors = output if isinstance(output, tuple) else (output,)
            if any(isinstance(each, Tensor) and not each.isfinite().all() for each in tensors):
                found.append(name)

        return hook

    batch = next(batch for batch in states.batches(1, network.device) if batch.samples == [sample])
    stored = {network.module_path(each.name): each.name for each in network.architecture.blocks[index].linears}
    with ExitStack() as hooks:
        for name, module in block.named_modules():
            hooks.enter_context(module.register_forward_hook(check(stored.get(name, name))))
        network.run_block(index, block, batch.hidden)
    return found[0] if found else ""
