"""Answering a prompt with an export, run from its packed weights, or with an unquantized model."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from bitlathe.core.architecture.heads import KINDS
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.calibration.chat_template import Chat, TemplateFailed, apply_template
from bitlathe.core.calibration.picture_samples import Unshowable
from bitlathe.core.calibration.pictures.picture import Picture
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.checkpoint.base import Checkpoint
from bitlathe.core.checkpoint.files.locating import completed
from bitlathe.core.checkpoint.opening import open_model
from bitlathe.core.checkpoint.tokenizer.of_source import source_tokenizer
from bitlathe.core.errors import Refused, RunFailed
from bitlathe.core.evaluation.generation_model import Decoder
from bitlathe.core.evaluation.seeing import own_sampler
from bitlathe.core.events import Finding
from bitlathe.core.network.sample import Sample
from bitlathe.core.system.devices import choose_device, fallback_findings, warm_up
from bitlathe.core.system.kernel_checks import SERVING, Fallbacks
from bitlathe.core.system.text import find_damage
from bitlathe.kernels.memory import out_of_memory

Content = str | Sequence[str | Picture | Mapping[str, Any]]  # a text, or parts as in OpenAI's chat API


def generate(
    model: str | Path,
    prompt: Content,
    max_tokens: int = 128,
    *,
    history: Sequence[tuple[str, Content]] = (),
    chat_template: bool = True,
    device: str = "auto",
    trust_tokenizer_code: bool = False,
    revision: str | None = None,
    adapter: str | None = None,
    on_finding: Callable[[Finding], object] = lambda finding: warnings.warn(str(finding), stacklevel=1),
) -> Iterator[str]:
    """Yield the greedy answer, in pieces as they are made. `model` is a folder, a GGUF or a Hub id.

    `history` has the role and the content of each turn before the prompt, a system prompt first.
    """
    turns = [*history, ("user", prompt)]
    chat = Chat([{"role": role, "content": _parts(content)} for role, content in turns])
    asked = Chat(chat.messages[-1:])
    if not (asked.plain_text().strip() or asked.pictures) or find_damage(asked.plain_text()) is not None:
        raise Refused("The prompt is empty, or holds bytes that are not text. Type a question or a text to continue.")
    for picture in chat.pictures:
        picture.check()
    chosen = choose_device(device)
    for finding in fallback_findings(device):
        on_finding(finding)
    warm_up(chosen)
    weights, merged = completed(open_model(str(model), revision, adapter))
    if (task := weights.architecture.task) != "generate":
        raise Refused(
            f"{weights.path} is {KINDS[task]}, which does not write text. "
            "To compare its outputs with the original's, use `bitlathe eval`."
        )
    tokenizer = source_tokenizer(weights.path, merged, trust_tokenizer_code)
    is_chat = chat_template and bool(tokenizer.chat_template)
    if chat.pictures:
        sample = _with_pictures(weights, Encoder(tokenizer, RowCounts(), is_chat), chat, chosen)
    else:
        sample = Sample(_chat_ids(tokenizer, chat) if is_chat else _plain_ids(tokenizer, chat))
    ids, count = sample.ids, min(max_tokens, _room(weights.architecture, sample))
    stops = {tokenizer.eos_token_id, *weights.stop_tokens()}
    try:
        # The tables are stored in bfloat16, and the 4-bit CPU kernel takes it.
        answer = greedy_tokens(Decoder(weights, chosen, torch.bfloat16, sample.shown), ids, stops)
        yield from stream_text(tokenizer, islice(answer, count), [] if is_chat else ids)
        for finding in Fallbacks(SERVING).new(chosen):
            on_finding(finding)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise RunFailed(
            f"{model} does not fit in the memory of {chosen}. Free some, or choose another --device."
        ) from None


def greedy_tokens(decoder: Decoder, ids: list[int], stops: set[int]) -> Iterator[int]:
    cache = decoder.new_cache()
    while True:
        best, token = decoder.next_logits(ids, cache).max(0)
        if not best.isfinite():
            raise RunFailed("The model gives NaN or infinite logits. Its weights are damaged; do not serve it.")
        ids = [int(token)]
        if ids[0] in stops:
            return
        yield ids[0]


def stream_text(tokenizer: PreTrainedTokenizerBase, tokens: Iterable[int], before: list[int]) -> Iterator[str]:
    """Yield the text of `tokens`, piece by piece.

    All is decoded each time: a character can span tokens, and a space depends on what is `before`.
    """

    def decoded() -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    ids = before[-8:]
    shown = len(decoded())
    for token in tokens:
        ids.append(token)
        if piece := decoded().rstrip("\ufffd")[shown:]:
            shown += len(piece)
            yield piece
    if rest := decoded()[shown:]:
        yield rest


def _parts(content: Content) -> list[str | Picture]:
    parts: list[str | Picture] = []
    for part in [content] if isinstance(content, str) else content:
        match part:
            case str() | Picture():
                parts.append(part)
            case {"type": "text", "text": str(text)}:
                parts.append(text)
            case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:"):
                parts.append(Picture.from_data_url(url))
            case _:
                raise Refused("A part of the prompt is neither a text nor a picture in a data URL. Leave it out.")
    return parts


def _with_pictures(weights: Checkpoint, encoder: Encoder, chat: Chat, device: torch.device) -> Sample:
    sampler = own_sampler(weights, encoder, device)
    try:
        return sampler.prompt(chat, chat.pictures)
    except Unshowable as reason:
        raise Refused(f"The prompt cannot be sent: {reason}.") from None


def _plain_ids(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> list[int]:
    """A model with no chat template continues a text, and its answers are part of that text."""
    text = "".join("\n".join(each["content"]) + "\n\n" * (each["role"] == "system") for each in chat.messages)
    return list(tokenizer(text, verbose=False)["input_ids"])


def _chat_ids(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> list[int]:
    try:
        text, lost = apply_template(tokenizer, chat)
    except TemplateFailed as failure:
        raise Refused(f"The prompt cannot be sent: {failure}. Try --no-chat-template.") from None
    if lost:
        raise Refused("The model's chat template drops the prompt. Try --no-chat-template.")
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _room(architecture: Architecture, sample: Sample) -> int:
    """Return how many tokens the model can add."""
    ids = sample.ids
    if not ids or max(sample.text_ids, default=0) >= architecture.config.size("vocab_size"):
        raise Refused("The tokenizer does not fit the model's vocabulary. Copy the base model's tokenizer beside it.")
    limit = architecture.config.size("max_position_embeddings", 1 << 20)
    if len(ids) >= limit:
        raise Refused(f"The prompt has {len(ids)} tokens, and the model's limit is {limit}. Shorten it.")
    return limit - len(ids)
