"""One sequence of tokens that goes through a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image

# made-up: random tokens. first-token: one token alone, which stands for the prompts that begin with it.
SampleKind = Literal["text", "made-up", "first-token"]


class Picture(Protocol):
    """A reference to a picture, whose pixels are read only when they are needed."""

    @property
    def digest(self) -> str:
        """The same for the same content, wherever it lies."""

    def open(self) -> "Image":
        """In RGB, as a viewer shows it."""


@dataclass(frozen=True)
class Sample:
    ids: list[int]
    kind: SampleKind = "text"
    answers: Sequence[int] = ()  # the positions of the assistant's tokens, in a conversation
    pictures: tuple[Picture, ...] = ()  # in order; `ids` hold all the tokens that the processor gives for each
    picture_places: Sequence[int] = ()  # the positions of the tokens whose embeddings the tower gives

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def scored(self) -> Sequence[int]:
        """The positions of the tokens that the model is to predict."""
        first = self.picture_places[-1] + 1 if self.picture_places else 1
        return self.answers or range(first, len(self.ids))
