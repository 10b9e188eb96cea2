"""Several models' predictions of the same tokens, cut down to the few numbers that scores need."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.core.network.sample import Sample

CPU_LOGITS = 1 << 18  # that are reduced at once, so that they stay in the cache


class Predictions(NamedTuple):
    """One model's predictions of one sample. Each is float64 [scored tokens]."""

    kl: Tensor  # from the original; the original's own is from a model that knows nothing
    loss: Tensor  # of the token that the text has
    choice: Tensor  # the token that the model finds likeliest

    @staticmethod
    def joined(parts: Sequence["Predictions"]) -> "Predictions":
        return Predictions(*map(torch.cat, zip(*parts, strict=True)))

    @property
    def is_finite(self) -> bool:
        return bool((self.kl + self.loss).isfinite().all())


class SampleComparison(NamedTuple):
    """One sample as the original, the export and plain rounding predict it."""

    sample: Sample
    source: Predictions
    export: Predictions
    rounded: Predictions | None = None


def compare_predictions(
    samples: Sequence[Sample], models: Sequence[Iterator[Tensor]], device: torch.device
) -> list[SampleComparison]:
    """`models` are in SampleComparison's order, and give log-probabilities in equal pieces."""
    scored = [sample.ids[position] for sample in samples for position in sample.scored]
    targets = torch.tensor(scored, device=device)
    # One buffer: a small result kept for each piece would fragment the heap between the large ones.
    reduced = torch.empty(len(models), len(Predictions._fields), len(scored), device=device)
    done = 0
    for pieces in zip(*models, strict=True):
        rows = max(1, CPU_LOGITS // pieces[0].shape[1]) if pieces[0].is_cpu else max(1, len(pieces[0]))
        for source, *others in zip(*(piece.split(rows) for piece in pieces), strict=True):
            here = slice(done, done + len(source))
            reduced[..., here] = _reduced(source, others, targets[here])
            done += len(source)
        del pieces, source, others  # before the next are made
    counts = [len(sample.scored) for sample in samples]
    by_sample = reduced.cpu().double().split(counts, -1)
    comparisons = []
    for sample, by_model in zip(samples, by_sample, strict=True):
        comparisons.append(SampleComparison(sample, *(Predictions(*each) for each in by_model)))
    return comparisons


def _reduced(source: Tensor, others: Sequence[Tensor], targets: Tensor) -> Tensor:
    """Each model's log-probabilities [tokens, vocabulary] -> [models, 3, tokens]."""
    probabilities = source.exp()
    uniform = -math.log(source.shape[1])
    reduced = []
    for model in (source, *others):
        reference = uniform if model is source else model
        kl = (source - reference).mul_(probabilities).sum(-1)
        loss = -model.gather(1, targets[:, None])[:, 0]
        reduced.append(torch.stack([kl, loss, _likeliest(model).float()]))
    return torch.stack(reduced)


def _likeliest(model: Tensor) -> Tensor:
    """On a CPU, NumPy's argmax is ten times as fast as torch's."""
    return torch.from_numpy(model.numpy().argmax(-1)) if model.is_cpu else model.argmax(-1)
