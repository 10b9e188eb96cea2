"""How much work the tasks will be for one model, before any is asked."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bitlathe.core.calibration.tokens import shared_length
from bitlathe.core.evaluation.tasks.asking import PASS_TOKENS
from bitlathe.core.evaluation.tasks.batch_decoder import MOST_ROWS
from bitlathe.core.evaluation.tasks.task import Task

WRITTEN_SHARE = 0.5  # of its limit, which an answer is taken to reach
# A step reads all the weights and launches every kernel, which takes as long as this many tokens of a whole pass.
STEP_TOKENS = {"cpu": 16, "cuda": 1024}


class Workload(NamedTuple):
    reads: int  # of the whole model from disk
    tokens: float  # that pass the blocks
    predictions: float  # tokens that also pass the head


def workload(tasks: Sequence[Task], device_type: str) -> Workload:
    reads = int(any(task.prompts for task in tasks))
    tokens = predictions = 0.0
    for task in tasks:
        # Choices that differ only in their last token share a sample.
        chosen = {(each.ids[:-1], each.start) for each in task.continuations}
        passed = sum(len(ids) + 1 for ids, _ in chosen) + sum(map(len, task.passages))
        reads += math.ceil(passed / PASS_TOKENS)
        tokens += passed
        predictions += sum(len(ids) + 1 - start for ids, start in chosen)
        if prompts := task.prompts:
            batches = math.ceil(len(prompts) / MOST_ROWS[device_type])
            shared = min(shared_length(prompts[0].ids, each.ids) for each in prompts)
            steps = batches * max(each.limit for each in prompts)
            written = WRITTEN_SHARE * sum(each.limit for each in prompts) + STEP_TOKENS[device_type] * steps
            tokens += batches * shared + sum(len(each.ids) - shared for each in prompts) + written
            predictions += written
    return Workload(reads, tokens, predictions)
