"""The calibration samples in three parts, so that no mix is judged on text that shaped it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bitlathe.core.network.sample import Sample, longest_first
from bitlathe.core.planning.estimate import COMPARED_TOKENS, MEASURED_LENGTH, MEASURED_TOKENS


class Parts(NamedTuple):
    """Each is longest first."""

    solving: list[Sample]  # on which the mixes are solved
    weighing: list[Sample]  # on which each linear's share of the KL is measured
    judging: list[Sample]  # on which the mixes are compared


def split_samples(samples: Sequence[Sample]) -> Parts | None:
    """None if they are too few to tell mixes apart. With enough, the solving part is that which was measured."""
    lone = [each for each in samples if each.kind == "first-token"]
    others = [_beginning(each) for each in samples if each.is_measured]
    stride = max(2, math.ceil(_tokens(others) / MEASURED_TOKENS))
    unseen = [each for place, each in enumerate(others) if place % stride and each.kind != "made-up"]
    if len(unseen) < 2 or _tokens(others) < COMPARED_TOKENS:
        return None
    unseen = unseen[:: math.ceil(_tokens(unseen) / MEASURED_TOKENS)]
    return Parts(*map(longest_first, (others[::stride] + lone, unseen[::2], unseen[1::2])))


def _beginning(sample: Sample) -> Sample:
    """A picture's tokens cannot be cut."""
    return sample if sample.shown else Sample(sample.ids[:MEASURED_LENGTH], sample.kind)


def _tokens(samples: Sequence[Sample]) -> int:
    return sum(map(len, samples))
