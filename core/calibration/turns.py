"""A conversation's turns, from the shapes that APIs and trainers save to OpenAI's messages."""

import re
from collections import deque
from typing import Any

from bitlathe.core.calibration.cells import as_json, drop_nulls, is_switch, parsed, read_list, read_text
from bitlathe.core.calibration.chat_template import REASONING_KEYS, Message
from bitlathe.core.calibration.picture_marks import EMPTY_PART
from bitlathe.core.calibration.picture_references import PictureFinder, reference_in
from bitlathe.core.calibration.records import BadRow

PICTURES, MEDIA = "pictures", "audio, video and files"  # as what a conversation leaves out
_SPEAKERS = ("system", "user", "assistant")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "observations", "function", "function_response", "tool_response"), "tool"),
}
_CALLS = ("function_call", "tool_call", "tool_use", "custom_tool_call")  # as a role, or the type of an item or a part
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_result")
_THOUGHTS = ("reasoning", "thinking")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_ARGUMENT_KEYS = ("arguments", "input", "parameters", "args")
_PART_TYPES = re.compile("text|tool|function_call|thinking|reasoning|refusal")
_MEDIA_TYPES = re.compile("image|audio|video|file|document")
_PICTURE_TYPES = ("image", "image_url", "input_image", "image_path", "image_pil")
_THOUGHT_THEN_CALL = re.compile(r"(?s)\s*(?:<think>(.*?)</think>)?\s*(?:<tool_call>)?(.*?)(?:</tool_call>\s*)?")


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def has_unusual_role(value: Any) -> bool:
    """Say whether `value`, or its first entry, may only look like a turn, as an e-mail does."""
    first = value[0] if isinstance(value, list) and value else value
    if not is_turn(first):
        return False
    role = _role(str(first.get("role") or first.get("from")))
    return role not in (*_SPEAKERS, "developer", "tool", *_CALLS)


def is_chat(value: Any) -> bool:
    """Say whether `value` is a list of turns, Responses API items, or ms-swift's rounds."""
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict):
        return False
    return is_turn(first) or _is_round(first) or first.get("type") in (*_CALLS, *_RESULTS, "reasoning")


