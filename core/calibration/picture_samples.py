"""Conversations with pictures as samples. The model's processor says which tokens stand for each picture."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, TypeGuard

from bitlathe.core.calibration.chat_template import Chat, TemplateFailed, apply_template
from bitlathe.core.calibration.held_out import CHAT_LENGTH, answer_spans, enough_to_score
from bitlathe.core.calibration.records import Content
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.tokens import TEMPLATE_DAY, Encoder, shared_length
from bitlathe.core.errors import BitlatheError, Refused
from bitlathe.core.events import Finding
from bitlathe.core.network.sample import Picture, Sample, Shown

if TYPE_CHECKING:
    from PIL.Image import Image

    from bitlathe.core.network.vision_encoder import VisionEncoder

# Of all the pictures in one row. Some processors would give a photograph 16,384, and attention costs their square.
MOST_PICTURE_TOKENS = 4096
SHRINKINGS = 3  # a processor that gives every picture the same number of tokens never gives fewer


class Unshowable(Exception):
    """The message completes "this row cannot be used: ..."."""


def has_pictures(content: Content) -> TypeGuard[Chat]:
    return isinstance(content, Chat) and bool(content.pictures)


@dataclass(frozen=True)
class _Smaller:
    whole: Picture
    scale: float

    @property
    def digest(self) -> str:
        return f"{self.whole.digest}-{self.scale:.6f}"

    def open(self) -> "Image":
        image = self.whole.open()
        return image.resize((math.ceil(image.width * self.scale), math.ceil(image.height * self.scale)))


@dataclass(frozen=True)
class Expansion:
    """The processor's tokens for the beginning of a text, which hold for any text that begins alike."""

    shown: Shown
    replaced: int  # how many of the tokenizer's own ids they stand for

    def of(self, ids: Sequence[int]) -> list[int]:
        return [*self.shown.ids, *ids[self.replaced :]]


