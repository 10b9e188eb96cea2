"""A GGUF file's matrices, as the planner sees them: their sizes in each type, and llama-quantize's choice."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType

from bitlathe.core.architecture.description import Linear
from bitlathe.core.architecture.model import Architecture, Shapes
from bitlathe.core.events import Finding
from bitlathe.core.formats.gguf import rules
from bitlathe.core.formats.gguf.families import GgufTensor, architecture_name, metadata, tensors
from bitlathe.core.formats.gguf.families.tensors import ALIGNMENT
from bitlathe.core.formats.gguf.mixes import MIXES
from bitlathe.core.formats.gguf.projectors.planning import TEXT_ONLY, plan_projector
from bitlathe.core.formats.gguf.types import TYPES, BlockType
from bitlathe.core.formats.numbers import Numbers
from bitlathe.core.formats.tensor_types import LatentSplit, Matrix, TensorTypes, TypeName
from bitlathe.core.formats.tower_file import TowerFile

KEYS_SUFFIX = "key_blocks"
NEVER_QUANTIZED = ("per_layer_model_proj.weight",)
SETTINGS_BYTES, ENTRY_BYTES = 8192, 64  # in the header: the keys with a chat template, and a tensor's line
USUAL_TOKEN_BYTES, MOST_TOKEN_BYTES = 38, 64  # its text, type and merges; Llama 3's take 61
BLOCKS_OF_70B = 80


class GgufTypes(TensorTypes):
    labels = MappingProxyType({name: mix.base for name, mix in MIXES.items() if mix.base})

    def matrices(self, model: Architecture) -> Sequence[Matrix]:
        return list(_matrices(model))

    def other_bytes(self, model: Architecture) -> Mapping[int | None, int]:
        found: Counter[int | None] = Counter()
        for tensor in _tensors(model):
            if not _is_quantizable(tensor):
                found[tensor.block] += tensor.unquantized_bytes
        return found

    def header_bytes(self, model: Architecture) -> range:
        fixed, tokens = SETTINGS_BYTES + ENTRY_BYTES * len(_tensors(model)), model.config.size("vocab_size")
        return range(fixed + USUAL_TOKEN_BYTES * tokens, fixed + MOST_TOKEN_BYTES * tokens)

    def tower_file(
        self, model: Architecture, stored: Shapes | None, allow: Collection[str]
    ) -> tuple[TowerFile | None, list[Finding]]:
        return plan_projector(model, stored, wanted=TEXT_ONLY not in allow)

    def of_quant(self, model: Architecture, quant: str) -> dict[Matrix, TypeName]:
        mix, matrices = MIXES[quant], _matrices(model)
        named = [(matrix.block, _short_name(stored[-1])) for matrix, stored in matrices.items()]
        found = {}
        for matrix, name in zip(matrices, rules.wanted_types(mix, _traits(model), named), strict=True):
            # In a tied model, Gemma 4's second table of tokens counts as the head too.
            is_head = matrix.source == model.head_weight or (model.tied and matrix.block is None)
            found[matrix] = _fitting(matrix, rules.head_type(mix, matrix.sizes) if is_head else name)
        return found

    def head_type(self, head: Matrix, bits: int) -> TypeName:
        return _fitting(head, rules.HEAD_TYPES.get(bits))

    def numbers(self, name: str) -> Numbers:
        return TYPES[name].numbers

    def usual_error(self, name: TypeName) -> float:
        return TYPES[name].error if name else 0.0

    @property
    def names(self) -> Sequence[str]:
        return tuple(TYPES)

    def block_of(self, name: str) -> int:
        return TYPES[name].block

    def column_order(self, model: Architecture, block: int, linear: Linear) -> Sequence[int]:
        return next((each.change.columns or () for each in _stored(model, block, linear)), ())

    def latent_split(self, model: Architecture, block: int, linear: Linear, numbers: Numbers) -> LatentSplit | None:
        for tensor in _stored(model, block, linear):
            if tensor.change.transposed:
                heads, _, key_rows = tensor.shape
                keys = TYPES[numbers.block_type].for_row(key_rows)
                assert keys
                return LatentSplit(heads, key_rows, keys.numbers, KEYS_SUFFIX)
        return None


@lru_cache(maxsize=8)  # the advice and the window plan one model many times
def _tensors(model: Architecture) -> list[GgufTensor]:
    return tensors(model)


@lru_cache(maxsize=8)
def _matrices(model: Architecture) -> dict[Matrix, list[GgufTensor]]:
    """Each with its tensors in the file. Only a latent's up-projection has two."""
    by_source: dict[tuple[str, ...], list[GgufTensor]] = {}
    for tensor in filter(_is_quantizable, _tensors(model)):
        by_source.setdefault(tensor.sources, []).append(tensor)
    found = {}
    for sources, stored in by_source.items():
        block, linears = stored[0].block, []
        if block is not None:
            path = model.block_path(block)
            linears = [each for each in model.blocks[block].linears if f"{path}.{each.name}.weight" in sources]
        parameters = sum(math.prod(each.shape) for each in stored)
        sizes = _sizes(tuple(each.shape for each in stored), stored[0].source_shape[-1])
        found[Matrix(sources[0], block, parameters, tuple(linears), sizes)] = stored
    return found


def _stored(model: Architecture, block: int, linear: Linear) -> list[GgufTensor]:
    return [each for each in _tensors(model) if each.block == block and each.linear == linear]


def _is_quantizable(tensor: GgufTensor) -> bool:
    return tensor.name.endswith(".weight") and not tensor.in_float32 and tensor.name not in NEVER_QUANTIZED


@lru_cache(maxsize=256)
def _sizes(shapes: tuple[tuple[int, ...], ...], columns: int) -> dict[TypeName, int]:
    """`columns` are the source's. A transposed part has rows of another length, and so may fall back."""
    sizes: dict[TypeName, int] = {}
    for name, block_type in TYPES.items():
        stored = [block_type.for_row(shape[-1]) for shape in shapes]
        if columns % block_type.block == 0 and all(stored):
            sizes[name] = sum(map(_tensor_bytes, shapes, stored))
    sizes[None] = sum(_tensor_bytes(shape, None) for shape in shapes)
    return sizes


def _tensor_bytes(shape: tuple[int, ...], block_type: BlockType | None) -> int:
    *rows, columns = shape
    row = block_type.row_bytes(columns) if block_type else 2 * columns
    return -(-math.prod(rows) * row // ALIGNMENT) * ALIGNMENT


def _fitting(matrix: Matrix, name: TypeName) -> TypeName:
    while name and name not in matrix.sizes:
        name = TYPES[name].fallback or None
    return name


def _short_name(tensor: GgufTensor) -> str:
    """Such as attn_v."""
    return tensor.name.removeprefix(f"blk.{tensor.block}.").removesuffix(".weight")


def _traits(model: Architecture) -> rules.Traits:
    keys, blocks = metadata(model), len(model.blocks)

    def of_first_block(key: str) -> int:
        value = keys[key]
        return int(value[0] if isinstance(value, list) else value)

    heads, kv_heads = of_first_block("attention.head_count"), of_first_block("attention.head_count_kv")
    named_70b = {"llama": heads != kv_heads, "qwen2": True}.get(architecture_name(model), False)
    return rules.Traits(
        blocks=blocks,
        experts=max((block.experts.count for block in model.blocks if block.experts), default=0),
        grouped_queries=bool(kv_heads) and heads // kv_heads >= 4,
        is_70b=named_70b and blocks == BLOCKS_OF_70B,
    )
