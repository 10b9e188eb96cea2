"""The projector file: a vision tower, unquantized, read from the source one tensor at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType
from torch import Tensor

from bitlathe.core.checkpoint.files.config_cleaner import ConfigCleaner
from bitlathe.core.checkpoint.files.image_settings import image_settings, processor_documents
from bitlathe.core.checkpoint.gguf.projector import ARCHITECTURE, SETTINGS_KEY, Settings, settings_text
from bitlathe.core.checkpoint.sources.padding import Padded
from bitlathe.core.checkpoint.tokenizer.files import SETTINGS
from bitlathe.core.errors import RunFailed
from bitlathe.core.exports.gguf.file import Entry, add_keys, float_bands
from bitlathe.core.exports.gguf.tokenizer import Vocabulary
from bitlathe.core.formats.gguf.projectors.conversion import to_projector
from bitlathe.core.formats.gguf.projectors.planning import FLOAT32, TEXT_ONLY
from bitlathe.core.formats.gguf.projectors.projector import TowerTensor, plain_name
from bitlathe.core.formats.gguf.projectors.table import layout_of, processor_keys, projector_of

_USUAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class ProjectorFile:
    def __init__(self, source: Padded, vocabulary: Vocabulary) -> None:
        model, contents = source.architecture, source.source.survey.contents
        assert contents
        self._source, self._vocabulary = source, vocabulary
        self._projector, self._hidden = projector_of(model.document), model.config.size("hidden_size")
        self._layout = layout_of(model.document, self._hidden)
        self._stored = {plain_name(name): name for name in contents.carried}
        self._files = processor_documents(source.folder, source.adapter.folder if source.adapter else None)
        self.type = GGMLQuantizationType.F16 if model.dtype == "float16" else GGMLQuantizationType.BF16
        self.in_ollama = self._projector.in_ollama

    def with_keys(self, name: str) -> GGUFWriter:
        writer = GGUFWriter(None, ARCHITECTURE)
        writer.add_type("mmproj")
        writer.add_name(name)
        writer.add_file_type(LlamaFileType[f"MOSTLY_{self.type.name}"])
        writer.add_quantization_version(GGML_QUANT_VERSION)
        add_keys(writer, self._layout.keys | processor_keys(self._projector, image_settings(self._files)))
        writer.add_string(SETTINGS_KEY, settings_text(self._settings()))
        return writer

    def entries(self) -> list[Entry]:
        found = []
        for tensor in self._layout.tensors:
            kind = GGMLQuantizationType.F32 if tensor.in_float32 else self.type
            found.append(Entry(tensor.name, tensor.shape, kind, tensor.nbytes, partial(self._bands, tensor, kind)))
        for name, token in self._projector.token_rows.items():
            row = partial(self._row, self._id_of(token))
            found.append(Entry(name, (self._hidden,), GGMLQuantizationType.F32, FLOAT32 * self._hidden, row))
        return found

    def _bands(self, tensor: TowerTensor, kind: GGMLQuantizationType) -> Iterator[Tensor]:
        return float_bands(to_projector(tensor, self._source.tensor(self._stored[plain_name(tensor.source)])), kind)

    def _row(self, token: int) -> Iterator[Tensor]:
        return float_bands(self._source.embedding()[token], GGMLQuantizationType.F32)

    def _id_of(self, token: str) -> int:
        if token not in self._vocabulary.tokens:
            raise RunFailed(
                f"The tokenizer has no {token}, which the projector needs. "
                f"Copy the base model's tokenizer, or add --allow {TEXT_ONLY}."
            )
        return self._vocabulary.tokens.index(token)

    def _settings(self) -> Settings:
        def public(document: dict[str, Any]) -> dict[str, Any]:
            return ConfigCleaner().section(document, names_layers=False)

        named = self._vocabulary.tokenizer.special_tokens_map.items()
        tokens = {key: each for key, each in named if key.removesuffix("_token") not in _USUAL_TOKENS}
        files = {name: public(document) for name, document in self._files.items()}
        files[SETTINGS] = {"extra_special_tokens": tokens}
        return Settings(public(self._source.architecture.document), files)
