"""A task: what it asks of a model, as token ids, and how it marks the replies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bitlathe.core.calibration.eval_rows import UnjudgedRows
from bitlathe.core.events import TaskKind
from bitlathe.core.network.sample import Sample, Shown

Ids = tuple[int, ...]
ORIGINAL_FAILS = "the original gives NaN or infinite logits on it"


class Continuation(NamedTuple):
    """Asks how likely the tokens from `start` on are."""

    ids: Ids
    start: int
    shown: Shown | None = None


class Likelihood(NamedTuple):
    total: float  # of the log-probabilities
    greedy: bool  # each token is the one that the model would write


class Spelling(NamedTuple):
    """From the tokens that a model writes to its text."""

    decode: Callable[[list[int]], str]
    stops: frozenset[int]


class Prompt(NamedTuple):
    """Asks for the greedy answer."""

    ids: Ids
    limit: int  # of new tokens
    until: tuple[str, ...] = ()  # the answer ends before any of these
    strips: bool = False  # white space before the answer is passed over, and so does not end it
    shown: Shown | None = None

    def cut(self, text: str) -> tuple[str, bool]:
        """Return the answer in `text`, and whether it has ended."""
        whole = text = text.lstrip() if self.strips else text
        for end in self.until:
            text = text.partition(end)[0]
        return text, text != whole


@dataclass
class Replies:
    """One model's."""

    likelihoods: Mapping[Continuation, Likelihood] = field(default_factory=dict)
    texts: Mapping[Prompt, str | None] = field(default_factory=dict)  # None: its logits were not finite
    classes: Mapping[Ids, int | None] = field(default_factory=dict)  # a classifier's top output; None likewise


class Marked(NamedTuple):
    """One model's answer to one row."""

    place: str
    question: str
    expected: str
    text: str
    meaning: object  # equal for two answers that say the same
    right: bool
    finished: bool = True  # False: it was still reasoning at the limit


class Task(ABC):
    source: str
    kind: TaskKind
    spelling: Spelling
    unjudged: UnjudgedRows
    standard = False
    pictures = False  # all its rows have some
    continuations: Sequence[Continuation] = ()
    prompts: Sequence[Prompt] = ()
    passages: Sequence[Ids] = ()  # for a classifier

    @property
    def requests(self) -> int:
        return len(self.continuations) + len(self.prompts) + len(self.passages)

    @property
    def samples(self) -> list[Sample]:
        """All that it gives a model to read."""
        asked: list[Prompt | Continuation] = [*self.prompts, *self.continuations]
        passages = [Sample(list(ids)) for ids in self.passages]
        return passages + [Sample(list(each.ids), shown=each.shown) for each in asked]

    @abstractmethod
    def mark(self, replies: Replies) -> list[Marked | str]:
        """Return an entry for each row, in one order. Where the logits were not finite, it is the row's place."""


def continuation(encode: Callable[[str], list[int]], context: str, ending: str) -> Continuation:
    """The two are encoded as one text, and the context's last white space goes with the ending.

    That is how a model meets them in training, and how lm-evaluation-harness cuts them.
    """
    before = encode(context.rstrip())
    return Continuation((*before, *encode(context + ending)[len(before) :]), len(before))
