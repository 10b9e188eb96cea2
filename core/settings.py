"""Every setting, each declared once.

Options, project files, the window's forms, resuming and docs/reference/options.md follow from here.
The rules between settings, and the names of formats, engines and methods, are in planning/recipe.py.
"""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from bitlathe.core.errors import Refused

# A form of the window.
Page = Literal["model", "output", "server", "export", "data", "sampling", "machine", "ending"]
Resume = Literal[
    "fixed",  # an unfinished run is refused if its value has changed
    "derived",  # refused only if what follows from it has: the plan, the model's files or the calibration tokens
    "free",  # it may change
]
Quant = Literal[
    "BF16",
    "Q8_0",
    "Q6_K",
    "Q5_K_M",
    "Q5_K_S",
    "Q4_K_M",
    "Q4_K_S",
    "Q4_0",
    "IQ4_NL",
    "IQ4_XS",
    "Q3_K_L",
    "Q3_K_M",
    "IQ3_M",
    "Q3_K_S",
    "IQ3_XXS",
    "Q2_K",
    "IQ2_M",
    "IQ2_XS",
    "IQ2_XXS",
]
# ByteSize alone would take a size with no unit, and pass over whatever follows one.
_SIZE = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*([kmgt])(ib|b|)\s*", re.IGNORECASE)
_MEMORY = re.compile(r"\s*([0-9]{1,7}(?:\.[0-9]{1,9})?)\s*(?:([mg])i?b?)?\s*", re.IGNORECASE)
_BYTE_SIZE = TypeAdapter(ByteSize)
USUAL_SAMPLES = 128
_GGUF_ENGINES = ("llama.cpp", "ollama")  # they read nothing else, so naming one chooses the format


