"""A row's content: text, token ids, or a conversation with all that a server sends beside it."""

from functools import cached_property
from itertools import product
from typing import Any

from bitlathe.core.calibration.answers import calls_in, first_answer, written_choices
from bitlathe.core.calibration.cells import (
    as_json,
    drop_nulls,
    is_structure,
    is_switch,
    parsed,
    read_integers,
    read_list,
    read_text,
    text_or_json,
)
from bitlathe.core.calibration.chat_template import REASONING_KEYS, Chat, Message, texts_of
from bitlathe.core.calibration.columns import CHATS, IDS, QUESTIONS, Columns, Row, plain_name
from bitlathe.core.calibration.picture_marks import MARK, count_marks, described, place_pictures
from bitlathe.core.calibration.picture_references import PictureFinder, picture_columns
from bitlathe.core.calibration.pictures.picture import Picture
from bitlathe.core.calibration.records import BadRow, Content, TokenIds
from bitlathe.core.calibration.tools import read_tool
from bitlathe.core.calibration.turns import MEDIA, PICTURES, Transcript, has_unusual_role, is_chat, is_turn
from bitlathe.core.calibration.written_turns import without_speaker, written_turns

_REPLIES = ("choices", "chosen", "preferred output", "completion", "response", "output", "result")
_ANSWERS = ("answer", "solution", "answers")  # these may also be numbers or calls
_SEVERAL_ANSWERS = ("answers", "pos", "positive")
_INSIDE_A_REPLY = ("body", "choices", "message", "output")
_SYSTEM = ("system", "system prompt", "instructions")
_MEDIA = ("videos", "video", "audios", "audio")


def read_value(value: Any, finder: PictureFinder | None = None) -> Content | None:
    """Read a row that has no columns. Returns None where it is blank."""
    if isinstance(value, int | float):
        raise BadRow("it holds neither text nor a conversation")
    return RowReader({"": value}, ("",), finder).read()


