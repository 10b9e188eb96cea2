"""A whole model as its config.json describes it: every tensor's name and shape, with no weights read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bitlathe.core.errors import Refused
from bitlathe.core.models.description import Block, Config, Family
from bitlathe.core.models.families import FAMILIES

MAX_BLOCKS = 1024
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Architecture:
    """Names are those of the export; `Checkpoint` presents a source's tensors under them."""

    document: dict[str, Any]  # the whole config.json, as the export starts from it
    family: Family
    config: Config
    body: str = "model"  # the module that holds the embedding, the blocks and the final norm
    head: str = "lm_head"

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Equal blocks are one object, so that work can be done once for each kind."""
        count = self.config.size("num_hidden_layers")
        if count > MAX_BLOCKS:
            raise Refused(f"config.json gives {count} blocks; the limit is {MAX_BLOCKS}. Check num_hidden_layers.")
        kinds: dict[Block, Block] = {}
        return tuple(
            kinds.setdefault(block, block) for block in (self.family.block(self.config, i) for i in range(count))
        )

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    @property
    def dtype(self) -> str:
        """The dtype that the config declares, by torch's name."""
        declared = (part.get(key) for part in (self.config, self.document) for key in ("dtype", "torch_dtype"))
        return str(next(filter(None, declared), "float32"))

    @property
    def tied(self) -> bool:
        return bool(self.config.get("tie_word_embeddings"))

    @property
    def embedding(self) -> str:
        return f"{self.body}.embed_tokens.weight"

    @property
    def final_norm(self) -> str:
        return f"{self.body}.norm.weight"

    def block_path(self, index: int) -> str:
        return f"{self.body}.layers.{index}"

    def block_shapes(self, index: int) -> Shapes:
        """Every tensor of one block before quantization, by its name within the block."""
        block = self.blocks[index]
        weights = {f"{name}.weight": (each.rows, each.columns) for each in block.linears for name in each.names}
        return {**weights, **dict(block.plain)}

    def outer_shapes(self) -> Shapes:
        """The language model's tensors outside its blocks."""
        table = (self.config.size("vocab_size"), self.config.size("hidden_size"))
        shapes: Shapes = {self.embedding: table, self.final_norm: table[1:]}
        return shapes if self.tied else shapes | {f"{self.head}.weight": table}

    @cached_property
    def parameters(self) -> int:
        plain = [shape for block in self.blocks for _, shape in block.plain] + list(self.outer_shapes().values())
        return sum(map(math.prod, plain)) + sum(linear.parameters for block in self.blocks for linear in block.linears)

    def changed(self, changes: Mapping[str, int]) -> "Architecture":
        """The same model with other widths."""
        return describe({**self.document, **changes}) if changes else self


def describe(document: dict[str, Any]) -> Architecture:
    """Recognise a parsed config.json. An unknown family is refused, never guessed."""
    model_type = document.get("model_type")
    family = FAMILIES.get(model_type) if isinstance(model_type, str) else None
    if family is None:
        raise Refused(
            f"The model family {model_type!r} (model_type in config.json) is not supported. "
            f"Choose a model of one of these: {', '.join(sorted(FAMILIES))}."
        )
    return Architecture(document, family, Config({**family.defaults, **document}))
