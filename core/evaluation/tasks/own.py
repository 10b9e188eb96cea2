"""The user's questions as a task: for a language model, or for a classifier."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from bitlathe.core.calibration.chat_template import Chat, TemplateFailed, apply_template, texts_of
from bitlathe.core.calibration.eval_rows import EvalRows, UnjudgedRows
from bitlathe.core.calibration.picture_samples import MOST_PICTURE_TOKENS, PictureSampler, Unshowable
from bitlathe.core.calibration.questions import Question, Unjudgeable
from bitlathe.core.calibration.tokens import TEMPLATE_DAY, Encoder
from bitlathe.core.evaluation.tasks.calls import comparable, read_calls
from bitlathe.core.evaluation.tasks.matching import first_label, gives_answer, words
from bitlathe.core.evaluation.tasks.numbers import answers_in, is_number
from bitlathe.core.evaluation.tasks.task import Continuation, Ids, Marked, Prompt, Replies, Spelling, Task, continuation
from bitlathe.core.events import TaskKind
from bitlathe.core.network.sample import Shown

# The most tokens that a model may write.
ANSWER_TOKENS: dict[TaskKind, int] = {"short-answer": 64, "label": 32, "number": 256, "tool-call": 256}
REASONING_TOKENS = 1024  # more, where the chat template provides for reasoning
LONGEST_ROW = 8192  # tokens
_REASONS = re.compile(r"<think>|<\|channel\|>")
_END_OF_REASONING = re.compile(r"</think>|assistantfinal")  # the second is gpt-oss's, without its special tokens


class _Asked(NamedTuple):
    question: Question
    prompt: Prompt | None = None
    choices: Sequence[Continuation] = ()
    opens_reasoning: bool = False  # the template has begun it


class OwnTask(Task):
    def __init__(
        self,
        source: str,
        rows: EvalRows,
        encoder: Encoder,
        spelling: Spelling,
        context: int,
        sampler: PictureSampler | None = None,
    ) -> None:
        """With a `sampler`, all the questions have pictures."""
        self.source, self.spelling, self.kind = source, spelling, _commonest_kind(rows.questions)
        self._sampler, self.pictures = sampler, sampler is not None
        self.unjudged = rows.unjudged + UnjudgedRows()
        self._encoder, self._context = encoder, context
        self._templated = encoder.chat_template and bool(encoder.tokenizer.chat_template)
        self._asked: list[_Asked] = []
        for question in rows.questions:
            try:
                self._asked.append(self._ask(question))
            except (Unjudgeable, Unshowable) as reason:
                self.unjudged.add(question.place, str(reason))
        self.prompts = [*dict.fromkeys(each.prompt for each in self._asked if each.prompt)]
        self.continuations = [*dict.fromkeys(choice for each in self._asked for choice in each.choices)]

    def mark(self, replies: Replies) -> list[Marked | str]:
        marks: list[Marked | str] = []
        for question, prompt, choices, opens_reasoning in self._asked:
            if prompt:
                text = replies.texts[prompt]
                marks.append(question.place if text is None else _mark_text(question, text, opens_reasoning))
                continue
            totals = [replies.likelihoods[each].total for each in choices]
            if any(map(math.isnan, totals)):
                marks.append(question.place)
            else:
                marks.append(_mark_choice(question, question.choices[totals.index(max(totals))]))
        return marks

    def _ask(self, question: Question) -> _Asked:
        text, encode, shown = self._encoding(_with_labels(question) if question.kind == "label" else question.chat)
        if question.choices:
            gap = "" if self._templated or text[-1:].isspace() else " "
            choices = [continuation(encode, text, gap + choice)._replace(shown=shown) for choice in question.choices]
            self._room(max(len(each.ids) for each in choices))
            if not all(0 < each.start < len(each.ids) for each in choices):
                raise Unjudgeable("one of its choices adds no token to the question")
            return _Asked(question, choices=choices)
        ids = tuple(encode(text))
        limit, until = ANSWER_TOKENS[question.kind], []
        if question.calls:
            limit += len(self._encoder.encode(_expected(question)))
        if not self._templated:  # the model would go on to questions of its own
            until = ["\n\n" if question.kind in ("number", "tool-call") else "\n"]
        elif _REASONS.search(str(self._encoder.tokenizer.chat_template)):
            limit += REASONING_TOKENS
        prompt = Prompt(ids, min(limit, self._room(len(ids))), tuple(until), strips=True, shown=shown)
        return _Asked(question, prompt, opens_reasoning=text.rstrip().endswith("<think>"))

    def _encoding(self, chat: Chat) -> tuple[str, Callable[[str], list[int]], Shown | None]:
        """The question's text, what encodes it with any ending, and its pictures."""
        if self._sampler is None:
            return self._text(chat), self._encode, None
        sampler = self._sampler
        _check_length(len(self._text(chat)) // 64, LONGEST_ROW)
        text = sampler.text(chat)
        expansion = sampler.expand(text, chat.pictures, MOST_PICTURE_TOKENS)
        return text, lambda whole: expansion.of(sampler.plain_ids(whole)), expansion.shown

    def _text(self, chat: Chat) -> str:
        if not self._templated:
            return chat.plain_text()
        try:
            text, lost = apply_template(self._encoder.tokenizer, chat, TEMPLATE_DAY)
        except TemplateFailed as failure:
            raise Unjudgeable(str(failure)) from None
        if needed := [kind for kind in lost if kind != "reasoning"]:  # a server drops earlier reasoning too
            raise Unjudgeable(f"the model's chat template drops its {needed[0]}")
        return text

    def _encode(self, text: str) -> list[int]:
        """A template writes any BOS itself."""
        _check_length(len(text) // 64, LONGEST_ROW)  # spares encoding a book
        ids, start = self._encoder.encode(text), self._encoder.start
        return ids if self._templated or ids[: len(start)] == start else start + ids

    def _room(self, tokens: int) -> int:
        _check_length(tokens, min(self._context - 1, LONGEST_ROW))
        return self._context - tokens


class ClassifierTask(Task):
    """A row's label is the name or the number of one of the model's outputs."""

    def __init__(
        self, source: str, rows: EvalRows, encoder: Encoder, spelling: Spelling, context: int, names: Sequence[str]
    ) -> None:
        self.source, self.spelling, self.kind = source, spelling, "label"
        self.unjudged = rows.unjudged + UnjudgedRows()
        self._names = names
        self._asked: list[tuple[Question, Ids]] = []
        known: Mapping[str, str] = {str(number): name for number, name in enumerate(names)}
        known = {**known, **{name.casefold(): name for name in names}}
        for question in rows.questions:
            ids = tuple(encoder.tokenizer(question.chat.plain_text(), verbose=False)["input_ids"])
            try:
                _check_length(len(ids), min(context, LONGEST_ROW))
                if not (name := known.get("".join(question.answers[:1]).casefold())):
                    raise Unjudgeable("its answer is none of the model's labels")
                self._asked.append((replace(question, answers=(name,)), ids))
            except Unjudgeable as reason:
                self.unjudged.add(question.place, str(reason))
        self.passages = [*dict.fromkeys(ids for _, ids in self._asked)]

    def mark(self, replies: Replies) -> list[Marked | str]:
        marks: list[Marked | str] = []
        for question, ids in self._asked:
            top = replies.classes[ids]
            marks.append(question.place if top is None else _mark_choice(question, self._names[top]))
        return marks


def _check_length(tokens: int, most: int) -> None:
    if tokens > most:
        raise Unjudgeable(f"it is longer than {most:,} tokens")


def _commonest_kind(questions: Sequence[Question]) -> TaskKind:
    kinds = Counter(question.kind for question in questions)
    return kinds.most_common(1)[0][0] if kinds else "short-answer"


def _with_labels(question: Question) -> Chat:
    if len(question.labels) < 2:
        raise Unjudgeable("all rows have the same label")
    if not any(character.isalpha() for label in question.labels for character in label):
        raise Unjudgeable("its label is a number, which names nothing to a language model; add a column label_text")
    *earlier, last = question.chat.messages
    text = "\n".join(texts_of(last)) + f"\n\nAnswer with one of these labels: {', '.join(question.labels)}.\nLabel:"
    return replace(question.chat, messages=[*earlier, last | {"content": [*Chat([last]).pictures, text]}])


def _asked_text(question: Question) -> str:
    return "\n".join(texts_of(question.chat.messages[-1]))


def _expected(question: Question) -> str:
    if question.calls:
        return "\n".join(json.dumps(call, ensure_ascii=False) for call in question.calls)
    return " or ".join(question.answers[:3])


def _mark_choice(question: Question, chosen: str) -> Marked:
    return Marked(
        question.place, _asked_text(question), _expected(question), chosen, chosen, chosen in question.answers
    )


def _mark_text(question: Question, text: str, opens_reasoning: bool) -> Marked:
    *reasoning, answer = _END_OF_REASONING.split(text)
    asked, expected = _asked_text(question), _expected(question)
    if not reasoning and (opens_reasoning or "<think>" in answer):
        return Marked(question.place, asked, expected, text, text, right=False, finished=False)
    right, meaning = _judge(question, answer, asked)
    # Two right answers say the same, however they word it.
    return Marked(question.place, asked, expected, answer.strip(), True if right else [meaning], right)


def _judge(question: Question, answer: str, asked: str) -> tuple[bool, object]:
    """Return whether the answer is right, and what it says."""
    if question.kind == "tool-call":
        names = {tool["function"]["name"] for tool in question.chat.tools} | {call["name"] for call in question.calls}
        calls = comparable(read_calls(answer, names))
        return calls == comparable([(call["name"], call["arguments"]) for call in question.calls]), calls or answer
    if question.kind == "number":
        numbers = answers_in(answer, asked)
        right = any(is_number(number, expected) for number in numbers for expected in question.answers)
        return right, numbers[-1:] or words(answer)
    if question.kind == "label":
        label = first_label(answer, question.labels)
        return label in question.answers, label or words(answer)
    return any(gives_answer(answer, expected, asked) for expected in question.answers), words(answer)
