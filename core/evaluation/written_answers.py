"""A bare picture has no answer to score, so the original writes one."""

import json
from collections.abc import Generator, Sequence
from dataclasses import replace

import torch

from bitlathe.core.evaluation.tasks.batch_decoder import RESIDENT_BLOCKS, BatchDecoder
from bitlathe.core.evaluation.tasks.task import Prompt, Spelling
from bitlathe.core.evaluation.windows import ScoringText
from bitlathe.core.events import Event, Phase
from bitlathe.core.network.sample import Sample
from bitlathe.core.network.weights import Weights
from bitlathe.core.system.devices import scoring_dtype, total_memory

ANSWER_TOKENS = 48


def with_answers(
    original: Weights, texts: Sequence[ScoringText], device: torch.device
) -> Generator[Event, None, Sequence[ScoringText]]:
    """A model that would have to be read again for each token writes none, and its questions are scored instead."""
    size = original.architecture.parameters * scoring_dtype(device).itemsize
    limit = original.architecture.context_limit or 1 << 20

    def prompt(sample: Sample) -> Prompt | None:
        room = min(ANSWER_TOKENS, limit - len(sample))
        is_open = sample.shown and not sample.answers and room > 0
        return Prompt(tuple(sample.ids), room, shown=sample.shown) if is_open else None

    prompts = list(dict.fromkeys(filter(None, (prompt(sample) for text in texts for sample in text.samples))))
    if not prompts or size > RESIDENT_BLOCKS * total_memory(device):
        return texts
    detail = "the original answers about the pictures"
    yield Phase(name="evaluate", detail=detail)
    as_ids = Spelling(json.dumps, frozenset().union(*(text.stops for text in texts)))
    written: dict[Prompt | None, str | None] = {}
    for _, ended in BatchDecoder(original, device, prompts).answers(prompts, as_ids):
        written.update(ended.items())
        if ended:
            yield Phase(name="evaluate", detail=detail)

    def answered(sample: Sample) -> Sample:
        answer = json.loads(written.get(prompt(sample)) or "[]")
        places = range(len(sample), len(sample) + len(answer))
        return replace(sample, ids=sample.ids + answer, answers=places) if answer else sample

    return [replace(text, samples=sorted(map(answered, text.samples), key=len, reverse=True)) for text in texts]
