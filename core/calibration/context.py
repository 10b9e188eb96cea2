"""The length of samples against a model's context, for a run and for the window's preview alike."""

from collections.abc import Iterable
from typing import TypeVar

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.calibration.held_out import CHAT_LENGTH
from bitlathe.core.events import Finding
from bitlathe.core.settings import Sampling

S = TypeVar("S", bound=Sampling)


def context_length(model: Architecture, sampling: Sampling) -> int:
    """A model that states no limit is taken to fit any sample."""
    return model.config.size("max_position_embeddings", max(sampling.seq_len, CHAT_LENGTH))


def cut_to_context(sampling: S, context: int) -> tuple[S, list[Finding]]:
    """Shorten the default length of samples. A length that the user chose stays."""
    # Project files and workers spell out every setting, so the default is known by its value.
    is_default = sampling.seq_len == Sampling.model_fields["seq_len"].default
    if sampling.seq_len <= context or not is_default:
        return sampling, []
    message = f"Samples are cut to the {context} tokens that this model was made for."
    finding = Finding(code="samples-shortened", severity="info", message=message, setting="seq_len")
    return sampling.model_copy(update={"seq_len": max(context, 2)}), [finding]


def too_long(samples: Iterable[list[int]], context: int) -> list[Finding]:
    length = max(map(len, samples), default=0)
    if length <= context:
        return []
    finding = Finding(
        code="samples-too-long",
        severity="error",
        message=f"Samples of {length} tokens are longer than the {context} that this model was made for.",
        advice=f"Use a sequence length of at most {context}.",
        setting="seq_len",
    )
    return [finding]
