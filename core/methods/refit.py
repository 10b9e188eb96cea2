"""The `best` method's further passes: fit each linear, on the quantized model's inputs, to the original's outputs."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bitlathe.core.methods.metric import diagonal
from bitlathe.core.methods.observe import columns_of, reader_of, spill_path
from bitlathe.core.methods.routing import Spill
from bitlathe.core.methods.statistics import Accumulator, Drift, Statistics
from bitlathe.core.models.description import EXPERT, Feed
from bitlathe.core.models.network import Network
from bitlathe.core.models.states import Batch, States

STRENGTH = 0.5  # a full correction fits the calibration text at the cost of other text


def quantized_twin(states: States) -> States:
    """The same samples' states in the model as quantized so far."""
    return replace(states, path=states.path.with_name(f"{states.path.name}.quantized"))


def corrections(statistics: Statistics, drift: Drift, metric: Tensor) -> Tensor:
    """The ridge regression of the drift on the input, [batch, drift's width, columns]. `metric` is the damped H."""
    lower, failures = torch.linalg.cholesky_ex(metric)
    size = diagonal(statistics.moments).mean(-1).clamp(min=1e-30)[:, None, None]
    fitted = torch.cholesky_solve((drift.cross / size).mT, lower).mT
    # Pure noise would be "explained" in the proportion columns / tokens; only what exceeds that is believed.
    chance = torch.tensor([metric.shape[-1] / max(tokens, 1) for tokens in statistics.tokens], device=metric.device)
    belief = (1 - chance[:, None] * drift.energy / (fitted * drift.cross).sum(-1).clamp(min=1e-30)).clamp(0, 1)
    return fitted.mul_(STRENGTH * belief[..., None] * (failures == 0)[:, None, None]).nan_to_num_(0, 0, 0)


class _FarEnough(Exception):
    """The rest of the block is not needed."""


@dataclass(frozen=True)
class Comparison:
    """Runs the original block and the partly quantized one side by side, each on its own model's states."""

    network: Network
    index: int
    original: nn.Module
    states: States

    def writes_residual(self, feed: Feed) -> bool:
        """Whether the feed's reader adds straight to the residual stream, and so can make up for all drift in it."""
        architecture = self.network.architecture
        reader = next(each for each in architecture.blocks[self.index].linears if each.name == feed.readers[0])
        return reader.split == "columns" and reader.kind != "shared" and not architecture.family.norms_outputs

    def measure(self, feed: Feed, current: nn.Module, tokens: int) -> tuple[Accumulator | None, Spill | None]:
        """The quantized model's inputs at `feed`, with their drift: summed, and spilled where experts read them."""
        network, description = self.network, self.network.architecture.blocks[self.index]
        of_output, columns = self.writes_residual(feed), columns_of(description, feed)
        sums = spill = None
        if any(EXPERT not in reader for reader in feed.readers):
            sums = Accumulator(columns, network.device, self.states.width if of_output else columns)
        if description.experts and EXPERT in feed.readers[0]:
            spill = Spill(spill_path(self.states), description.experts, "output" if of_output else "input")
        streams = (each.batches(tokens, network.device) for each in (self.states, quantized_twin(self.states)))
        for wanted, actual in zip(*streams, strict=True):
            (inputs, *routing), reached = self._run(feed, current, actual)
            drift = self._run(feed, self.original, wanted)[1] - reached
            if of_output:
                drift /= network.architecture.config.get("residual_multiplier", 1.0)
            if sums:
                sums.add(inputs, None, drift)
            if spill:
                spill.add(inputs, routing[0], routing[1], drift)
        return sums, spill

    def _run(self, feed: Feed, block: nn.Module, batch: Batch) -> tuple[list[Tensor], Tensor]:
        """The reader's arguments, and what is compared: the residual stream that it writes, or else its input."""
        feeds = self.network.architecture.blocks[self.index].feeds
        reader = reader_of(self.network, block, feed)
        later_norms = [each.source for each in feeds[feeds.index(feed) + 1 :] if each.rows is None]
        stops = [block.get_submodule(name) for name in later_norms[:1]] if self.writes_residual(feed) else [reader]
        arguments: list[Tensor] = []
        reached: list[Tensor] = []

        def stop(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            reached.append(inputs[0])
            raise _FarEnough

        with ExitStack() as hooks, suppress(_FarEnough):
            hooks.enter_context(reader.register_forward_pre_hook(lambda _, inputs: arguments.extend(inputs)))
            for module in stops:
                hooks.enter_context(module.register_forward_pre_hook(stop))
            reached.append(self.network.run_block(self.index, block, batch.hidden))
        return [batch.real(each) for each in arguments], batch.real(reached[0])