class RowReader:
    """Reads `columns` of a flattened row, and the columns that go with them.

    `used` names all that it read. With no `finder`, pictures are left out.
    """

    def __init__(self, row: Row, columns: Columns, finder: PictureFinder | None = None) -> None:
        self._finder = finder
        self.row = row
        self.columns = columns
        self.used = list(columns)
        self._left_out: list[str] = []
        self._prefix, dot, name = columns[0].rpartition(".")
        self._prefix += dot
        self._name = plain_name(name)

    def read(self) -> Content | None:
        """Returns None where the row is blank."""
        value = self.row[self.columns[0]]
        if self._name.endswith(" ids") or isinstance(value, list):
            if ids := read_integers(value):
                return self._token_ids(ids)
            if self._name in IDS and read_text(value).strip("[] "):
                raise BadRow("its token ids are not a whole list of whole numbers")
        turns = parsed(value)
        is_expected = self._name in CHATS or isinstance(value, list)
        if is_chat(turns) and (is_expected or not has_unusual_role(turns)):
            return self._chat(turns)
        if passage := _first_conversation(turns):  # a reranker's passages, with the query beside them
            query = parsed(self._beside("messages"))
            return self._chat([*query, *passage] if is_chat(query) else passage)
        if isinstance(value, list) and _turns_in(value):  # the `choices` of a batch's results
            return self._chat(_turns_in(value))
        if self._name in CHATS and is_structure(turns) and "{" in turns:
            raise BadRow("its conversation is not whole JSON")
        if self._name in CHATS and turns == []:
            return None
        if len(self.columns) > 1 or (self._name == "input" and self._has("model")):
            extras = [self._beside(name) for name in ("input", "context") if name != self._name]
            texts = [read_text(value), *map(text_or_json, extras), self._choices()]
            return self._chat([{"role": "user", "content": "\n\n".join(filter(None, texts))}])
        return self._text(read_text(value))

    def _text(self, text: str) -> Content | None:
        if self._name == "prompt" and self._has("model"):  # the completions API uses no template
            text += Chat(Transcript(self._reply()).messages).plain_text()
        elif self._name in CHATS and text.strip():
            if turns := written_turns(text):
                return self._chat(turns)
            text = f"{self._system_prompt()}\n\n{text}".removeprefix("\n\n")
        elif self._name in QUESTIONS and (choices := self._choices()):
            text += f"\n\n{choices}"
        if pictures := self._pictures(are_expected=MARK in text):
            if MARK in text or (self._name in QUESTIONS and text.strip()):
                messages = [{"role": "user", "content": [text]}]
                place_pictures(messages, pictures)
                return Chat(messages)
            return described(pictures, text)
        return text if text.strip() else None

    def _pictures(self, are_expected: bool) -> list[Picture]:
        """Return those of the row's columns."""
        if self._finder is None:
            return []
        found = picture_columns(self.row, are_expected)
        self.used += found
        return [self._finder.find(each) for references in found.values() for each in references]

    def _choices(self) -> str:
        """Return a question's choices, from one column or from a column for each."""
        answer = self.row[self.columns[-1]]
        for name in ("choices", "options"):
            if text := written_choices(self._peek(name), answer):
                self._beside(name)
                return text
        for prefix in ("", "option ", "choice "):
            if self._has(f"{prefix}a") and self._has(f"{prefix}b"):
                choices = {letter: self._beside(prefix + letter) for letter in "ABCDEFGHIJ"}
                return written_choices(choices)
        return ""

    def _token_ids(self, ids: list[int]) -> TokenIds | None:
        if len(self.columns) > 1:
            ids = ids + (read_integers(self.row[self.columns[1]]) or [])
        elif mask := read_integers(self._beside("attention mask")):
            if len(mask) != len(ids):
                raise BadRow(f"it has {len(ids)} token ids and an attention mask of {len(mask)}")
            ids = [token for token, seen in zip(ids, mask, strict=True) if seen]
        return TokenIds(ids) if ids else None

    def _chat(self, asked: list[Any]) -> Chat | None:
        transcript = Transcript([*self._history(), *asked], self._finder)
        is_answered = transcript.messages and transcript.messages[-1]["role"] == "assistant"
        if len(self.columns) > 1 or not is_answered:
            reply = self._reply()
            if any(message["role"] == "user" for message in Transcript(reply[:2]).messages):
                transcript = Transcript([], self._finder)  # TRL's `chosen` may begin with the prompt again
            for turn in reply or _first_conversation(parsed(self._beside("positive messages"))):
                transcript.add(turn)
        messages = transcript.messages
        if all(map(_is_blank, messages)):
            return None
        self._add_system_prompt(messages)
        if self._finder:
            marks = count_marks(messages)
            if marks or not Chat(messages).pictures:  # else the column repeats what the parts hold
                place_pictures(messages, self._pictures(are_expected=bool(marks)))
        elif self._has("images") or self._has("image"):
            self._left_out.append(PICTURES)
        if any(self._has(name) for name in _MEDIA):
            self._left_out.append(MEDIA)
        tools = self._tools()
        left_out = tuple(dict.fromkeys([*transcript.left_out, *self._left_out]))
        return Chat(messages, tools, self._documents(), self._options(), left_out)

    def _system_prompt(self) -> str:
        prompts = Transcript([{"role": "system", "content": self._beside(*_SYSTEM)}]).messages
        return without_speaker("".join(text for prompt in prompts for text in prompt["content"]))

    def _add_system_prompt(self, messages: list[Message]) -> None:
        """A prompt among the turns wins over the one in a column, as it does in LLaMA-Factory."""
        text = self._system_prompt()
        if not text:
            return
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": [text]})
        elif not messages[0]["content"]:
            messages[0]["content"] = [text]
        elif text.strip() not in "".join(texts_of(messages[0])):
            self._left_out.append("a second system prompt, in a column")

    def _tools(self) -> list[dict[str, Any]]:
        declared = read_list(drop_nulls(self._beside("tools", "functions")))
        tools = [read_tool(each) for each in declared]
        if None in tools:
            self._left_out.append("tools that are not declared as JSON functions")
        return list(filter(None, tools))

    def _history(self) -> list[Any]:
        history = parsed(self._beside("history"))
        if is_chat(history):
            return list(history)
        if not isinstance(history, list):
            return [{"role": "user", "content": history}] if read_text(history).strip() else []
        if len(history) % 2 == 0 and all(isinstance(each, str) for each in history):
            history = list(zip(history[::2], history[1::2], strict=True))
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            self._left_out.append("a history that is not questions with their answers")
            return []
        return [{"user": question, "assistant": answer} for question, answer in history]

    def _reply(self) -> list[Any]:
        """Return the turns of the answer.

        A log keeps it beside the request, and so above the request's columns.
        """
        if len(self.columns) > 1:
            second = self.columns[1]
            return self._answer(self.row[second], plain_name(second.rpartition(".")[2]))
        steps = self._prefix.split(".")
        for depth, name in product(reversed(range(len(steps))), _REPLIES):
            if column := self._filled.get(plain_name(".".join([*steps[:depth], name]))):
                value = self.row[column]
                # A `result` that is plain text may be an error or a score.
                if _turns_in(value) or (isinstance(parsed(value), str) and name != "result"):
                    self.used.append(column)
                    return self._answer(value, name)
        for name in _ANSWERS:
            if self._has(name):
                return self._answer(self._beside(name), name)
        return []

    def _answer(self, value: Any, name: str) -> list[Any]:
        if turns := _turns_in(value):
            return turns
        answer = {"role": "assistant", "content": value, "reasoning": self._thought()}
        calls = calls_in(value) if self._has("tools") or self._has("functions") else []
        if calls:
            return [answer | {"content": None, "tool_calls": calls}]
        if name in _SEVERAL_ANSWERS:
            return [answer | {"content": first_answer(value)}]
        return [answer]

    def _thought(self) -> str | None:
        for name in REASONING_KEYS:
            thought = self._peek(name)
            if isinstance(thought, str) and not is_switch(thought):
                self._beside(name)
                return thought
        return None

    def _documents(self) -> list[dict[str, Any]]:
        documents = parsed(drop_nulls(self._beside("documents")))
        if not isinstance(documents, list):
            return []
        as_json(documents)
        return [each if isinstance(each, dict) else {"text": each} for each in documents]

    def _options(self) -> dict[str, Any]:
        given = parsed(drop_nulls(self._beside("chat template kwargs")))
        options = {}
        if isinstance(given, dict):
            options = {str(name): value for name, value in given.items()}
        if effort := self._beside("reasoning effort"):
            options["reasoning_effort"] = effort
        as_json(options)
        return options

    @cached_property
    def _filled(self) -> dict[str, str]:
        """The other columns that are not empty, by their plain names."""
        names = (name for name, value in self.row.items() if value not in (None, "", [], "[]"))
        return {plain_name(name): name for name in names if name not in self.columns}

    def _has(self, name: str) -> bool:
        return plain_name(self._prefix + name) in self._filled

    def _peek(self, name: str) -> Any:
        """Return what `_beside` would, without counting the column as read."""
        column = self._filled.get(plain_name(self._prefix + name))
        return self.row[column] if column else None

    def _beside(self, *names: str) -> Any:
        """Return the first filled cell of these columns, beside the one that is being read."""
        for name in names:
            if column := self._filled.get(plain_name(self._prefix + name)):
                self.used.append(column)
                return self.row[column]
        return None


def _is_blank(message: Message) -> bool:
    is_filled = any(not isinstance(part, str) or part.strip() for part in message["content"])
    return not is_filled and message.keys().isdisjoint(("tool_calls", "reasoning"))


def _first_conversation(value: Any) -> list[Any]:
    """Return the first of a list of conversations; no turns for any other value."""
    first = value[0] if isinstance(value, list) and value else None
    return first if isinstance(first, list) and is_chat(first) else []


def _turns_in(value: Any, depth: int = 4) -> list[Any]:
    """Return the turns, if any, in a message, a list of them or an API's response."""
    value = parsed(value)
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict) or not depth or has_unusual_role(first):
        return []
    if is_turn(first) and first.keys() & {"content", "value", "tool_calls", "parts"}:
        return value if isinstance(value, list) else [value]
    if is_chat(value) and not is_turn(first):
        return list(value)
    if "text" in first and first.keys() & {"finish_reason", "index"}:  # a choice of the completions API
        return [{"role": "assistant", "content": first["text"]}]
    for key in _INSIDE_A_REPLY:
        if turns := _turns_in(first.get(key), depth - 1):
            return turns
    return []
