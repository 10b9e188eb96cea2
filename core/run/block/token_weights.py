"""How much an error counts on each calibration token. The Hessians are weighted by that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from bitlathe.core.architecture.description import Block, Input
from bitlathe.core.calibration.first_tokens import first_token_weights
from bitlathe.core.methods.catalog import GENERAL_WEIGHT
from bitlathe.core.network.sample import Sample
from bitlathe.core.network.states import Batch, States

SINK_SHARE = 1 / 8  # of its sample's length: what a first token counts on its way into attention
TEMPER = 0.5  # the power of a measured cost. Below 1, since each rests on one drawn label
PICTURES_SHARE = 3 / 4  # of the text's weight: what all the pictures' tokens count. See docs/pictures.md
LEAST_PICTURE_WEIGHT, MOST_PICTURE_WEIGHT = 1 / 16, 4  # for data that has hardly any text, or hardly any pictures


def picture_weight(samples: Sequence[Sample]) -> float:
    """What one of a picture's tokens counts. Many pictures would drown the text, and a few be lost in it."""
    pictured = sum(len(sample.picture_places) for sample in samples)
    text = sum(len(sample) for sample in samples if sample.kind != "general") - pictured
    return min(MOST_PICTURE_WEIGHT, max(LEAST_PICTURE_WEIGHT, PICTURES_SHARE * text / max(pictured, 1)))


@dataclass(frozen=True)
class TokenWeights:
    """States that an older release saved lack their samples' numbers, and are not weighted."""

    lengths: Sequence[int]  # of the run's samples
    firsts: Sequence[float]  # what the first token of each counts, with no backward pass to tell
    costed: Sequence[int] = ()  # the samples that a backward pass takes, in its order
    measured: Mapping[Input, Mapping[int, Tensor]] = field(default_factory=dict)  # by sample
    fixed: Mapping[int, Tensor] = field(default_factory=dict)  # for each token, in general samples and with pictures

    @staticmethod
    def expected(samples: Sequence[Sample]) -> "TokenWeights":
        weight, fixed = picture_weight(samples), {}
        for number, sample in enumerate(samples):
            if sample.shown:
                fixed[number] = torch.ones(len(sample), device="cpu")
                fixed[number][sample.picture_places] = weight
            elif sample.kind == "general":
                fixed[number] = torch.full((len(sample),), GENERAL_WEIGHT, device="cpu")
        costed = [number for number, sample in enumerate(samples) if sample.is_measured] or range(len(samples))
        return TokenWeights([len(sample) for sample in samples], first_token_weights(samples), costed, fixed=fixed)

    def with_costs(self, costs: Mapping[Input, Tensor], power: float = TEMPER) -> "TokenWeights":
        """Samples that took no backward pass keep their weights."""
        measured, lengths = {}, [self.lengths[number] for number in self.costed]
        for input_, each in costs.items():
            weights = each.double().pow(power)
            mean = weights.mean()
            if mean > 0:
                measured[input_] = dict(zip(self.costed, (weights / mean).float().split(lengths), strict=True))
        return replace(self, measured=measured)

    def of(self, block: Block, input_: Input, states: States, batch: Batch) -> Tensor | None:
        """What to multiply each token by, [tokens] on the host; None if that is not known."""
        if not states.numbers:
            return None
        measured, firsts = self.measured.get(input_, {}), self._firsts(block, input_, states, batch)
        parts = []
        for sample, first in zip(batch.samples, firsts, strict=True):
            number = states.numbers[sample]
            if number in measured:
                parts.append(measured[number])
            else:
                others = [1.0] * (self.lengths[number] - 1)
                parts.append(torch.tensor([first, *others], device="cpu") * self.fixed.get(number, 1))
        return torch.cat(parts).sqrt()

    def of_fixed(self, states: States, batch: Batch) -> Tensor | None:
        """The same, for only the `fixed` weights."""
        numbers = [states.numbers[sample] for sample in batch.samples] if states.numbers else []
        if self.fixed.keys().isdisjoint(numbers):
            return None
        parts = [self.fixed.get(number, torch.ones(self.lengths[number], device="cpu")) for number in numbers]
        return torch.cat(parts).sqrt()

    def of_firsts(self, block: Block, input_: Input, states: States, batch: Batch) -> Tensor | None:
        """The same for each sample's first token, for only what it counts beyond the others."""
        if not states.numbers:
            return None
        firsts = self._firsts(block, input_, states, batch)
        return None if max(firsts) == 1 else torch.tensor(firsts, device="cpu").sub(1).sqrt()

    def _firsts(self, block: Block, input_: Input, states: States, batch: Batch) -> list[float]:
        """A sample's tokens all attend to its first, so an error in that one reaches them all."""
        share = SINK_SHARE if enters_attention(block, input_) else 0
        firsts = []
        for sample, length in zip(batch.samples, batch.lengths, strict=True):
            firsts.append(self.firsts[states.numbers[sample]] + share * (length - 1))
        return firsts


def enters_attention(block: Block, input_: Input) -> bool:
    reader = next(each for each in block.linears if each.name in input_.linears)
    return reader.kind == "attention" and reader.split != "columns"
