"""One sequence of tokens that goes through a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image

# general: the starter text that a refit adds to the user's. made-up: random tokens.
# first-token: one token alone, which stands for the prompts that begin with it.
SampleKind = Literal["text", "general", "made-up", "first-token"]


class Picture(Protocol):
    """A reference to a picture, whose pixels are read only when they are needed."""

    @property
    def digest(self) -> str:
        """The same for the same content, wherever it lies."""

    def open(self) -> "Image":
        """In RGB, as a viewer shows it."""


class FeatureSource(Protocol):
    """What a sample needs of vision_encoder.VisionEncoder, which imports torch."""

    document: dict[str, Any]  # the whole model's config.json

    def features(self, shown: "Shown") -> dict[str, Any]: ...

    def unload(self) -> None: ...


@dataclass(frozen=True)
class Shown:
    """The beginning of a sample, up to the end of its last picture. Any text may follow."""

    digests: tuple[str, ...]  # of the pictures
    ids: tuple[int, ...] = field(repr=False)  # with all the tokens that the processor gives for each picture
    places: tuple[int, ...] = field(repr=False)  # the positions whose embeddings the tower gives
    types: tuple[int, ...] = field(repr=False)  # the processor's token types, if it gives any
    pictures: tuple[Picture, ...] = field(compare=False, repr=False)
    encoder: FeatureSource = field(compare=False, repr=False)


@dataclass(frozen=True)
class Sample:
    ids: list[int]
    kind: SampleKind = "text"
    answers: Sequence[int] = ()  # the positions of the assistant's tokens, in a conversation
    shown: Shown | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def scored(self) -> Sequence[int]:
        """The positions of the tokens that the model is to predict."""
        return self.answers or range(len(self.shown.ids) if self.shown else 1, len(self.ids))

    @property
    def is_measured(self) -> bool:
        """Whether it takes the backward pass, which is to tell what errors cost on the run's own text.

        A lone token's gradient says nothing of what it costs the tokens after it.
        """
        return self.kind not in ("general", "first-token")

    @property
    def picture_places(self) -> list[int]:
        return [place for place in self.shown.places if place < len(self.ids)] if self.shown else []

    @property
    def text_ids(self) -> list[int]:
        """Those that the model looks up in its embedding."""
        places = set(self.picture_places)
        return [token for place, token in enumerate(self.ids) if place not in places] if places else self.ids

    def cut(self, length: int) -> "Sample":
        """Its first tokens."""
        return replace(self, ids=self.ids[:length], answers=[place for place in self.answers if place < length])


def longest_first(samples: Iterable[Sample]) -> list[Sample]:
    """The order in which states are stored. Samples of one length keep theirs."""
    return sorted(samples, key=len, reverse=True)


def run_tower(shown: Sequence[Shown]) -> dict[str, Any] | None:
    """Run it now, so that it is not in memory beside a whole language model. Gives the `vision_document`."""
    for each in shown:
        each.encoder.features(each)
    for encoder in {each.encoder for each in shown}:
        encoder.unload()
    return shown[0].encoder.document if shown else None


def vision_document(samples: Iterable[Sample]) -> dict[str, Any] | None:
    """The config.json of the model whose processor prepared these samples' pictures, if they have any."""
    return next((sample.shown.encoder.document for sample in samples if sample.shown), None)
