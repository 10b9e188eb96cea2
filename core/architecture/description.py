"""The vocabulary in which a model family is described. Names are the export's, relative to a block."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from bitlathe.core.errors import Refused
from bitlathe.core.events import Severity

EXPERT = "{e}"  # stands for an expert's number in a name
MAX_SIZE = 1 << 24
Kind = Literal["attention", "mlp", "shared", "expert"]
Renames = tuple[tuple[str, str], ...]  # regular expressions and their replacements, applied in turn


def numbered(name: str, expert: int) -> str:
    return name.replace(EXPERT, str(expert))


def expert_pattern(module: str) -> str:
    """An expert's linear under the name that stands for all experts."""
    return ".".join(EXPERT if part.isdecimal() else part for part in module.split("."))


class Config(dict[str, Any]):
    """The language model's part of config.json, with its family's defaults filled in."""

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key)
        if value is None and default is not None:
            return default
        if type(value) is not int or not 0 < value <= MAX_SIZE:
            found = "is missing" if value is None else f"is {value!r}"
            raise Refused(
                f"In config.json, {key} {found}; it must be a whole number from 1 to {MAX_SIZE}. "
                "Restore the model's original config.json."
            )
        return value

    def count(self, key: str) -> int:
        """A size that may be zero or absent."""
        return self.size(key) if self.get(key) else 0

    def require(self, **supported: Any) -> None:
        """Refuse settings that the publisher's code honours but the blocks that we run do not."""
        for key, value in supported.items():
            if self.get(key) not in (None, value):
                raise Refused(
                    f"In config.json, {key} is {self[key]!r}, but only {value!r} is supported for this family. "
                    "Choose another model, or restore the original config.json if it was edited."
                )

    def check(self, holds: bool, problem: str) -> None:
        if not holds:
            raise Refused(f"In config.json, {problem}. Restore the model's original config.json.")


@dataclass(frozen=True)
class Part:
    """A run of output rows that tensor parallelism splits on its own, such as q within a fused qkv."""

    rows: int
    kv_heads: int | None = None  # set where heads are copied once TP exceeds their number


@dataclass(frozen=True)
class Residual:
    """A linear's output, or the routed experts' weighted sum, is added to the residual stream.

    Modules are named as in transformers' block.
    """

    factor: float = 1.0  # the constant that it is multiplied by on the way
    reader: str | None = None  # the module that is given the stream next; None: the next block
    attention: str | None = None  # the module that it ends, if the block needs no more of that


@dataclass(frozen=True)
class Linear:
    """A weight of shape [rows, columns], or one for each routed expert where the name holds EXPERT."""

    name: str
    parts: tuple[Part, ...]
    columns: int
    split: Literal["rows", "columns", "none"]
    unit: str  # the layer that a server fuses it into; a unit is quantized or kept as a whole
    kind: Kind
    count: int = 1
    width_key: str | None = None  # the config key behind the split dimension, where zero-padding is exact
    width_multiple: int = 1  # the split dimension (of each part) is this many times that key's value
    absorbed: bool = False  # a server also keeps a 16-bit copy, to multiply into the queries (MLA)
    state_groups: int = 0  # of a Mamba-2 input projection
    residual: Residual | None = None  # None: it is not known to write straight to the stream

    @property
    def routed(self) -> bool:
        return self.kind == "expert"

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def parameters(self) -> int:
        return self.rows * self.columns * self.count

    @property
    def names(self) -> list[str]:
        return [numbered(self.name, expert) for expert in range(self.count)]

    def widened(self, width: int) -> "Linear":
        """The same linear with another value of its `width_key`."""
        if self.split == "columns":
            return replace(self, columns=width * self.width_multiple)
        return replace(self, parts=(Part(width * self.width_multiple),) * len(self.parts))


@dataclass(frozen=True)
class Rows:
    """Which rows of a source make a reader's columns: runs of `run` rows, `stride` apart, each read `repeat` times."""

    run: int
    start: int = 0
    stride: int = 0
    repeat: int = 1