class PictureSampler:
    """`context` is the most tokens in a sample. `day` is as for `apply_template`. `load` is called once."""

    def __init__(
        self, encoder: Encoder, load: Callable[[], "VisionEncoder"], context: int, day: datetime | None = TEMPLATE_DAY
    ) -> None:
        self.encoder = encoder
        self.templated = encoder.chat_template and bool(encoder.tokenizer.chat_template)
        self._load, self._context, self._day = load, context, day
        self._shrunk = 0
        self._passed_over: list[str] = []

    @cached_property
    def vision(self) -> "VisionEncoder":
        return self._load()

    def samples(self, chats: Iterable[Chat], text_tokens: int, skip_bad: bool, setting: str) -> Iterator[Sample]:
        """A row that cannot be shown is refused as one of `setting`, or with `skip_bad` passed over."""
        for chat in chats:
            try:
                yield self.sample(chat, text_tokens)
            except Unshowable as reason:
                problem = f"{chat.pictures[0].place or 'A row with a picture'} cannot be used: {reason}."
                if not skip_bad:
                    raise Refused(f"{problem} Mend or remove it, or add --skip-bad-rows.", setting) from None
                self._passed_over.append(problem)

    def rows(self, contents: Iterable[Content], tokens: int, skip_bad: bool, setting: str) -> list[Sample]:
        """Samples to score, of the rows that have pictures, up to about `tokens` in all."""
        return enough_to_score(self.samples(filter(has_pictures, contents), CHAT_LENGTH, skip_bad, setting), tokens)

    def prompt(self, chat: Chat, pictures: Sequence[Picture]) -> Sample:
        """As a server would make it: uncut, and with these `pictures` at their own size in the chat's places."""
        text = self.text(chat)
        expansion = self.expand(text, pictures)
        return Sample(expansion.of(self.plain_ids(text)), shown=expansion.shown)

    def sample(self, chat: Chat, text_tokens: int) -> Sample:
        """All its pictures, and at most `text_tokens` after the last."""
        *asked, last = chat.messages
        if self.templated or last["role"] != "assistant":
            text, answer = self.text(chat), []
        else:  # some processors end a prompt themselves
            text = self.text(replace(chat, messages=asked))
            answer = self.encoder.encode(Chat([last]).plain_text())
        expansion, plain = self.expand(text, chat.pictures, MOST_PICTURE_TOKENS), self.plain_ids(text)
        ids, first = expansion.of(plain), len(expansion.shown.ids)
        answers = list(range(len(ids), len(ids) + len(answer)))
        if self.templated:
            shift = first - expansion.replaced
            spans = answer_spans(chat, plain, Encoder(self.encoder.tokenizer, RowCounts()))
            answers = sorted({place + shift for span in spans for place in span if place + shift >= first})
        return Sample(ids + answer, "text", answers, expansion.shown).cut(min(first + text_tokens, self._context))

    def text(self, chat: Chat) -> str:
        """With the processor's mark for each picture."""
        mark = self.vision.processor.mark
        if mark in chat.plain_text():
            raise Unshowable(f"its text holds {mark}, which is the model's mark for a picture")
        try:
            text = apply_template(self.encoder.tokenizer, chat, self._day).text if self.templated else None
        except TemplateFailed as failure:
            raise Unshowable(str(failure)) from None
        if text is None:
            return chat.plain_text(mark).replace(f"{mark}\n", mark)
        if text.count(mark) != len(chat.pictures):
            raise Unshowable("the model's chat template drops its pictures")
        return text

    def plain_ids(self, text: str) -> list[int]:
        ids, start = self.encoder.encode(text), self.encoder.start
        return ids if ids[: len(start)] == start else start + ids

    def expand(self, text: str, pictures: Sequence[Picture], most: int | None = None) -> Expansion:
        """Pictures that would take more than `most` tokens, or nearly all the context, are made smaller."""
        expansion = whole = self._expand(text, pictures)
        room, scale = min(most or 0, 7 * self._context // 8), 1.0
        for _ in range(SHRINKINGS if most else 0):
            if len(expansion.shown.places) > room:
                scale *= 0.95 * math.sqrt(room / len(expansion.shown.places))
                expansion = self._expand(text, [_Smaller(picture, scale) for picture in pictures])
        if len(expansion.shown.places) < len(whole.shown.places):
            self._shrunk += 1
        else:
            expansion = whole
        if (tokens := len(expansion.shown.ids)) >= self._context:
            raise Unshowable(f"with its pictures it has {tokens:,} tokens, and the limit is {self._context:,}")
        return expansion

    def findings(self, setting: str) -> Iterator[Finding]:
        """About the rows since the last call."""
        if self._shrunk:
            room = min(MOST_PICTURE_TOKENS, 7 * self._context // 8)
            message = f"Rows whose pictures were made smaller, to fit in {room:,} tokens: {self._shrunk:,}."
            yield Finding(code="pictures-shrunk", severity="info", message=message, setting=setting)
        if self._passed_over:
            message = f"Rows with pictures that were passed over: {len(self._passed_over):,}. {self._passed_over[0]}"
            yield Finding(code="pictures-passed-over", severity="warning", message=message, setting=setting)
        self._shrunk, self._passed_over = 0, []

    def _expand(self, text: str, pictures: Sequence[Picture]) -> Expansion:
        vision = self.vision
        try:
            ids, types, places = vision.encode(text, pictures)
        except (BitlatheError, MemoryError):
            raise
        except Exception as error:  # processors raise many kinds, as for a picture that is too narrow
            raise Unshowable(f"the model's processor fails on its pictures ({error})") from None
        if not places:
            raise Unshowable("the model's processor gives its pictures none of the tokens that config.json names")
        start = self.encoder.start
        if start and start[0] not in ids:
            ids, types, places = start + ids, types and [0, *types], [place + 1 for place in places]
        plain = self.plain_ids(text)
        rest = min(shared_length(reversed(ids), reversed(plain)), len(ids) - places[-1] - 1)
        end, digests = len(ids) - rest, tuple(picture.digest for picture in pictures)
        shown = Shown(digests, tuple(ids[:end]), tuple(places), tuple(types[:end]), tuple(pictures), vision)
        return Expansion(shown, len(plain) - rest)
