"""Putting the pictures of a row's column where its conversation marks them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from bitlathe.core.calibration.chat_template import Chat, Message
from bitlathe.core.calibration.pictures.picture import Picture
from bitlathe.core.calibration.records import BadRow

MARK = "<image>"
REQUEST = "Describe this picture."  # what is asked of one that comes with no question
MOST_PICTURES = 64  # of one row
EMPTY_PART = object()  # a content part that only says where a picture of the row's column goes
_MARK_AND_BREAKS = re.compile(rf"\n?{MARK}\n?")


def count_marks(messages: Sequence[Message]) -> int:
    return sum(part is EMPTY_PART for message in messages for part in _parts(message))


def place_pictures(messages: list[Message], pictures: Sequence[Picture]) -> None:
    """With no marks, the pictures open the user's first turn. With no pictures, a mark is only text."""
    if not pictures:
        if any(part is EMPTY_PART for message in messages for part in message["content"]):
            raise BadRow("it has a part for a picture, but no picture")
        return
    marks = count_marks(messages)
    if not marks:
        asking = next((message for message in messages if message["role"] == "user"), None)
        if asking is None:
            asking = {"role": "user", "content": [REQUEST]}
            messages.insert(int(messages[0]["role"] == "system"), asking)
        asking["content"] = [*pictures, *asking["content"]]
        return
    if marks != len(pictures):
        raise BadRow(f"its {MARK} marks ({marks}) and its pictures ({len(pictures)}) differ in number")
    waiting = iter(pictures)
    for message in messages:
        message["content"] = [next(waiting) if part is EMPTY_PART else part for part in _parts(message)]


def described(pictures: Sequence[Picture], caption: str = "") -> Chat:
    """Return the conversation for pictures that have a caption, or no text at all."""
    answer = [{"role": "assistant", "content": [caption]}] if caption.strip() else []
    return Chat([{"role": "user", "content": [*pictures, REQUEST]}, *answer])


def is_described(chat: Chat) -> bool:
    return bool(chat.messages[0]["content"][-1:] == [REQUEST] and chat.pictures)


def is_bare(chat: Chat) -> bool:
    """Say whether it stands for pictures that came with no text."""
    return len(chat.messages) == 1 and is_described(chat)


def _parts(message: Message) -> Iterator[Any]:
    """Yield its parts, with its texts split at their marks. An answer's are the model's own words."""
    for part in message["content"]:
        if not isinstance(part, str) or message["role"] == "assistant" or MARK not in part:
            yield part
            continue
        for number, text in enumerate(_MARK_AND_BREAKS.split(part)):
            if number:
                yield EMPTY_PART
            if text:
                yield text
