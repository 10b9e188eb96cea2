"""What is asked of any server. Each subclass puts these questions in one server's requests."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from bitlathe.core.calibration.pictures.parts import content_parts
from bitlathe.core.errors import RunFailed
from bitlathe.core.serving.connection import Connection

TOP = 20  # the most log-probabilities that vLLM and Ollama give for a position
FORCE = 100  # the largest logit_bias, which makes a token certain
Turns = Sequence[tuple[str, str | Sequence[dict[str, Any]]]]  # the role of each, and its text or its OpenAI parts


class Vocabulary(Protocol):
    """Our own tokenizer, for a server that takes and gives only text."""

    def text_of(self, ids: Sequence[int]) -> str | None:
        """The text that gives just these ids, if there is one."""

    def id_of(self, piece: str) -> int | None:
        """The one token that reads so."""


@dataclass(frozen=True)
class Tokenized:
    """A prompt as the model would get it. A server that shows no ids gives their number, and perhaps the text."""

    count: int
    ids: list[int] | None = None
    text: str | None = None

    @staticmethod
    def of(ids: Iterable[Any]) -> "Tokenized":
        numbers = [int(each) for each in ids]
        return Tokenized(len(numbers), numbers)


class Likeliest(NamedTuple):
    """The head of the distribution of one next token."""

    logprobs: dict[int, float]
    ceiling: float  # no token that is left out is likelier

    @staticmethod
    def of(entries: Iterable[tuple[Any, Any]]) -> "Likeliest | None":
        """From each token's id, which may be unknown, and its log-probability. JSON has null for NaN."""
        values = [(token, math.nan if value is None else float(value)) for token, value in entries]
        if not values:
            return None
        unnamed = [value for token, value in values if token is None]
        named = {int(token): value for token, value in values if token is not None}
        return Likeliest(named, max([min(value for _, value in values), *unnamed]))


class Speed(NamedTuple):
    tokens_per_second: float  # after the first
    first_token_seconds: float


class Client(ABC):
    engine: ClassVar[str]  # the name of its Engine
    title: ClassVar[str]
    forces_tokens: ClassVar[bool] = True  # it takes logit_bias
    one_token_options: ClassVar[dict[str, Any]] = {}  # for a chat whose log-probabilities are wanted

    def __init__(self, connection: Connection, model: str, listing: Mapping[str, Any]) -> None:
        """`listing` is the model's entry in /v1/models."""
        self.connection, self.model, self.listing = connection, model, listing

    @abstractmethod
    def version(self) -> str: ...

    def context(self) -> int | None:
        """The most tokens that it takes in one request."""
        limit = self.listing.get("max_model_len")
        return int(limit) if limit else None

    def prepare(self, vocabulary: Vocabulary, tokens: int) -> None:
        """Get ready for requests of up to that many tokens."""
        return

    def tokenize(self, text: str) -> Tokenized:
        return Tokenized.of(self.connection.ask("/tokenize", {"model": self.model, "prompt": text})["tokens"])

    def tokenize_chat(self, turns: Turns) -> Tokenized:
        body = {"model": self.model, "messages": messages(turns)}
        return Tokenized.of(self.connection.ask("/tokenize", body)["tokens"])

    @abstractmethod
    def likeliest(self, ids: Sequence[int]) -> Likeliest | None:
        """What follows these tokens. None if the server cannot say so here."""

    def likeliest_about(self, picture: str, question: str, vocabulary: Vocabulary) -> tuple[Likeliest | None, int]:
        """The first token of its answer about the picture in a data URL, and the prompt's length, or 0."""
        content = content_parts([picture], question)
        body = {"model": self.model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
        body |= {"temperature": 0, "logprobs": True, "top_logprobs": TOP, **self.one_token_options}
        reply = self.connection.ask("/v1/chat/completions", body)
        steps = (reply["choices"][0].get("logprobs") or {}).get("content")
        top = steps[0]["top_logprobs"] if steps else ()
        entries = ((each["id"] if "id" in each else vocabulary.id_of(each["token"]), each["logprob"]) for each in top)
        return Likeliest.of(entries), int((reply.get("usage") or {}).get("prompt_tokens", 0))

    @abstractmethod
    def stops_at(self, ids: Sequence[int], token: int) -> bool:
        """Whether it ends its answer when `token` comes next. It is made to come, where that can be done."""

    @abstractmethod
    def counts(self, ids: Sequence[int], tokens: int) -> Iterator[int]:
        """Continue `ids` greedily, past any stop. For each piece that arrives, yield the tokens made so far."""

    def speed(self, ids: Sequence[int], tokens: int) -> Speed:
        """Timed here, and not by the server, as each has its own idea of what to count."""
        began = time.perf_counter()
        arrivals: dict[int, float] = {}
        for count in self.counts(ids, tokens):
            if count:
                arrivals.setdefault(count, time.perf_counter() - began)
        if not arrivals:
            raise RunFailed(f"{self.title} generated no token. Look at its log.")
        first, last = min(arrivals), max(arrivals)
        if first == last:
            return Speed(last / arrivals[last], arrivals[last])
        return Speed((last - first) / (arrivals[last] - arrivals[first]), arrivals[first])

    def chat(self, turns: Turns, max_tokens: int) -> Iterator[str]:
        """The greedy answer, in pieces."""
        body = {"model": self.model, "messages": messages(turns), "max_tokens": max_tokens, "temperature": 0}
        for chunk in self.connection.stream("/v1/chat/completions", body):
            for choice in chunk["choices"]:
                delta = choice["delta"]
                if piece := delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning"):
                    yield str(piece)


def messages(turns: Turns) -> list[dict[str, Any]]:
    return [{"role": role, "content": content} for role, content in turns]


@contextmanager
def understood(url: str) -> Iterator[None]:
    """Around the reading of replies, whose shapes are the server's to change."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise RunFailed(
            f"{url} gave an answer of another shape than was expected ({type(error).__name__}). "
            "docs/serving.md names the releases that are known to work."
        ) from error
