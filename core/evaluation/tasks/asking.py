"""Putting the tasks to one model."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from bitlathe.core.evaluation.passes import ModelPass
from bitlathe.core.evaluation.tasks.batch_decoder import BatchDecoder
from bitlathe.core.evaluation.tasks.task import Continuation, Ids, Likelihood, Marked, Prompt, Replies, Task
from bitlathe.core.evaluation.windows import ScoringText
from bitlathe.core.events import Event, Finding, Phase
from bitlathe.core.network.sample import Sample, Shown
from bitlathe.core.network.weights import Weights

PASS_TOKENS = 1 << 16  # whose hidden states lie on disk at once
T = TypeVar("T")
Marks = list[Marked | str]


@dataclass
class AskingProgress:
    """One bar for all the models."""

    total: int
    done: int = 0
    who: str = ""

    def phase(self, more: float, detail: str) -> Phase:
        done = self.done + int(more)
        return Phase(name="evaluate", detail=f"{self.who} {detail}", done=done, total=self.total, asking=True)


def ask(
    model: Weights, tasks: Sequence[Task], path: Path, device: torch.device, progress: AskingProgress
) -> Generator[Event, None, list[Marks]]:
    """Each task has batches of its own, so that its answers do not depend on the others."""
    replies = [Replies() for _ in tasks]
    for task, reply in zip(tasks, replies, strict=True):
        reply.likelihoods = yield from _likelihoods(model, task.continuations, path, device, progress)
        reply.classes = yield from _classes(model, task.passages, path, device, progress)
    if any(task.prompts for task in tasks):
        yield progress.phase(0, "is being loaded")
        decoder = BatchDecoder(model, device, [prompt for task in tasks for prompt in task.prompts])
        if decoder.streamed:
            yield _streaming(decoder.streamed, len(model.architecture.blocks))
        for task, reply in zip(tasks, replies, strict=True):
            texts: dict[Prompt, str | None] = {}
            for step, ended in decoder.answers(task.prompts, task.spelling):
                texts |= ended
                if ended or decoder.streamed or step % 16 == 0:
                    detail = f"has answered {len(texts):,} of {len(task.prompts):,}"
                    yield progress.phase(len(texts), f"{detail}, at token {step + 1}")
            reply.texts = texts
            progress.done += len(texts)
    return [task.mark(reply) for task, reply in zip(tasks, replies, strict=True)]


def _likelihoods(
    model: Weights, continuations: Sequence[Continuation], path: Path, device: torch.device, progress: AskingProgress
) -> Generator[Event, None, dict[Continuation, Likelihood]]:
    """Choices that differ only in their last token, such as most labels, share one sample."""
    alike: dict[tuple[Ids, int, Shown | None], list[Continuation]] = defaultdict(list)
    for each in continuations:
        alike[each.ids[:-1], each.start, each.shown].append(each)
    firsts = [first for first, *_ in alike.values()]
    samples = [Sample(list(ids), answers=range(start, len(ids)), shown=shown) for ids, start, shown in firsts]

    def read(done: ModelPass, text: ScoringText) -> Iterator[tuple[Continuation, Likelihood]]:
        for sample, (chosen, greedy, last) in zip(text.samples, done.continuations(text), strict=True):
            before, likeliest = sum(chosen[:-1]), int(last.argmax())
            for each in alike[tuple(sample.ids[:-1]), sample.scored[0], sample.shown]:
                token = each.ids[-1]
                yield each, Likelihood(before + float(last[token]), all(greedy[:-1]) and token == likeliest)

    return dict((yield from _in_passes(model, samples, read, len(continuations), path, device, progress)))


def _classes(
    model: Weights, passages: Sequence[Ids], path: Path, device: torch.device, progress: AskingProgress
) -> Generator[Event, None, dict[Ids, int | None]]:
    def read(done: ModelPass, text: ScoringText) -> Iterator[tuple[Ids, int | None]]:
        for sample, outputs in zip(text.samples, done.outputs(text), strict=True):
            yield tuple(sample.ids), int(outputs[-1].argmax()) if outputs[-1].isfinite().all() else None

    samples = [Sample(list(ids)) for ids in passages]
    return dict((yield from _in_passes(model, samples, read, len(passages), path, device, progress)))


def _in_passes(
    model: Weights,
    samples: Sequence[Sample],
    read: Callable[[ModelPass, ScoringText], Iterator[T]],
    requests: int,
    path: Path,
    device: torch.device,
    progress: AskingProgress,
) -> Generator[Event, None, list[T]]:
    """Take the samples through the model, one block in memory at a time, and `read` the results."""
    texts, blocks = list(_texts(samples)), len(model.architecture.blocks)
    results: list[T] = []
    for number, text in enumerate(texts):
        model_pass = ModelPass(model, [text], path, device)
        for index, _ in enumerate(model_pass.run(range(blocks))):
            share = (number + index / blocks) / len(texts)
            yield progress.phase(share * requests, f"is choosing answers, {share:.0%} done")
        results += read(model_pass, text)
        model_pass.discard()
    progress.done += requests
    return results


def _texts(samples: Sequence[Sample]) -> Iterator[ScoringText]:
    part: list[Sample] = []
    tokens = 0
    for sample in sorted(samples, key=len, reverse=True):
        part.append(sample)
        tokens += len(sample)
        if tokens >= PASS_TOKENS:
            yield ScoringText("eval-data", part)
            part, tokens = [], 0
    if part:
        yield ScoringText("eval-data", part)


def _streaming(streamed: int, blocks: int) -> Finding:
    return Finding(
        code="answers-streamed",
        severity="info",
        message=f"{streamed} of the model's {blocks} blocks do not fit in the free memory. "
        "They are read again for each token of the answers, which is slow.",
        setting="eval_rows",
    )
