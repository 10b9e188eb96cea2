"""A whole model as its config.json describes it: every tensor's name and shape, with no weights read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from bitlathe.core.architecture.derivation import Derivation, Passing
from bitlathe.core.architecture.description import MAX_SIZE, Block, Cache, Config, Conversion, Family, Linear, Renames
from bitlathe.core.architecture.heads import SCORE, Output, Task, read_output, takes_input
from bitlathe.core.architecture.loaders import Tower, TransformersNames
from bitlathe.core.architecture.served import Served
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding

MAX_BLOCKS = 1024
Shapes = dict[str, tuple[int, ...]]
_LENGTHS = ("max_position_embeddings", "max_seq_len", "model_max_length", "seq_length")


@dataclass(frozen=True, eq=False, kw_only=True)
class Architecture:
    """A model, under the names of its export. `families.describe` makes one."""

    document: dict[str, Any]  # the whole config.json, without quantization_config
    family: Family
    config: Config
    config_proved: bool = False  # transformers has run this very config, so its values are sound
    conversion: Conversion | None = None  # set where the source is of another family than the export
    output: Output = field(default_factory=Output)

    # Where its tensors are
    blocks_path: str
    embedding: str
    head: str  # "score" in a classifier; an embedding model has no tensors under this name
    outer: Shapes  # the tensors outside the blocks; `outer_shapes` adds those of the head
    towers: tuple[str, ...] = ()  # the modules beside the language model, in every spelling
    tower_groups: tuple[tuple[str, ...], ...] = ()  # a checkpoint must hold one tower of each
    needed_towers: tuple[Tower, ...] = ()  # those that a server builds, with their sizes

    # What a pass through it holds
    caches: tuple[Cache, ...] | None = None  # a server's, for each block; None: not known
    passing: Passing | None = None  # what blocks hand on; None: the hidden states alone
    prelude: tuple[str, ...] = ()  # the outer tensors that running any block reads

    # What loaders call its tensors
    renames: Renames = ()  # from the names that a source may have
    published: Renames = ()  # from the names that transformers saves to the publisher's
    loading: TransformersNames  # what transformers declares
    server_prefixes: Mapping[str, str] = field(default_factory=dict)  # modules that vLLM moves
    served: Served | None = None  # what the table of vLLM's layers says

    derivation: Derivation | None = None  # only for choosing and building the network

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Equal blocks are one object, so that work can be done once for each kind."""
        count = self.config.size("num_hidden_layers")
        if count > MAX_BLOCKS:
            raise Refused(f"config.json gives {count} blocks; the limit is {MAX_BLOCKS}. Check num_hidden_layers.")
        kinds: dict[Block, Block] = {}
        blocks = [self.family.block(self.config, index) for index in range(count)]
        return tuple(kinds.setdefault(block, block) for block in blocks)

    @property
    def linears(self) -> list[tuple[int, Linear]]:
        """Every linear of the decoder, with its block's index."""
        return [(index, linear) for index, block in enumerate(self.blocks) for linear in block.linears]

    def state_width(self, longest: int) -> int:
        """The columns of a token's row between blocks, in samples of up to `longest` tokens."""
        if self.passing is None:
            return self.config.size("hidden_size")
        return sum(self.passing.widths(longest))

    @property
    def context_limit(self) -> int | None:
        """The longest request that a server takes, which some kinds of rope scaling stretch."""
        limit = next(filter(None, map(self.config.count, _LENGTHS)), 0)
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters")
        scaling = {"type": rope.get("rope_type"), **rope} if isinstance(rope, dict) else {}
        match scaling:
            case {"type": "yarn", "factor": int(by) | float(by), "original_max_position_embeddings": int(length)}:
                limit = max(limit, int(length * min(by, MAX_SIZE)))
            case {"type": "linear" | "dynamic", "factor": int(by) | float(by)} if "gemma3" not in self.model_type:
                limit = max(limit, int(limit * min(by, MAX_SIZE)))
        return limit or None

    def block(self, index: int) -> Block:
        """A decoder block, or the one within a multi-token-prediction layer."""
        return self.family.block(self.config, index) if index in self.predictors else self.blocks[index]

    @property
    def predictors(self) -> range:
        """The indices of the multi-token-prediction layers, which are stored after the blocks."""
        count = self._draft_count if self.family.describes_drafts else 0
        return range(len(self.blocks), len(self.blocks) + count)

    @property
    def _draft_count(self) -> int:
        count = self.config.count("num_nextn_predict_layers") or self.config.count("num_mtp_layers")
        self.config.check(count <= MAX_BLOCKS, f"num_nextn_predict_layers is above the limit of {MAX_BLOCKS}")
        return count

    @cached_property
    def carried(self) -> tuple[str, ...]:
        """Modules that an export holds unquantized, if the source has them. `parameters` leaves them out."""
        drafts = (self.block_path(len(self.blocks) + number) for number in range(self._draft_count))
        return (*self.towers, *drafts, *self.family.draft_modules)

    @property
    def findings(self) -> tuple[Finding, ...]:
        if self.conversion is None:
            return ()
        severity, note = self.conversion.severity, self.conversion.note
        return (Finding(code="family-converted", severity=severity, message=note),)

    @property
    def model_type(self) -> str:
        """The language model's, in a vision-language checkpoint."""
        return str(self.config["model_type"])

    @property
    def model_types(self) -> set[str]:
        """The checkpoint's own model_type, and its language model's."""
        return {self.model_type, str(self.document.get("model_type"))}

    @property
    def dtype(self) -> str:
        """The dtype that the config declares, by torch's name."""
        for section in (self.config, self.document):
            if declared := section.get("dtype") or section.get("torch_dtype"):
                return str(declared).removeprefix("torch.")
        return "float32"

    @property
    def activation(self) -> Any:
        """The MLPs' activation function, by transformers' name."""
        return self.config.get(self.family.activation_key, self.family.activation)

    @property
    def task(self) -> Task:
        return self.output.task

    @property
    def takes_pictures(self) -> bool:
        return self.task == "generate" and takes_input(self.document, "vision_config")

    @property
    def tied(self) -> bool:
        """Whether the head is the embedding, which only a language model's can be."""
        return self.task == "generate" and bool(self.config.get("tie_word_embeddings"))

    @property
    def body(self) -> str:
        """The module that holds the embedding, the blocks and the final norm."""
        return self.blocks_path.rpartition(".")[0]

    @property
    def final_norm(self) -> str:
        return f"{self.body}.norm.weight"

    @property
    def head_weight(self) -> str:
        return self.embedding if self.tied else f"{self.head}.weight"

    def block_path(self, index: int) -> str:
        return f"{self.blocks_path}.{index}"

    def block_shapes(self, index: int) -> Shapes:
        """Every tensor of one block before quantization, by its name within the block."""
        block = self.block(index)
        shapes: Shapes = {}
        for linear in block.linears:
            shapes |= {f"{name}.weight": (linear.rows, linear.columns) for name in linear.names}
        return shapes | dict(block.plain)

    def outer_shapes(self) -> Shapes:
        """The language model's tensors outside its blocks."""
        head = {name: shape for name, shape in self.head_shapes().items() if name not in self.outer}
        return self.outer | head

    def head_shapes(self) -> Shapes:
        """The head's own tensors: none if it is tied, and none in an embedding model."""
        hidden = self.config.size("hidden_size")
        if self.task == "classify":
            layers = self.output.score_layers(hidden)
            biases = {f"{name}.bias": shape[:1] for name, shape in layers.items() if self.output.bias}
            return {**{f"{name}.weight": shape for name, shape in layers.items()}, **biases}
        if self.tied or self.task == "embed":
            return {}
        return {f"{self.head}.weight": (self.config.size("vocab_size"), hidden)}

    @property
    def head_modules(self) -> list[str]:
        """The head's linears, for a skip list. Servers build an embedding model from the class that has an lm_head."""
        if self.task == "classify":
            return list(self.output.score_layers(self.config.size("hidden_size")))
        return [self.head]

    @cached_property
    def parameters(self) -> int:
        plain = [shape for block in self.blocks for _, shape in block.plain]
        plain += self.outer_shapes().values()
        return sum(map(math.prod, plain)) + sum(linear.parameters for _, linear in self.linears)

    def changed(self, changes: Mapping[str, int]) -> "Architecture":
        """The same model with other widths. `describe.with_vocabulary` changes vocab_size."""
        if not changes:
            return self
        document = dict(self.document)
        nested = document.get("text_config")
        if isinstance(nested, dict):
            # Some releases repeat the language model's sizes at the top, and engines differ in which they read.
            document |= {key: value for key, value in changes.items() if key in document}
            document["text_config"] = {**nested, **changes}
        else:
            document |= changes
        return replace(self, document=document, config=Config({**self.config, **changes}))

    def with_class(self, name: str) -> "Architecture":
        """The same blocks as another class builds them, which may give them another head."""
        document = self.document | {"architectures": [name]}
        output = read_output(document, self.config)
        head = SCORE if output.task == "classify" else self.head
        return replace(self, document=document, output=output, head=head)

    def with_labels(self, count: int) -> "Architecture":
        """The same classifier with this many labels. Their names stay only if the number does."""
        if count == self.output.labels:
            return self
        stale = ("num_labels", "label2id", "problem_type")
        document = {key: value for key, value in self.document.items() if key not in stale}
        document["id2label"] = {str(label): f"LABEL_{label}" for label in range(count)}
        return replace(self, document=document, output=replace(self.output, labels=count))

    def untied(self) -> "Architecture":
        return replace(self, config=Config({**self.config, "tie_word_embeddings": False}))
