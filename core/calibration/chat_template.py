"""A conversation through a chat template as vLLM sends it, and what the template drops."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from bitlathe.core.calibration.pictures.picture import Picture

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# As in OpenAI's chat API, but its content is a list of texts and Pictures, and its arguments are parsed.
Message = dict[str, Any]
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")

_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_PRINTED_PART = re.compile(r"""['"]type['"]: ?['"]text['"]""")
_LEADING_TAGS = re.compile(r"(?:\s*<[^<>]{1,40}>)*\s*")
_MARK = re.compile(r"zq(\d+)qz", re.IGNORECASE)
_TEXT_OF = {"system": "system prompts", "developer": "system prompts", "tool": "tool results"}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    documents: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # the template's variables, such as enable_thinking
    left_out: tuple[str, ...] = ()  # what its row held that was not read, such as audio

    @property
    def pictures(self) -> tuple[Picture, ...]:
        parts = (part for message in self.messages for part in message["content"])
        return tuple(part for part in parts if isinstance(part, Picture))

    def plain_text(self, picture_mark: str = "") -> str:
        """Join everything that the conversation holds, for a model with no template."""
        pieces = [json.dumps(each, ensure_ascii=False) for each in (*self.tools, *self.documents)]
        for message in self.messages:
            parts = [picture_mark if isinstance(part, Picture) else part for part in message["content"]]
            lines = [message.get("reasoning"), *parts]
            for call in message.get("tool_calls", ()):
                lines.append(json.dumps(call["function"], ensure_ascii=False))
            pieces.append("\n".join(filter(None, lines)))
        return "\n\n".join(pieces)


def texts_of(message: Message) -> list[str]:
    return [part for part in message["content"] if isinstance(part, str)]


class Rendered(NamedTuple):
    text: str
    lost: tuple[str, ...]  # the kinds of text that the template dropped, wholly or in part


class TemplateFailed(Exception):
    """The model has no chat template, or it refused the conversation."""


class _Form(NamedTuple):
    """One way to hand messages to a template."""

    parts: bool = False  # content is a list of typed parts
    tool_parts: bool = False  # also a tool's result
    json_arguments: bool = False


# vLLM sends one of the first two.
# The others suit templates that it would fail on, such as LLaVA's and DeepSeek-V3's.
_STRINGS = _Form()
_PARTS = _Form(parts=True)
_OTHER_FORMS = (_Form(parts=True, tool_parts=True), _Form(json_arguments=True))
_PICTURE_FORMS = (_PARTS, _Form(parts=True, tool_parts=True))


def apply_template(tokenizer: "PreTrainedTokenizerBase", chat: Chat, day: datetime | None = None) -> Rendered:
    """Render `chat`, followed by the prompt for an answer unless it ends with one.

    `day` replaces today's date. Each picture becomes the template's own mark for one.
    """
    if not tokenizer.chat_template:
        raise TemplateFailed("the model has no chat template")
    try:
        template = tokenizer.get_chat_template(tools=[*chat.tools] or None)
        if day:
            template = _TODAY.sub(lambda call: repr(day.strftime(call[2])), template)
        if not re.search(r"""['"]developer['"]""", template):
            chat = _without_developer(chat)
        form, lost = _try_out(tokenizer, template, chat)
        return Rendered(_render(tokenizer, template, chat, form), lost)
    except Exception as error:  # a template is a program, and may raise anything
        raise TemplateFailed(f"the chat template fails ({error})") from None


def _try_out(tokenizer: "PreTrainedTokenizerBase", template: str, chat: Chat) -> tuple[_Form, tuple[str, ...]]:
    """Return the form in which the template drops least, and what it drops even so.

    A search for the texts themselves would mislead: templates trim and escape them, and a short one
    is found anywhere. So a copy with a numbered mark in each text is rendered.
    """
    kinds: list[str] = []

    def mark(kind: str) -> str:
        kinds.append(kind)
        return f"zq{len(kinds) - 1}qz"

    marked = _marked(chat, mark)
    own_mentions = len(_PRINTED_PART.findall(chat.plain_text()))
    missing: dict[_Form, list[str]] = {}
    failures = []
    has_parts = any(len(message["content"]) > 1 for message in chat.messages)
    usual = (_PARTS, _STRINGS) if has_parts else (_STRINGS, _PARTS)  # the first wins a tie
    for form in _PICTURE_FORMS if chat.pictures else (*usual, *_OTHER_FORMS):
        try:
            text = _render(tokenizer, template, marked, form)
        except Exception as error:
            failures.append(error)
            continue
        if form.parts and len(_PRINTED_PART.findall(text)) > own_mentions:
            continue  # it prints the list of parts itself
        found = set(map(int, _MARK.findall(text)))
        missing[form] = [kind for number, kind in enumerate(kinds) if number not in found]
        if not missing[form]:
            break
    if not missing:
        raise failures[0] if failures else ValueError("it takes no pictures")
    best = min(missing, key=lambda form: len(missing[form]))
    return best, tuple(dict.fromkeys(missing[best]))


def _render(tokenizer: "PreTrainedTokenizerBase", template: str, chat: Chat, form: _Form) -> str:
    arguments: dict[str, Any] = {
        **chat.options,
        "tools": chat.tools or None,
        "documents": chat.documents or None,
        "chat_template": template,
        "add_generation_prompt": chat.messages[-1]["role"] != "assistant",
        "tokenize": False,
    }
    messages = [_in_form(message, form) for message in chat.messages]
    return str(tokenizer.apply_chat_template(messages, **arguments))


def _in_form(message: Message, form: _Form) -> Message:
    def with_json(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def typed(part: str | Picture) -> dict[str, str]:
        return {"type": "image"} if isinstance(part, Picture) else {"type": "text", "text": part}

    if form.json_arguments and "tool_calls" in message:
        message = message | {"tool_calls": [with_json(call) for call in message["tool_calls"]]}
    in_parts = form.tool_parts if message["role"] == "tool" else form.parts
    if in_parts or len(texts_of(message)) < len(message["content"]):
        return message | {"content": [typed(part) for part in message["content"] or [""]]}
    return message | {"content": "\n".join(message["content"])}


def _without_developer(chat: Chat) -> Chat:
    """Merge developer and system messages, for a template that knows only the latter."""
    if all(message["role"] != "developer" for message in chat.messages):
        return chat
    prompts = [message for message in chat.messages if message["role"] in ("system", "developer")]
    others = [message for message in chat.messages if message not in prompts]
    text = "\n\n".join("\n".join(texts_of(message)) for message in prompts)
    return replace(chat, messages=[{"role": "system", "content": [text]}, *others])


def _marked(chat: Chat, mark: Callable[[str], str]) -> Chat:
    def tool(each: dict[str, Any]) -> dict[str, Any]:
        function = each.get("function")
        if not function:
            return each
        return each | {"function": function | {"name": function["name"] + mark("tools")}}

    return replace(
        chat,
        messages=[message | dict(_marked_fields(message, mark)) for message in chat.messages],
        tools=[tool(each) for each in chat.tools],
        documents=[each | {"text": mark("documents")} for each in chat.documents],
    )


def _marked_fields(message: Message, mark: Callable[[str], str]) -> Iterator[tuple[str, Any]]:
    kind = _TEXT_OF.get(message["role"], f"text of the role {message['role']!r}")

    def text(each: str) -> str:
        """Mark both ends, since some templates keep only what follows </think>.

        Opening tags stay in front.
        """
        start = next(_LEADING_TAGS.finditer(each)).end()
        return each[:start] + mark(kind) + each[start:] + mark(kind) if each.strip() else each

    def call(each: dict[str, Any]) -> dict[str, Any]:
        arguments = {"argument": mark("tool calls")} if each["function"]["arguments"] else {}
        name = each["function"]["name"] + mark("tool calls")
        return each | {"function": {"name": name, "arguments": arguments}}

    yield "content", [text(each) if isinstance(each, str) else each for each in message["content"]]
    if "tool_calls" in message:
        yield "tool_calls", [call(each) for each in message["tool_calls"]]
    if "reasoning" in message:
        reasoning = mark("reasoning")
        yield from ((key, reasoning) for key in REASONING_KEYS if key in message)
