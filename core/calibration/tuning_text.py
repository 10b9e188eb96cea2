"""Text to tune on. Neither solving nor scoring has read any of it."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from bitlathe.core.calibration.held_out import row_samples
from bitlathe.core.calibration.records import Content
from bitlathe.core.calibration.starter import starter_samples
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.calibration.unused_rows import fingerprint
from bitlathe.core.network.sample import Sample
from bitlathe.core.settings import Sampling


class TuningText(NamedTuple):
    samples: list[Sample]  # in random order
    used: set[int]  # the fingerprints of the user's rows among them


def rows_after(every: Iterable[Content], remaining: Iterable[Content]) -> list[Content]:
    """The rows that scoring has left `remaining`, less any copy of one that it took."""
    rows, rest = list(every), list(remaining)
    taken = set(map(fingerprint, rows[: len(rows) - len(rest)]))
    return [row for row in rest if fingerprint(row) not in taken]


def tuning_text(
    unused: Iterable[Content], solved: Sequence[Sample], sampling: Sampling, encoder: Encoder, length: int, tokens: int
) -> TuningText:
    """At most `tokens`: the `unused` rows first, then the starter text that is not among the `solved` samples."""
    order, text = random.Random(sampling.seed), TuningText([], set())

    def own() -> Iterator[list[int]]:
        rows = list(unused)
        order.shuffle(rows)
        for row in rows:
            text.used.add(fingerprint(row))
            yield from (sample.ids for sample in row_samples([row], encoder, length, length))

    for ids in chain(own(), _rest_of_starter(solved, sampling, encoder, length)):
        tokens -= len(ids)
        if tokens < 0:
            break
        text.samples.append(Sample(ids))
    order.shuffle(text.samples)
    return text


def _rest_of_starter(
    solved: Sequence[Sample], sampling: Sampling, encoder: Encoder, length: int
) -> Iterator[list[int]]:
    """It is cut as for calibration, so that the windows which that took can be told."""
    taken = {tuple(sample.ids) for sample in solved}
    has_general = any(sample.kind == "general" for sample in solved)  # those are cut unshuffled
    order = random.Random(sampling.seed) if sampling.shuffle and not has_general else None
    for window in starter_samples("calibration", encoder, sampling.seq_len, order):
        if tuple(window) not in taken:
            yield from (ids for ids in encoder.samples(window, length) if len(ids) > 1)
