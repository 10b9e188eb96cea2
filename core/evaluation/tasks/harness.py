"""A task of lm-evaluation-harness. The harness writes the prompts and marks the answers; our model gives them.

The harness runs once on a model that only notes its requests, which shows any fault before the work begins. Each real
model then answers them all, with progress and block by block, and is handed to the harness with those answers.
"""

import io
import math
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from difflib import get_close_matches
from functools import cache
from typing import TYPE_CHECKING, Any

import datasets
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from bitlathe.core.calibration.eval_rows import UnjudgedRows
from bitlathe.core.errors import Refused
from bitlathe.core.evaluation.tasks.task import (
    Continuation,
    Likelihood,
    Marked,
    Prompt,
    Replies,
    Spelling,
    Task,
    continuation,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A folder of the user's own task files. Such a file can run code, so no setting, and thus no project, can name one.
OWN_TASKS = "BITLATHE_TASKS"
METRICS = ("acc", "exact_match", "em", "acc_norm", "prompt_level_strict_acc")  # those that are 0 or 1 for each row
SEED = 1234  # the harness's own, for the examples in a prompt


class _Model(LM):  # type: ignore[misc]
    """Without `replies` it gives empty answers."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", context: int, replies: Replies | None = None) -> None:
        super().__init__()
        self._tokenizer, self._context, self._replies = tokenizer, context, replies
        self.continuations: dict[Continuation, None] = {}
        self.prompts: dict[Prompt, None] = {}
        self.failed: set[tuple[str, int]] = set()  # the task and the row, where logits were not finite

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        results = []
        for request in requests:
            asked = self._continuation(*request.args[:2])
            result = Likelihood(0.0, False)
            if asked.start < len(asked.ids):
                self.continuations[asked] = None
                result = self._replies.likelihoods[asked] if self._replies else result
            if math.isnan(result.total):
                self.failed.add((request.task_name, request.doc_id))
            results.append((result.total, result.greedy))
        return results

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        results = []
        for request in requests:
            options = normalize_gen_kwargs(request.args[1])
            limit = min(options["max_gen_toks"], self._context // 2)
            ids = self._encode(request.args[0]) or [self._first_token]
            asked = Prompt(tuple(ids[limit - self._context :]), limit, tuple(filter(None, options["until"])))
            self.prompts[asked] = None
            text = self._replies.texts[asked] if self._replies else ""
            if text is None:
                self.failed.add((request.task_name, request.doc_id))
            results.append(text or "")
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        raise ValueError("it measures perplexity, and has no right answers; --eval-data scores a text")

    def _continuation(self, context: str, ending: str) -> Continuation:
        """One that is too long loses its beginning, as in the harness's own models."""
        if context.strip():
            ids, start, _ = continuation(self._encode, context, ending)
        else:
            ids, start = (self._first_token, *self._tokenizer.encode(context + ending, add_special_tokens=False)), 1
        excess = max(0, len(ids) - self._context)
        return Continuation(ids[excess:], max(1, start - excess))

    def _encode(self, text: str) -> list[int]:
        has_bos = text.startswith(self._tokenizer.bos_token or "\0")
        return list(self._tokenizer(text, add_special_tokens=not has_bos, verbose=False)["input_ids"])

    @property
    def _first_token(self) -> int:
        bos = self._tokenizer.bos_token_id
        return int(self._tokenizer.eos_token_id if bos is None else bos)


class HarnessTask(Task):
    """A group, such as mmlu, is one task, whose parts share `rows`."""

    def __init__(
        self, name: str, rows: int, tokenizer: "PreTrainedTokenizerBase", spelling: Spelling, context: int
    ) -> None:
        self.source, self.spelling, self.unjudged = name, spelling, UnjudgedRows()
        self._tokenizer, self._context = tokenizer, context
        model = _Model(tokenizer, context)
        try:
            with _contained():
                manager, self.standard = _manager_of(name)
                self._loaded = manager.load([name])
            self._limit = max(1, rows // len(self._loaded["tasks"]))
            self._marks(model)
        except Refused:
            raise
        except Exception as error:  # a task is a program, and its data may be out of reach
            cause = str(error).strip().partition("\n")[0].partition(". Set confirm")[0].rstrip(".")
            raise Refused(f"The task {name} cannot be used: {cause}. Mend that, or choose another.", "task") from None
        self.continuations, self.prompts = list(model.continuations), list(model.prompts)
        self.kind = "short-answer" if self.prompts else "choice"

    def mark(self, replies: Replies) -> list[Marked | str]:
        return self._marks(_Model(self._tokenizer, self._context, replies))

    def _marks(self, model: _Model) -> list[Marked | str]:
        tasks = self._loaded["tasks"]
        with _contained():
            for task in tasks.values():
                task.set_fewshot_seed(SEED)
            samples = evaluate(model, self._loaded, limit=self._limit, bootstrap_iters=0)["samples"]
        marks: list[Marked | str] = []
        for name, task in tasks.items():
            first_filter = samples[name][0]["filter"]
            for sample in (each for each in samples[name] if each["filter"] == first_filter):
                place = f"{name}, " * (len(tasks) > 1) + f"row {sample['doc_id'] + 1}"
                marks.append(place if (name, sample["doc_id"]) in model.failed else _marked(place, task, sample))
        return marks


def _marked(place: str, task: Any, sample: dict[str, Any]) -> Marked:
    metric = next((name for name in METRICS if name in sample["metrics"]), None)
    if metric is None or sample[metric] not in (0, 1):
        raise ValueError(f"it does not mark each row right or wrong, but gives {', '.join(sample['metrics'])}")
    replies, expected = sample["filtered_resps"], sample["target"]
    if task.OUTPUT_TYPE == "generate_until":
        text, meaning = sample["resps"][0][0], replies
    elif task.OUTPUT_TYPE == "multiple_choice":
        choices = task.doc_to_choice(sample["doc"])
        lengths = [max(1, len(choice)) if metric == "acc_norm" else 1 for choice in choices]
        meaning = max(range(len(choices)), key=lambda number: replies[number][0] / lengths[number])
        text = choices[meaning]
        if isinstance(expected, int) and 0 <= expected < len(choices):
            expected = choices[expected]
    else:  # it asks only whether the model would write the target
        text = meaning = expected if sample[metric] else "something else"
    return Marked(place, str(sample["arguments"][0][0]), str(expected), str(text), meaning, bool(sample[metric]))


def _manager_of(name: str) -> tuple[Any, bool]:
    """Return the index that has the task, and whether that is the harness's own."""
    known = []
    for folder in dict.fromkeys([os.environ.get(OWN_TASKS, ""), ""]):
        manager = _index(folder)
        if name in manager.all_tasks:
            return manager, not folder
        known += manager.all_tasks
    nearest = get_close_matches(name, known, n=3)
    advice = f"Did you mean {' or '.join(nearest)}?" if nearest else "`lm-eval ls tasks` lists them."
    own = f"For a task file of your own, set {OWN_TASKS} to its folder and give the task's name."
    raise Refused(f"lm-evaluation-harness has no task {name!r}. {advice} {own}", "task")


@cache
def _index(folder: str) -> Any:
    """The harness's own takes many seconds to read."""
    return TaskManager(include_path=folder or None, include_defaults=not folder)


@contextmanager
def _contained() -> Iterator[None]:
    """The harness prints its own bars, draws from the global generator, and has `datasets` report each load."""
    state, reports = random.getstate(), datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    random.seed(0)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        random.setstate(state)
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = reports