@dataclass(frozen=True)
class Setting:
    label: str
    page: Page
    resume: Resume
    help: str
    metavar: str = "N"
    # It is a path, or else names this on the Hugging Face Hub.
    hub: Literal["model", "data"] | None = None
    hint: str = ""  # for an empty field


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """Settings from a user's values, refusing bad ones in plain words."""
        try:
            return cls(**values)
        except ValidationError as error:
            raise Refused(" ".join(cls._explain(problem) for problem in error.errors())) from None

    @classmethod
    def _explain(cls, problem: Any) -> str:
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            nearest = get_close_matches(name, cls.model_fields, n=1)
            return f"There is no setting {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else ".")
        if problem["type"] == "missing":
            return f"The setting {name!r} is missing."
        reason = problem["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
        return f"{name} cannot be {problem['input']!r}: {reason}."


class Target(Settings):
    """What is written, and what must be able to load it."""

    engine: Annotated[
        str | None,
        Setting(
            "Engine",
            "server",
            "derived",
            "The server that must load the export; by default the newest that can.",
            "NAME",
        ),
    ] = None
    gpu: Annotated[
        str,
        Setting(
            "Serving GPU",
            "server",
            "derived",
            "The serving GPU, such as H100, or cpu or apple; any means SM 80 to 90, or to 120 for NVFP4.",
            "NAME",
        ),
    ] = "any"
    gpu_memory: Annotated[
        str | None,
        Setting(
            "GPU memory",
            "server",
            "free",
            "Each serving GPU's memory, such as 24GB; by default the named GPU's.",
            "SIZE",
            hint="As sold",
        ),
    ] = None
    context: Annotated[
        int | None,
        Setting(
            "Context",
            "server",
            "free",
            "The tokens of one request, which the KV cache must hold.",
        ),
    ] = Field(None, ge=1, le=1 << 30)
    tp: Annotated[
        int,
        Setting("TP size", "server", "derived", "How many GPUs the server splits each layer across."),
    ] = Field(1, ge=1, le=1024)
    pp: Annotated[
        int,
        Setting(
            "Pipeline stages",
            "server",
            "free",
            "How many runs of blocks the server makes, each on its own TP GPUs.",
        ),
    ] = Field(1, ge=1, le=1024)
    expert_parallel: Annotated[
        bool,
        Setting("Expert parallelism", "server", "derived", "The server gives each GPU whole experts."),
    ] = False
    format: Annotated[
        str,
        Setting(
            "Format",
            "export",
            "fixed",
            "How the weights are stored, which decides the kernels.",
            "NAME",
        ),
    ] = "awq"
    quant: Annotated[
        Quant | None,
        Setting(
            "Quant",
            "export",
            "fixed",
            "GGUF's mix of types, as llama-quantize names it; by default Q4_K_M.",
            "NAME",
        ),
    ] = None
    attention_format: Annotated[
        str | None,
        Setting(
            "Attention",
            "export",
            "fixed",
            "Another format for the attention layers alone.",
            "NAME",
        ),
    ] = None
    bits: Annotated[
        float | None,
        Setting(
            "Bits",
            "export",
            "derived",
            "Bits for each weight; by default the format's. More are closer, and larger.",
            "B",
        ),
    ] = None
    zero_points: Annotated[
        bool,
        Setting(
            "Zero points",
            "export",
            "fixed",
            "Give compressed-tensors asymmetric groups, as AWQ has.",
        ),
    ] = False
    size: Annotated[
        str | None,
        Setting(
            "Size",
            "export",
            "derived",
            "Mix widths so that the weights fit this size, such as 12GB or 11.5GiB.",
            "SIZE",
            hint="Such as 12GB",
        ),
    ] = None
    head_bits: Annotated[
        Literal[2, 3, 4, 5, 6, 8, 16] | None,
        Setting(
            "Head bits",
            "export",
            "derived",
            "Bits for the layer that scores the next token.",
            "B",
        ),
    ] = None
    activations: Annotated[
        Literal["dynamic", "static"],
        Setting(
            "Activations",
            "export",
            "fixed",
            "Static FP8 stores input scales from the calibration text.",
            "KIND",
        ),
    ] = "dynamic"
    kv_cache: Annotated[
        Literal["auto", "fp8"],
        Setting(
            "KV cache",
            "export",
            "fixed",
            "fp8 halves the server's KV cache, with scales from the calibration text.",
            "KIND",
        ),
    ] = "auto"
    method: Annotated[
        str | None,
        Setting(
            "Method",
            "export",
            "derived",
            "How values are chosen, which decides quality and time, never what loads.",
            "NAME",
        ),
    ] = None
    group_size: Annotated[
        Literal["auto", 32, 64, 128],
        Setting(
            "Group size",
            "export",
            "derived",
            "How many weights share a scale. Fewer are more exact.",
            "SIZE",
        ),
    ] = "auto"
    skip: Annotated[
        tuple[str, ...],
        Setting(
            "Keep in 16 bit",
            "export",
            "derived",
            "Layers to leave unquantized, such as down_proj.",
            "PATTERN",
        ),
    ] = ()
    fix: Annotated[
        bool,
        Setting(
            "Fix misaligned layers",
            "export",
            "derived",
            "Apply the cheapest fix for layers that would not load, instead of refusing.",
        ),
    ] = True
    allow: Annotated[
        tuple[str, ...],
        Setting(
            "Allow",
            "ending",
            "free",
            "Let errors with this code pass, though they would refuse the job.",
            "CODE",
        ),
    ] = ()

    @model_validator(mode="before")
    @classmethod
    def _implied_format(cls, values: Any) -> Any:
        if isinstance(values, dict) and (values.get("quant") or values.get("engine") in _GGUF_ENGINES):
            return {"format": "gguf", **values}
        return values

    @field_validator("quant", mode="before")
    @classmethod
    def _in_capitals(cls, quant: object) -> object:
        """Ollama's tags spell them as q4_K_M."""
        return quant.upper() if isinstance(quant, str) else quant

    @field_validator("size")
    @classmethod
    def _has_a_unit(cls, size: str | None) -> str | None:
        if size is not None and not (_SIZE.fullmatch(size) and re.search("[1-9]", size)):
            raise ValueError("it should be a number above 0 with a unit, such as 12GB, 11.5GiB or 800MB")
        return size

    @field_validator("gpu_memory", mode="before")
    @classmethod
    def _is_gigabytes(cls, memory: object) -> object:
        if type(memory) in (int, float):
            memory = f"{memory:g}"
        if isinstance(memory, str) and not (_MEMORY.fullmatch(memory) and re.search("[1-9]", memory)):
            raise ValueError("it should be a number above 0, such as 24, 24GB or 23028MiB")
        return memory

    @property
    def gpu_memory_bytes(self) -> int | None:
        """Cards are sold in powers of two, so GB is GiB here."""
        match = _MEMORY.fullmatch(self.gpu_memory or "")
        if not match:
            return None
        number, prefix = match.groups(default="G")
        return _in_bytes(number, f"{prefix}iB")

    @property
    def size_bytes(self) -> int | None:
        match = _SIZE.fullmatch(self.size or "")
        if not match:
            return None
        number, prefix, ending = match.groups()
        return max(1, _in_bytes(number, prefix + (ending or "B")))  # 12G is 12GB


def _in_bytes(number: str, unit: str) -> int:
    """ByteSize truncates, which would leave 4.1GB a byte short, so it is given the unit alone."""
    return round(float(number) * _BYTE_SIZE.validate_python(f"1{unit}"))


class Sampling(Settings):
    """Which text calibrates the model. A run that needs none ignores these."""

    calibration: Annotated[
        tuple[str, ...],
        Setting(
            "Calibration text",
            "data",
            "derived",
            "Files, folders or data sets like the model's work; else the starter text.",
            "SOURCE",
            hub="data",
        ),
    ] = ()
    samples: Annotated[
        int | None,
        Setting(
            "Samples",
            "sampling",
            "fixed",
            "How many pieces of text to run. More take longer and are steadier; by default 128 or more, by the model.",
            hint="By the model",
        ),
    ] = Field(None, ge=1, le=1_000_000)
    seq_len: Annotated[
        int,
        Setting("Sample length", "sampling", "fixed", "The most tokens in one sample.", "L"),
    ] = Field(512, ge=2, le=1_048_576)
    seed: Annotated[
        int,
        Setting("Seed", "sampling", "fixed", "Decides which samples are drawn.", "S"),
    ] = Field(0, ge=0)
    column: Annotated[
        str | None,
        Setting(
            "Column",
            "sampling",
            "derived",
            "The data's column that holds the text, if it is not obvious.",
            "NAME",
        ),
    ] = None
    encoding: Annotated[
        str | None,
        Setting(
            "Encoding",
            "sampling",
            "derived",
            "The encoding of the data's files, if it is guessed wrong.",
            "NAME",
        ),
    ] = None
    shuffle: Annotated[
        bool,
        Setting(
            "Draw at random",
            "sampling",
            "derived",
            "Draw from all over the data, not from its start.",
        ),
    ] = True
    chat_template: Annotated[
        bool,
        Setting(
            "Use the chat template",
            "sampling",
            "derived",
            "Write chats out as the model expects them.",
        ),
    ] = True
    pictures: Annotated[
        bool,
        Setting(
            "Use the rows' pictures",
            "sampling",
            "derived",
            "Give rows' pictures to a model that takes them; else only their text is read.",
        ),
    ] = True
    fetch_pictures: Annotated[
        bool,
        Setting(
            "Fetch pictures from the web",
            "sampling",
            "derived",
            "Fetch the pictures that rows name by web addresses.",
        ),
    ] = False
    skip_bad_rows: Annotated[
        bool,
        Setting(
            "Skip unreadable rows",
            "sampling",
            "derived",
            "Leave out and count unreadable rows, instead of stopping.",
        ),
    ] = False
    trust_tokenizer_code: Annotated[
        bool,
        Setting(
            "Run the tokenizer's code",
            "sampling",
            "derived",
            "Run the Python code that came with the model's tokenizer.",
        ),
    ] = False

    @property
    def sample_count(self) -> int:
        """A run settles `samples` for its model first. See planning/sample_count.py."""
        return self.samples or USUAL_SAMPLES


class Job(Target, Sampling):
    """One whole run."""

    model: Annotated[
        str,
        Setting(
            "Model",
            "model",
            "derived",
            "A folder with config.json and the weights, or a Hub id.",
            hub="model",
        ),
    ] = Field(min_length=1)
    revision: Annotated[
        str | None,
        Setting(
            "Revision",
            "model",
            "derived",
            "A branch, tag or commit of a model on the Hub.",
            "REV",
            hint="main",
        ),
    ] = Field(None, min_length=1)
    adapter: Annotated[
        str | None,
        Setting(
            "LoRA adapter",
            "model",
            "fixed",
            "A LoRA adapter's folder or Hub id. It is merged as each block is read.",
            "FOLDER_OR_ID",
            hub="model",
        ),
    ] = Field(None, min_length=1)
    output: Annotated[
        Path,
        Setting(
            "Output folder",
            "output",
            "free",
            "A new or empty folder. The export appears there once it is whole.",
        ),
    ]
    device: Annotated[
        str,
        Setting(
            "Device",
            "machine",
            "free",
            "Where to compute: auto, cpu, cuda or cuda:N; to quantize, also several GPUs.",
            "D",
        ),
    ] = "auto"
    workers: Annotated[
        int,
        Setting("Workers", "machine", "free", "Processes that share the run, with one GPU each."),
    ] = Field(1, ge=1, le=256)
    threads: Annotated[
        int | None,
        Setting(
            "CPU threads",
            "machine",
            "free",
            "CPU threads for each worker; by default all cores are used.",
        ),
    ] = Field(None, ge=1, le=4096)
    measurements: Annotated[
        Path | None,
        Setting(
            "Measurements",
            "machine",
            "derived",
            "An earlier export's measurements, which spare the measuring pass.",
            "FILE",
        ),
    ] = None
    compare_mixes: Annotated[
        bool,
        Setting(
            "Compare mixes",
            "machine",
            "free",
            "For a size or exl2, solve three mixes of precisions on some of the samples, and use the best on others.",
        ),
    ] = True
    tune: Annotated[
        Literal["auto", "always", "never"],
        Setting(
            "Tune after solving",
            "machine",
            "free",
            "With the method best, adjust scales, norms and routers on further text; auto does so under 4 bits.",
            "WHEN",
        ),
    ] = "auto"
    eval: Annotated[
        bool,
        Setting(
            "Score the export",
            "ending",
            "free",
            "Compare the export with the original on held-out text.",
        ),
    ] = True
    eval_data: Annotated[
        tuple[str, ...],
        Setting(
            "Score on",
            "ending",
            "free",
            "Rows of your own task. Those that hold an answer are asked of both models.",
            "SOURCE",
            hub="data",
            hint="Unused calibration rows",
        ),
    ] = ()
    task: Annotated[
        tuple[str, ...],
        Setting(
            "Standard tasks",
            "ending",
            "free",
            "A task of lm-evaluation-harness to score on, such as arc_easy or gsm8k.",
            "NAME",
            hint="Such as arc_easy",
        ),
    ] = ()
    eval_rows: Annotated[
        int,
        Setting("Rows of each task", "ending", "free", "The most rows of one task that the models are asked."),
    ] = Field(1000, ge=1, le=1_000_000)
    overwrite: Annotated[
        bool,
        Setting(
            "Replace an earlier export",
            "ending",
            "free",
            "Replace an earlier bitlathe export, once the new one is whole.",
        ),
    ] = False
    restart: Annotated[
        bool,
        Setting(
            "Start again if need be",
            "ending",
            "free",
            "Discard an unfinished run that cannot be resumed.",
        ),
    ] = False

    def without_consent(self) -> Self:
        """The job as it is taken from a file, which cannot allow code to run or addresses to be fetched."""
        return self.model_copy(update={"trust_tokenizer_code": False, "fetch_pictures": False})


def _declared() -> dict[str, Setting]:
    found = {}
    for name, field in Job.model_fields.items():
        (found[name],) = (each for each in field.metadata if isinstance(each, Setting))
    pages = get_args(Page)
    return dict(sorted(found.items(), key=lambda item: pages.index(item[1].page)))


SETTINGS = _declared()  # in the order in which they are shown
# The settings that may not change on resuming, with their defaults.
FIXED = {name: Job.model_fields[name].default for name in SETTINGS if SETTINGS[name].resume == "fixed"}


def on_page(*pages: Page) -> list[str]:
    return [name for name, setting in SETTINGS.items() if setting.page in pages]


def listed_values(name: str) -> tuple[Any, ...]:
    """The values that a setting's own type lists, if it does."""
    literals = [part for part in _alternatives(name) if get_origin(part) is Literal]
    return tuple(value for literal in literals for value in get_args(literal))


def kinds(name: str) -> set[type]:
    """The types that a setting's value may have, such as {int, NoneType} or {tuple}."""
    plain = {get_origin(part) or part for part in _alternatives(name) if get_origin(part) is not Literal}
    return plain | set(map(type, listed_values(name)))


def _alternatives(name: str) -> tuple[Any, ...]:
    annotation = Job.model_fields[name].annotation
    return get_args(annotation) if type(None) in get_args(annotation) else (annotation,)


PATH_SETTINGS = [name for name, each in SETTINGS.items() if each.hub or Path in kinds(name)]


def option_words(name: str, value: object) -> list[str]:
    """A setting as the command line takes it."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    words = []
    for each in value if isinstance(value, tuple) else [value]:
        words += [f"--{flag}", f"{each:g}" if isinstance(each, float) else str(each)]
    return words
