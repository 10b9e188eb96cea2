"""Text that takes no part in calibration.

A little measures each layer's error, and the user's own rows score the export.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from bitlathe.core.calibration.chat_template import Chat
from bitlathe.core.calibration.records import Content, TokenIds
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.starter import starter_samples
from bitlathe.core.calibration.tokens import Encoder, shared_length
from bitlathe.core.network.sample import Sample

HELD_OUT_TOKENS = 1024
HELD_OUT_LENGTH = 256
HELD_OUT_SAMPLES = 16
CHAT_LENGTH = 2048  # the most tokens that are run of one conversation
TEXT_LENGTH = 512  # and of any other row
FEWEST_ROWS = 8  # however long they are: a margin needs several
_STAND_IN = {"role": "assistant", "content": ["\ue000"]}  # no real answer begins or ends so


def row_samples(contents: Iterable[Content], encoder: Encoder, longest: int, tokens: int) -> list[Sample]:
    """Return a sample of at most `longest` tokens for each row, up to about `tokens` in all."""
    return enough_to_score((_row(content, encoder, longest) for content in contents), tokens)


def enough_to_score(samples: Iterable[Sample], tokens: int) -> list[Sample]:
    """Return the first that have something to score, up to about `tokens` in all. No later one is taken."""
    found = []
    for sample in samples:
        if sample.scored:
            found.append(sample)
            tokens -= len(sample)
        if tokens <= 0 and len(found) >= FEWEST_ROWS:
            break
    return found


def held_out_samples(rows: Sequence[Sample], encoder: Encoder, seq_len: int) -> list[Sample]:
    """Return a few samples, longest first, from `rows` or else from the starter text."""
    length = min(HELD_OUT_LENGTH, seq_len)
    bos = len(encoder.start)
    # A row's end is taken, since rows often begin alike, with one system prompt.
    ends = [row.ids[:bos] + row.ids[bos:][bos - length :] for row in rows]
    candidates = ends or starter_samples("scoring", encoder, length, None)
    samples: list[Sample] = []
    for ids in candidates[:HELD_OUT_SAMPLES]:
        if sum(map(len, samples)) + len(ids) <= HELD_OUT_TOKENS:
            samples.append(Sample(ids))
    return sorted(samples, key=len, reverse=True)


def _row(content: Content, encoder: Encoder, longest: int) -> Sample:
    if isinstance(content, Chat):
        return _conversation(content, encoder, min(CHAT_LENGTH, longest))
    length = min(TEXT_LENGTH, longest)
    if isinstance(content, TokenIds):
        return Sample(content.ids[:length])
    ids = encoder.stream([content if isinstance(content, str) else content.text], length)
    return Sample(next(encoder.samples(ids, length), []))


def _conversation(chat: Chat, encoder: Encoder, length: int) -> Sample:
    ids = _encoded(chat, encoder)
    answers: list[int] = []
    # It has counts of its own, since the stand-ins' faults are not the user's.
    trial_encoder = Encoder(encoder.tokenizer, RowCounts(), encoder.chat_template)
    for span in answer_spans(chat, ids, trial_encoder):
        answers += span
        if answers and answers[-1] - answers[0] >= length:
            break
    # A long prompt loses its middle, so that a quarter of the row is left for answers.
    excess = min(answers[0] - 3 * length // 4, len(ids) - length) if answers else 0
    if excess > 0:
        middle = (answers[0] - excess) // 2
        ids = ids[:middle] + ids[middle + excess :]
        answers = [place - excess for place in answers]
    return Sample(ids[:length], answers=sorted({place for place in answers if 0 < place < length}))


def answer_spans(chat: Chat, ids: list[int], encoder: Encoder) -> Iterator[range]:
    """Yield each answer's positions.

    Few templates mark them, so they are found as what changes when a stand-in takes its place.
    """
    for turn, message in enumerate(chat.messages):
        if message["role"] == "assistant":
            messages = [*chat.messages[:turn], _STAND_IN, *chat.messages[turn + 1 :]]
            other = _encoded(replace(chat, messages=messages), encoder)
            start = shared_length(ids, other)
            stop = len(ids) - shared_length(reversed(ids[start:]), reversed(other[start:]))
            if 0 < start < stop:  # else the template drops this turn, or refuses the stand-in
                yield range(start, min(stop + 1, len(ids)))  # with the token that ends the turn


def _encoded(chat: Chat, encoder: Encoder) -> list[int]:
    ids = encoder.encode(encoder.render(chat))
    return ids if ids[: len(encoder.start)] == encoder.start else encoder.start + ids