class Transcript:
    """Turns are added in any shape, and collect in `messages`. With no `finder`, pictures are left out."""

    def __init__(self, turns: list[Any], finder: PictureFinder | None = None) -> None:
        self._finder = finder
        self.messages: list[Message] = []
        self.left_out: dict[str, None] = {}  # an ordered set
        self._calls = 0
        self._unanswered: deque[str] = deque()
        for turn in turns:
            self.add(turn)

    def add(self, turn: Any) -> None:
        if not isinstance(turn, dict):
            raise BadRow("a message lacks its role or its content")
        if is_turn(turn):
            self._add_turn(turn)
        elif _is_round(turn):
            for role in sorted(_speakers(turn), key=lambda role: _SPEAKERS.index(_role(role))):
                self._add_turn({"role": role, "content": turn[role]})
        elif turn.get("type") in _CALLS:
            self._add_calls([turn])
        elif turn.get("type") in _RESULTS:
            self._add_result(turn)
        elif turn.get("type") == "reasoning":
            thought = read_text(turn.get("content") or turn.get("summary"))
            self._append({"role": "assistant", "content": []}, thought, [])
        elif "type" in turn:
            self._leave_out(turn["type"])
        else:
            raise BadRow("a message lacks its role or its content")

    def _add_turn(self, turn: dict[str, Any]) -> None:
        fields = {key: value for key, value in turn.items() if value is not None}
        role = fields.pop("role", None) or fields.pop("from", None)
        content = next((fields.pop(key) for key in _CONTENT_KEYS if key in fields), None)
        calls = read_list(fields.pop("tool_calls", None) or fields.pop("function_call", None) or [])
        reasoning = [fields.pop(key) for key in REASONING_KEYS if key in fields]
        thoughts = [read_text(each) for each in reasoning if not is_switch(each)][:1]
        if not isinstance(role, str) or not (calls or thoughts or turn.keys() & _CONTENT_KEYS):
            raise BadRow("a message lacks its role or its content")
        role = _role(role)
        if role in _CALLS:
            self._add_written_call(content)
            return
        texts = self._texts(content or fields.get("refusal", content), role, thoughts, calls)
        if self._finder:  # Ollama keeps a turn's pictures beside its text
            references = filter(None, map(reference_in, read_list(fields.pop("images", None))))
            texts = [*map(self._finder.find, references), *texts]
        if texts or calls or thoughts or not self._only_results(content):
            as_json(fields)  # a template may print any of them
            message = {**fields, "role": role, "content": texts}
            if "thinking" in turn and thoughts:  # gpt-oss's template reads it under this name
                message["thinking"] = "".join(thoughts)
            self._append(message, "".join(thoughts), calls)

    def _texts(self, content: Any, role: str, thoughts: list[str], calls: list[Any]) -> list[Any]:
        """Return the content's texts and pictures.

        Its reasoning and calls are added to those lists, and its results as turns.
        """
        if not isinstance(content, dict | list):
            text = read_text(content)
            return [text] if text else []
        if _is_data(content, role):
            return [as_json(content)]
        texts: list[Any] = []
        for each in filter(None, _listed(content)):
            part = each if isinstance(each, dict) else {"text": each}
            kind = str(part.get("type") or ("text" if "text" in part else next(iter(part))))
            values = map(part.get, ("text", "value", kind, "content"))
            value = next((value for value in values if value is not None), None)
            if kind in _CALLS:
                calls += _listed(part if part.get("name") else parsed(value))
            elif kind in _RESULTS and role != "tool":
                self._add_result(part)
            elif kind in _THOUGHTS:
                thoughts.append(read_text(value))
            elif kind.endswith("text") or kind in ("refusal", *_RESULTS):
                texts.append(read_text(value))
            elif self._finder and _is_picture(kind, part):
                reference = reference_in(part)
                texts.append(EMPTY_PART if reference is None else self._finder.find(reference))
            else:
                self._leave_out(kind)
        return list(filter(None, texts))

    @staticmethod
    def _only_results(content: Any) -> bool:
        """Say whether this is the user's turn in which Anthropic's API wraps tools' results."""
        return any(isinstance(part, dict) and part.get("type") in _RESULTS for part in _listed(content))

    def _add_result(self, result: dict[str, Any]) -> None:
        content = result.get("output") if result.get("content") is None else result["content"]
        call_id = result.get("tool_use_id") or result.get("call_id")
        self._add_turn({"role": "tool", "content": content, "tool_call_id": call_id})

    def _add_written_call(self, content: Any) -> None:
        """Add calls that LLaMA-Factory or ms-swift wrote as JSON, perhaps after reasoning."""
        written = _THOUGHT_THEN_CALL.fullmatch(content) if isinstance(content, str) else None
        calls = _listed(parsed(written[2]) if written else content)
        if not all(isinstance(call, dict) and ("name" in call or "function" in call) for call in calls):
            self._add_turn({"role": "assistant", "content": content})  # in the model's own syntax, so it is text
            return
        if written and written[1]:
            self._append({"role": "assistant", "content": []}, read_text(written[1]).strip(), [])
        self._add_calls(calls)

    def _add_calls(self, calls: list[Any]) -> None:
        """Add calls that were saved apart from the assistant's turn that made them."""
        if self.messages and self.messages[-1]["role"] == "assistant":
            self.messages[-1].setdefault("tool_calls", []).extend(map(self._call, calls))
        else:
            self._append({"role": "assistant", "content": []}, "", calls)

    def _append(self, message: Message, thought: str, calls: list[Any]) -> None:
        last = self.messages[-1] if self.messages else {}
        goes_on = message["role"] == last.get("role") == "assistant"
        if goes_on and not (last["content"] or "tool_calls" in last):  # reasoning, saved apart
            thought = self.messages.pop().get("reasoning", "") + thought
        if thought:
            message["reasoning"] = message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = [self._call(each) for each in calls]
        if message["role"] == "tool" and self._unanswered:
            message.setdefault("tool_call_id", self._unanswered.popleft())
        self.messages.append(message)

    def _call(self, call: Any) -> dict[str, Any]:
        call = parsed(call)
        function = None
        if isinstance(call, dict):
            function = parsed(call.get("function") or call.get("custom") or call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("a tool call lacks its name")
        given: Any = next(filter(None, map(function.get, _ARGUMENT_KEYS)), {})
        arguments = parsed(drop_nulls(given))  # a null inside a string is the model's own
        if not isinstance(arguments, dict):  # vLLM also sends an empty object in their place
            if str(given).strip() not in ("{}", ""):
                self.left_out["arguments that are not a JSON object"] = None
            arguments = {}
        self._calls += 1
        # The API gives every call an id, and Mistral's templates insist on nine characters.
        call_id = read_text(call.get("call_id") or call.get("id")) or f"call{self._calls:05}"
        self._unanswered.append(call_id)
        function = {"name": function["name"], "arguments": arguments}
        as_json(function)
        return {"id": call_id, "type": "function", "function": function}

    def _leave_out(self, kind: Any) -> None:
        name = read_text(kind)[:40]
        media = PICTURES if name in _PICTURE_TYPES else MEDIA
        self.left_out[media if _MEDIA_TYPES.search(name) else f"parts of the type {name!r}"] = None


def _is_picture(kind: str, part: dict[str, Any]) -> bool:
    """Gemini's parts have no type but their media type."""
    inline = part.get("inline_data") or part.get("inlineData")
    if isinstance(inline, dict):
        return str(inline.get("mime_type") or inline.get("mimeType")).startswith("image/")
    return kind in _PICTURE_TYPES


def _role(name: str) -> str:
    name = read_text(name).strip().lower().replace("-", "_")
    return _ROLES.get(name, name)


def _speakers(turn: dict[str, Any]) -> list[str]:
    return [key for key in turn if isinstance(key, str) and _role(key) in _SPEAKERS]


def _is_round(turn: dict[str, Any]) -> bool:
    return bool(turn.keys() & {"human", "user"} and turn.keys() & {"assistant", "gpt", "bot"})


def _is_data(content: Any, role: str) -> bool:
    """Say whether `content` is JSON for the model, such as a tool's result, and not parts."""
    parts = [_is_part(each) for each in _listed(content)]
    if role == "tool":
        return not all(parts)
    return bool(parts) and not any(parts) and (role == "assistant" or isinstance(content, dict))


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return value is None or isinstance(value, str)
    kind = value.get("type")
    if not isinstance(kind, str):
        return value.keys() == {"text"}
    return bool(_MEDIA_TYPES.search(kind) or _PART_TYPES.search(kind))


def _listed(value: Any) -> list[Any]:
    return [*value] if isinstance(value, list) else [value]
