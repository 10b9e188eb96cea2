"""The samples that a run would draw, as text and thumbnails. No weight is read, and no processor is run."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from bitlathe.app.jobs.messages import Columns, Message, Preview, Previewed
from bitlathe.core.calibration.chat_template import Chat, TemplateFailed, apply_template
from bitlathe.core.calibration.columns import ColumnNeeded
from bitlathe.core.calibration.context import context_length, cut_to_context, too_long
from bitlathe.core.calibration.samples import draw_samples
from bitlathe.core.calibration.tokens import TEMPLATE_DAY
from bitlathe.core.checkpoint.files.locating import completed, fetch_tokenizer
from bitlathe.core.checkpoint.origin import find_origin
from bitlathe.core.checkpoint.tokenizer.of_source import source_tokenizer
from bitlathe.core.errors import Refused
from bitlathe.core.events import Phase
from bitlathe.core.planning.sample_count import needs_extended, sample_count

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SAMPLES, SAMPLES_WITH_PICTURES = 50, 20  # that are shown
TOKENS, CHARACTERS, THUMBNAILS = 4096, 16_000, 8  # of one sample


def preview(request: Preview, send: Callable[[Message], None], tell: Callable[[Phase], None]) -> None:
    origin = completed(find_origin(request.model, request.revision, request.adapter))
    sampling = request.sampling
    context, takes_pictures = sampling.seq_len, False
    with suppress(Refused):  # inspecting the model says why; its samples can still be shown
        architecture = origin.survey().architecture
        context, takes_pictures = context_length(architecture, sampling), architecture.takes_pictures
        if not needs_extended(architecture, sampling):  # only a run fetches that
            sampling = sampling.model_copy(update={"samples": sample_count(architecture, sampling)})
    sampling, shortened = cut_to_context(sampling, context)
    folder = fetch_tokenizer(origin.model, origin.fetched_at)
    tokenizer = source_tokenizer(folder, origin.adapter, sampling.trust_tokenizer_code)
    if request.scoring:
        from bitlathe.core.calibration.eval_rows import check_readable

        check_readable(sampling, len(tokenizer), takes_pictures)
        return

    def on_rows(count: int) -> None:
        tell(Phase(name="prepare", detail=f"{count:,} rows read"))

    try:
        samples = draw_samples(sampling, tokenizer, on_rows, takes_pictures)
    except ColumnNeeded as error:
        send(Columns(names=tuple(error.columns)))
        raise
    chats = samples.with_pictures[:SAMPLES_WITH_PICTURES]
    texts = [_written_out(chat, tokenizer, sampling.chat_template)[:CHARACTERS] for chat in chats]
    texts += [str(tokenizer.decode(ids[:TOKENS])) for ids in samples.ids[: SAMPLES - len(chats)]]
    send(
        Previewed(
            texts=tuple(texts),
            thumbnails=tuple(tuple(each.thumbnail() for each in chat.pictures[:THUMBNAILS]) for chat in chats),
            lengths=Counter(map(len, samples.ids)),
            picture_samples=len(samples.with_pictures),
            pictures=sum(len(chat.pictures) for chat in samples.with_pictures),
            rows_used=samples.rows_used,
            rows_left_out=samples.rows_left_out,
            columns=samples.columns,
            findings=(*shortened, *samples.findings, *too_long(samples.ids, context)),
        )
    )


def _written_out(chat: Chat, tokenizer: "PreTrainedTokenizerBase", templated: bool) -> str:
    """With one mark for each picture, where the processor will put its tokens."""
    if templated:
        with suppress(TemplateFailed):
            return apply_template(tokenizer, chat, TEMPLATE_DAY).text
    return chat.plain_text("[picture]")