def source_rows(rows: Rows, columns: int) -> list[int]:
    """For each column of a reader, the row of the source that makes it."""
    found = []
    for column in range(columns):
        run, within = divmod(column, rows.run)
        found.append(rows.start + run // rows.repeat * rows.stride + within)
    return found


@dataclass(frozen=True)
class Fold:
    """The operation that makes an input, into which channel scales can be folded with no change in the output."""

    source: str  # a norm or a linear
    rows: Rows | None = None  # None: the source is a norm
    offset: float = 0.0  # that norm multiplies by this plus its weight
    gated: bool = False  # a linear source's rows are only multiplied by a gate on their way
    rotates: bool = False  # each run of rows is a head's values, which are only averaged on their way

    @property
    def signed(self) -> bool:
        """Whether a scale may be negative, as it may not before a ReLU."""
        return self.rows is None or self.gated or self.rotates


@dataclass(frozen=True)
class Input:
    """One distinct input of a block's linears, which therefore share a Hessian."""

    readers: tuple[str, ...]  # the linears that all tokens pass
    fold: Fold | None = None  # None: it cannot be rescaled, and its readers get GPTQ alone
    expert_readers: tuple[str, ...] = ()  # the routed experts' linears
    bystanders: tuple[str, ...] = ()  # readers that are never quantized, such as a router
    per_expert: bool = False  # each routed expert makes one of its own

    @property
    def linears(self) -> tuple[str, ...]:
        return self.expert_readers + self.readers

    def of_expert(self, expert: int) -> "Input":
        """A `per_expert` input, with one expert's names."""
        fold = self.fold and replace(self.fold, source=numbered(self.fold.source, expert))
        return Input(tuple(numbered(name, expert) for name in self.expert_readers), fold, per_expert=True)


@dataclass(frozen=True)
class Experts:
    """The routed experts of a block."""

    module: str
    count: int
    per_token: int
    projections: tuple[str, ...]  # gate, up and down, or up and down
    router: str
    # Tensors in which a source may hold all the experts, by their names in the block, with the projections in each.
    stacks: tuple[tuple[str, tuple[int, ...]], ...] = ()
    transposed: bool = False  # a stack is [experts, inputs, outputs], where its shape does not tell

    def names(self, expert: int | str) -> tuple[str, ...]:
        return tuple(f"{self.module}.{expert}.{projection}" for projection in self.projections)


@dataclass(frozen=True)
class Block:
    """A decoder block, or a part of one; parts are joined with `+`. Inputs are in the order that data flows."""

    linears: tuple[Linear, ...] = ()
    inputs: tuple[Input, ...] = ()
    plain: tuple[tuple[str, tuple[int, ...]], ...] = ()  # name and shape of each tensor that is never quantized
    experts: Experts | None = None
    full_precision: tuple[str, ...] = ()  # plain tensors that are never rounded to 16 bit
    kept: tuple[str, ...] = ()  # the plain matrices that a server would quantize unless a skip list names them

    def __add__(self, other: "Block") -> "Block":
        return Block(
            self.linears + other.linears,
            self.inputs + other.inputs,
            self.plain + other.plain,
            self.experts or other.experts,
            self.full_precision + other.full_precision,
            self.kept + other.kept,
        )

    @property
    def values(self) -> Linear | None:
        """The linear that makes attention's values, if the block has one of its own."""
        return next((each for each in self.linears[::-1] if each.parts[-1].kv_heads), None)

    @property
    def down(self) -> Linear | None:
        """The routed experts' down projection, if it has any."""
        return next((each for each in self.linears[::-1] if each.routed), None)

    @property
    def cache_scales(self) -> tuple[str, ...]:
        """The names that the scales of its keys and of its values have, where a checkpoint holds them."""
        if self.values is None:
            return ()
        attention = self.values.name.rpartition(".")[0]
        return f"{attention}.k_scale", f"{attention}.v_scale"

    def at_widths(self, config: Config) -> "Block":
        """The block with the value that `config` has for each `width_key`."""
        linears = []
        for linear in self.linears:
            key = linear.width_key
            linears.append(linear.widened(config.size(key)) if key else linear)
        biases = {f"{linear.name}.bias": (linear.rows,) for linear in linears}
        plain = tuple((name, biases.get(name, shape)) for name, shape in self.plain)
        return replace(self, linears=tuple(linears), plain=plain)


@dataclass(frozen=True)
class Cache:
    """What a server keeps of each request for one block."""

    heads: int = 0  # KV heads. A latent is one, which every GPU holds
    head_values: int = 0  # for each token: a key and a value, or the latent
    window: int = 0  # the tokens that it keeps; 0: all
    latent: bool = False
    index_bytes: float = 0  # for each token on every GPU: a sparse attention's index, and compressed keys
    state_bytes: int = 0  # of a recurrent layer, whatever the length; the GPUs divide it
    state_values: int = 0  # the numbers in that state, for a server that keeps them in another dtype


def sliding_window(config: Config, index: int, default: int = 0, slides: bool = True) -> int:
    """A block's window, or 0. `slides` is what its family says of that block where `layer_types` does not."""
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and index < len(kinds):
        slides = kinds[index] == "sliding_attention"
    size = config.count("sliding_window") if "sliding_window" in config else default
    return size if slides and config.get("use_sliding_window", True) else 0


@dataclass(frozen=True)
class Family:
    """What holds for every model of one type."""

    title: str
    block: Callable[[Config, int], Block]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for an absent key
    _: KW_ONLY
    # Sizes that transformers leaves out of a text_config when they equal its defaults.
    nested_defaults: Mapping[str, int] = field(default_factory=dict)
    window: Callable[[Config, int], int] = sliding_window  # of a block's attention
    activation_key: str = "hidden_act"
    activation: str | None = "silu"  # that which servers assume; None: they read the config's
    sole_class: str = ""  # set where it has no classifiers or embedding models to quantize
    describes_drafts: bool = True  # `block` also describes its multi-token-prediction layers
    draft_modules: tuple[str, ...] = ()  # where those may lie, besides after the blocks
    older_names: tuple[tuple[str, str], ...] = ()  # (ours, as some engines read it)
    module_names: tuple[tuple[str, str], ...] = ()  # (in the files, in transformers' block)

    # What is known of it in other code. False means only that nothing is.
    differentiable: bool = True  # its blocks have gradients
    loads_in_transformers: bool = True  # its exports were tried there
    in_older_engines: bool = True  # engines list it by name, and those with transformers 4 serve it
    loader_known: bool = True  # we know every name and layout that vLLM's loader reads


@dataclass(frozen=True)
class Conversion:
    """A source that is exported as another family, whose blocks compute the same."""

    document: dict[str, Any]
    note: str
    renames: Renames = ()
    normalise_head: bool = False
    severity: Severity = "info"  # of the note: a warning where something is lost
