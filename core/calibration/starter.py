"""The text that ships with bitlathe: a file for each kind, to calibrate on and to score on."""

import random
import re
from collections.abc import Iterator
from importlib.resources import files
from itertools import accumulate, chain
from typing import Literal

from bitlathe.core.calibration.chat_template import Chat
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.network.sample import Sample
from bitlathe.core.system.locations import STARTER, is_local

Part = Literal["calibration", "scoring"]
_TURN = re.compile(r"(?:\A|\n\n)(System|User|Assistant): ")


def starter_passages(part: Part) -> dict[str, list[str]]:
    """Return the passages of each kind of text."""
    folder = files("bitlathe.resources") / "starter" / part
    by_kind = {}
    for file in sorted(folder.iterdir(), key=lambda file: file.name):
        if file.name.endswith(".txt"):
            passages = re.split(r"^%%$", file.read_text(encoding="utf-8"), flags=re.MULTILINE)
            kind = file.name.removesuffix(".txt")
            by_kind[kind] = [passage.strip("\n") for passage in passages if passage.strip()]
    return by_kind


def starter_samples(part: Part, encoder: Encoder, length: int, order: random.Random | None) -> list[list[int]]:
    """Return all of a part, once. Each kind comes at the start, then in proportion to its size."""
    placed: list[tuple[float, list[int]]] = []
    ends: list[list[int]] = []
    for passages in starter_passages(part).values():
        if order:
            order.shuffle(passages)
        text = "".join(_as_the_model_sees(passage, encoder) + "\n\n" for passage in passages)
        samples = list(encoder.samples(encoder.encode(text), length))
        if len(samples[-1]) < length:
            ends.append(samples.pop()[len(encoder.start) :])
        placed += [(index / len(samples), sample) for index, sample in enumerate(samples)]
    placed.sort(key=lambda each: each[0])
    whole = [sample for _, sample in placed]
    return whole + list(encoder.samples(chain.from_iterable(ends), length))


def general_samples(encoder: Encoder, length: int, tokens: float, spared: int) -> list[Sample]:
    """Return its first windows, up to `tokens` in all. The last `spared` tokens are left for another use."""
    windows = starter_samples("calibration", encoder, length, None)
    tokens = min(tokens, sum(map(len, windows)) - spared)
    fitting = zip(windows, accumulate(map(len, windows)), strict=True)
    return [Sample(ids, "general") for ids, total in fitting if total <= tokens and len(ids) > 1]


def starter_rows(part: Part) -> Iterator[str | Chat]:
    """Each passage is a row."""
    for passages in starter_passages(part).values():
        for passage in passages:
            yield _conversation(passage) or passage


def names_starter(name: str) -> bool:
    """A file or folder of that name comes first."""
    return name == STARTER and not is_local(name)


def _as_the_model_sees(passage: str, encoder: Encoder) -> str:
    """Put a conversation through the chat template, less the BOS that its sample will have."""
    chat = _conversation(passage)
    if not (chat and encoder.chat_template and encoder.tokenizer.chat_template):
        return passage
    bos = str(encoder.tokenizer.bos_token) if encoder.start else ""
    return encoder.render(chat).removeprefix(bos)


def _conversation(passage: str) -> Chat | None:
    before, *parts = _TURN.split(passage)
    if before:
        return None
    turns = zip(parts[::2], parts[1::2], strict=True)
    return Chat([{"role": role.lower(), "content": [text]} for role, text in turns])
