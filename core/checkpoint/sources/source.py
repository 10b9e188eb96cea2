"""A source model's weights, checked against its config and presented under the export's names."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from bitlathe.core.checkpoint.adapters.adapter import Adapter
from bitlathe.core.checkpoint.adapters.merging import Merger
from bitlathe.core.checkpoint.base import Checkpoint, piece_view
from bitlathe.core.checkpoint.files.digests import WHOLLY_HASHED_BYTES, sampled_digest, whole_digest
from bitlathe.core.checkpoint.files.documents import CONFIG, read_document
from bitlathe.core.checkpoint.files.listing import AGAIN
from bitlathe.core.checkpoint.files.tensors import TensorFiles, is_finite
from bitlathe.core.checkpoint.pieces import Piece
from bitlathe.core.checkpoint.sources.decoding import decode, is_surely_finite, stored_part
from bitlathe.core.checkpoint.sources.survey import UNEQUAL_TIE, SourceSurvey
from bitlathe.core.checkpoint.vision import vision_of
from bitlathe.core.errors import BadWeights, Refused
from bitlathe.core.formats.published import Encoded
from bitlathe.core.network.stored import StoredBlock, StoredWeight
from bitlathe.core.network.weights import Vision


class Source(Checkpoint):
    """A model that is to be quantized. An adapter is merged into each tensor that is read."""

    def __init__(self, folder: Path, adapter: Adapter | None = None) -> None:
        document = read_document(Path(folder, CONFIG))
        super().__init__(TensorFiles(folder))
        self.adapter = adapter
        self.survey = SourceSurvey(document, self.folder, self.files.headers, adapter)
        self.architecture = self.survey.architecture
        self.findings = self.survey.findings
        contents = self.survey.contents
        assert contents
        self._pieces = contents.pieces
        self._carried = contents.carried
        self._decoded = self.survey.decoded
        self._merger = Merger(self.survey.match) if self.survey.match else None
        # Experts are read in turn, from a stack for each projection.
        self._merged_stack = lru_cache(maxsize=3)(self._merged)
        if head := contents.repeated_head:
            embedding = self._pieces[self.architecture.embedding]
            if not torch.equal(self._merged(head.stored), self._merged(embedding.stored)):
                raise Refused(UNEQUAL_TIE)

    def tensor(self, name: str) -> Tensor:
        tensor = self._read(self._pieces[name])
        conversion = self.architecture.conversion
        if conversion and conversion.normalise_head and name == f"{self.architecture.head}.weight":
            for rows in tensor.split(4096):
                rows.copy_(F.normalize(rows.float(), dim=1))
        return tensor

    def stored(self, name: str) -> StoredWeight:
        """One of a block's tensors, with its decoding left to the device where that can be.

        A weight that an adapter changes is decoded here: its sum must be the same on every device.
        """
        piece = self._pieces[name]
        encoded = self._decoded.encoded.get(piece.stored)
        is_merged = self._merger and self._merger.changes(piece.stored)
        weight = self._still_encoded(piece, encoded) if encoded and not is_merged else None
        return weight or StoredWeight((self.tensor(name),))

    def block_for(self, index: int, device: torch.device, room: int = 0) -> StoredBlock:
        return StoredBlock(self.architecture, index, self.stored, device, room)

    def outside(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor that is in no decoder block."""
        for name in (*self.architecture.outer_shapes(), *self._carried):
            yield name, self.tensor(name)

    def vision(self) -> Vision | None:
        adapter_folder = self.adapter.folder if self.adapter else None
        return vision_of(self.architecture, self.folder, self._carried, self.tensor, adapter_folder)

    def fingerprint(self) -> dict[str, str]:
        """A digest for each file. A copy of the model has the same."""
        digests = {CONFIG: whole_digest(self.folder / CONFIG)}
        for path in self._paths:
            name = path.relative_to(self.folder).as_posix()
            if self.size_bytes <= WHOLLY_HASHED_BYTES:
                digests[name] = whole_digest(path)
            else:
                digests[name] = sampled_digest(path, self.files.headers)
        if self.adapter:
            digests |= self.adapter.fingerprint()
        self.check_unchanged()
        return digests

    def check_unchanged(self) -> None:
        super().check_unchanged()
        if self.adapter:
            self.adapter.stamps.check()

    def _still_encoded(self, piece: Piece, encoded: Encoded) -> StoredWeight | None:
        """The result is None if the weight must be decoded to be checked, or to be cut."""
        codes = self.files.read(encoded.codes, piece.expert)
        scales = self.files.read(encoded.scales, piece.expert)
        axis = int(piece.transposed)
        can_be_cut = codes.dim() == 2 and codes.shape[axis] % piece.parts == 0
        if not can_be_cut or not is_surely_finite(encoded, codes, scales):
            return None
        if piece.parts > 1:
            whole = self._decoded.headers[piece.stored].shape[-2:]
            encoded, codes, scales = stored_part(encoded, codes, scales, whole, axis, piece.part, piece.parts)

        def decoded(codes: Tensor, scales: Tensor) -> Tensor:
            if piece.transposed:
                return decode(encoded, codes, scales, piece.shape[::-1]).T.contiguous()
            return decode(encoded, codes, scales, piece.shape)

        return StoredWeight((codes, scales), decoded)

    def _read(self, piece: Piece) -> Tensor:
        if piece.expert is None and piece.parts == 1:
            return self._merged(piece.stored)
        if piece.expert is None:
            rows = self._merged_stack(piece.stored)
        elif self._merger or piece.stored in self._decoded.encoded:
            rows = self._merged_stack(piece.stored)[piece.expert]
        else:
            rows = self._finite(piece.stored, self.files.read(piece.stored, piece.expert))
        return piece_view(rows, piece).clone(memory_format=torch.contiguous_format)

    def _merged(self, stored: str) -> Tensor:
        return self._merger.merged(stored, self._decode) if self._merger else self._decode(stored)

    def _decode(self, stored: str) -> Tensor:
        if encoded := self._decoded.encoded.get(stored):
            codes, scales = self.files.read(encoded.codes), self.files.read(encoded.scales)
            tensor = decode(encoded, codes, scales, self._decoded.headers[stored].shape)
        else:
            tensor = self.files.read(stored)
        return self._finite(stored, tensor)

    def _finite(self, stored: str, tensor: Tensor) -> Tensor:
        if not is_finite(tensor):
            file = self._decoded.headers[stored].file
            raise BadWeights(
                f"The tensor {stored} in {file} holds NaN or infinite values. "
                f"{AGAIN} If the new copy has them too, the model itself is damaged.",
                stored.rpartition(".")[0],
            )
        return tensor
