"""Which of the calibration tokens go through the backward pass, and which are measured."""

import math
from collections.abc import Sequence
from itertools import accumulate

from bitlathe.core.network.sample import Sample
from bitlathe.core.planning.estimate import MEASURED_LENGTH, MEASURED_TOKENS
from bitlathe.core.run.preparation import Prepared


def backward_samples(prepared: Prepared) -> list[Sample]:
    """Refitting needs every token's cost; measuring, only those of its own samples."""
    if prepared.plan.recipe.method.refits:
        return _measurable(prepared.samples)
    return measured_samples(prepared)


def measured_samples(prepared: Prepared) -> list[Sample]:
    """The beginnings of evenly spaced samples."""
    samples = _measurable(prepared.samples)
    return [each.cut(_length(each)) for each in samples[:: _stride(samples)]]


def measured_places(prepared: Prepared) -> list[int]:
    """Where the measured tokens lie among those of a backward pass that took every sample."""
    samples = _measurable(prepared.samples)
    starts = [0, *accumulate(map(len, samples))]
    places: list[int] = []
    for number in range(0, len(samples), _stride(samples)):
        start = starts[number]
        places += range(start, start + _length(samples[number]))
    return places


def _length(sample: Sample) -> int:
    """An error in a picture costs something only through the text after it, so such a sample stays whole."""
    return len(sample) if sample.shown else min(len(sample), MEASURED_LENGTH)


def _measurable(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.is_measured] or list(samples)


def _stride(samples: Sequence[Sample]) -> int:
    tokens = sum(map(_length, samples))
    return math.ceil(tokens / MEASURED_TOKENS)
