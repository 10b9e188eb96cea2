"""The terms in which a family's projector file is declared."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from bitlathe.core.architecture.description import Config
from bitlathe.core.architecture.model import MAX_BLOCKS
from bitlathe.core.formats.gguf.families.family import NotCovered, Order
from bitlathe.core.formats.gguf.families.tensors import ALIGNMENT

Shape = tuple[int, ...]
Keys = dict[str, bool | int | float | str | list[bool] | list[float]]  # without "clip." in front
CHANNELS = 3
PATCHES, POSITIONS = "v.patch_embd", "v.position_embd.weight"
HALVES = (0.5, 0.5, 0.5)
CLIP_MEAN, CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
# llama.cpp's GELU is the approximation by tanh, and with neither key it takes the quick one.
_ACTIVATIONS = {"gelu": "use_gelu", "gelu_pytorch_tanh": "use_gelu", "silu": "use_silu", "quick_gelu": ""}
_OPTIONAL_LEVELS = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")


@dataclass(frozen=True)
class TowerTensor:
    """`conversion.py` makes it from its source, and the source from it."""

    name: str
    source: str  # as its publisher spells it
    source_shape: Shape
    _: KW_ONLY
    rows: Order | None = None  # it may pick only some
    frame: int | None = None  # of a kernel for two frames
    channels_last: bool = False  # the source is a linear over a patch's pixels, and this a convolution's kernel
    plus_one: bool = False
    multiplied: bool = True  # False: llama.cpp also adds, resizes or transposes it, which needs float32

    @property
    def shape(self) -> Shape:
        """Outermost first, which is the reverse of the file's order."""
        shape = self.source_shape or (1,)
        if self.frame is not None:
            return *shape[:2], *shape[3:]
        if self.channels_last:
            side = math.isqrt(shape[1] // CHANNELS)
            return shape[0], CHANNELS, side, side
        return (len(self.rows), *shape[1:]) if self.rows else shape

    @property
    def in_float32(self) -> bool:
        return len(self.shape) != 2 or not self.multiplied

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (4 if self.in_float32 else 2)

    @property
    def padded_bytes(self) -> int:
        return -(-self.nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Layout:
    keys: Keys
    tensors: Sequence[TowerTensor]


@dataclass(frozen=True)
class Projector:
    kind: str  # llama.cpp's `projector_type`
    layout: Callable[[Config, Config, int], Layout]  # given the config, its vision_config and the text's width
    vision_defaults: Mapping[str, Any]  # transformers', for an absent key
    _: KW_ONLY
    defaults: Mapping[str, Any] = field(default_factory=dict)
    mean: tuple[float, ...] = HALVES  # its image processor's defaults
    deviation: tuple[float, ...] = HALVES
    normalizes: bool = True
    processor_keys: Callable[[Config], Keys] | None = None  # further keys, from that processor's settings
    token_rows: Mapping[str, str] = field(default_factory=dict)  # by GGUF name, tokens whose embedding it repeats
    unused: tuple[str, ...] = ()  # how the names begin of what the file can do without
    in_ollama: bool = False  # Ollama 0.24 loads it, and shows the model a picture as llama.cpp does
    difference: str = ""  # what llama.cpp 9222 computes otherwise


def plain_name(name: str) -> str:
    """A tower's tensor, without the levels that only some checkpoints have."""
    return _OPTIONAL_LEVELS.sub("", name)


def module(name: str, source: str, *shape: int, bias: bool = False, **changes: Any) -> list[TowerTensor]:
    """A linear, a convolution or a norm."""
    tensors = [TowerTensor(f"{name}.weight", f"{source}.weight", shape, **changes)]
    if bias:
        tensors.append(TowerTensor(f"{name}.bias", f"{source}.bias", shape[:1], rows=changes.get("rows")))
    return tensors


@dataclass(frozen=True)
class Sizes:
    """A vision transformer's."""

    blocks: int
    width: int
    mlp_width: int
    heads: int
    patch: int

    @staticmethod
    def of(vision: Config) -> "Sizes":
        names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "patch_size")
        return Sizes(*map(vision.size, names))

    def __post_init__(self) -> None:
        if self.blocks > MAX_BLOCKS or self.width % self.heads:
            raise lacking(f"{self.blocks} blocks of width {self.width} with {self.heads} heads")

    def keys(self, image_size: int, epsilon: float, activation: Any) -> Keys:
        if str(activation) not in _ACTIVATIONS:
            raise lacking(f"the activation {activation!r:.40}")
        switch = _ACTIVATIONS[activation]
        return {
            "vision.block_count": self.blocks,
            "vision.embedding_length": self.width,
            "vision.feed_forward_length": self.mlp_width,
            "vision.attention.head_count": self.heads,
            "vision.attention.layer_norm_epsilon": epsilon,
            "vision.image_size": image_size,
            "vision.patch_size": self.patch,
            **({switch: True} if switch else {}),
        }

    def require_unequal_widths(self) -> None:
        """For some families, llama.cpp takes a square MLP for one of an early converter, and swaps its linears."""
        if self.mlp_width == self.width:
            raise lacking("an MLP that is just as wide as its blocks")


def lacking(what: str) -> NotCovered:
    return NotCovered(f"Its vision tower has {what}, which llama.cpp lacks for its family.")


def require(config: Mapping[str, Any], **fixed: Any) -> None:
    """Refuse settings for which llama.cpp has no key."""
    for key, value in fixed.items():
        if config.get(key) not in (None, value):
            raise lacking(f"{key} set to {config[key]!r:.40}")


def require_rope(vision: Config, theta: float) -> None:
    nested = vision.get("rope_parameters")
    require({**vision, **(nested if isinstance(nested, dict) else {})}, rope_theta=theta)
