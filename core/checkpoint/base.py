"""What a source and an export share once they are open: a folder of weight files."""

from torch import Tensor

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.checkpoint.files.documents import GENERATION_CONFIG, read_document
from bitlathe.core.checkpoint.files.stamps import Stamp
from bitlathe.core.checkpoint.files.tensors import TensorFiles
from bitlathe.core.checkpoint.pieces import Piece
from bitlathe.core.checkpoint.vision import vision_of
from bitlathe.core.network.weights import Vision, Weights


class Checkpoint(Weights):
    """A model on disk: a `Source`, an `Export` or a `GgufFile`. `open_checkpoint` tells which a path holds.

    Opening one refuses whatever its headers show to be wrong. Its tensors then go by the
    architecture's names, whatever the files call them.
    """

    def __init__(self, files: TensorFiles) -> None:
        self.files = files
        self.folder = files.folder
        self.path = files.folder  # what names it: the folder, or a GGUF's file
        self._paths = sorted({info.file for info in files.headers.values()})
        self.size_bytes = sum(path.stat().st_size for path in self._paths)

    @property
    def stamps(self) -> list[Stamp]:
        """The files' sizes and times. While they stay the same, so do the files."""
        return self.files.stamps.values

    @property
    def input_block(self) -> int:
        """How many of a linear's inputs share a scale, where a server rounds them to 8 bits unasked."""
        return 32

    def check_unchanged(self) -> None:
        """Raise SourceChanged if any file has changed since the checkpoint was opened."""
        self.files.stamps.check()

    def vision(self) -> Vision | None:
        return vision_of(self.architecture, self.folder, self.files.headers, self.files.read)

    def stop_tokens(self) -> list[int]:
        """The tokens that end an answer, besides its tokenizer's EOS."""
        path = self.folder / GENERATION_CONFIG
        generation_config = read_document(path) if path.exists() else {}
        tokens: list[object] = []
        for document in (self.architecture.config, self.architecture.document, generation_config):
            named = document.get("eos_token_id")
            tokens += named if isinstance(named, list) else [named]
        return [token for token in tokens if isinstance(token, int)]

    def is_of_family(self, source: Architecture) -> bool:
        """Whether it could have been made from a model of this type."""
        return self.architecture.model_type == source.model_type

    def take_unused_rows(self, reference: Weights) -> None:
        """Before it is compared with its original, put back what it leaves out of the vocabulary, if anything."""


def piece_view(matrix: Tensor, piece: Piece) -> Tensor:
    """Cut a piece, as a view, from its stored tensor or from its expert's entry in a stack."""
    if piece.transposed:
        matrix = matrix.T
    return matrix if piece.parts == 1 else matrix.chunk(piece.parts)[piece.part]
