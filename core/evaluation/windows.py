"""The text that an export is scored on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.calibration.samples import scoring_samples
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding, TextKind
from bitlathe.core.network.sample import Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SCORING_WINDOWS = 16
SCORING_LENGTH = 512
TEXT_WINDOWS = 32  # of a text that the user names


@dataclass(frozen=True)
class ScoringText:
    kind: TextKind
    samples: Sequence[Sample]  # longest first
    source: str = ""  # of `--eval-data`
    decides: bool = True  # False: its right answers speak for it in the verdict
    stops: frozenset[int] = frozenset()  # the tokens that end an answer, for rows with pictures that lack one

    @property
    def pictures(self) -> bool:
        """A text's samples all have pictures, or none has."""
        return any(sample.shown for sample in self.samples)

    @staticmethod
    def of(kind: TextKind, samples: Iterable[Sample], source: str = "", decides: bool = True) -> "ScoringText":
        return ScoringText(kind, sorted(samples, key=len, reverse=True), source, decides)


def scoring_windows(
    text: Path | None,
    tokenizer: "PreTrainedTokenizerBase",
    model: Architecture,
    encoding: str | None = None,
    on_guess: Callable[[Finding], None] = lambda _: None,
) -> ScoringText:
    """Return what an export is scored on, at the end of a run and afterwards alike."""
    length = min(SCORING_LENGTH, model.config.size("max_position_embeddings", SCORING_LENGTH))
    count = TEXT_WINDOWS if text else SCORING_WINDOWS
    windows = scoring_samples(text, tokenizer, count, length, encoding, on_guess)
    return ScoringText.of("eval-data" if text else "general", map(Sample, windows))


def check_vocabulary(architecture: Architecture, samples: Sequence[Sample]) -> None:
    highest = max((max(sample.text_ids, default=0) for sample in samples), default=0)
    size = architecture.config.size("vocab_size")
    if highest >= size:
        raise Refused(
            f"The tokenizer gives token {highest}, but the model knows only {size}. "
            "Use the tokenizer files that belong to this model."
        )
