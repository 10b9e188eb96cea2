"""Every setting of a run, with its default. The command line, project files and the window all fill these."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bitlathe.core.errors import Refused

FormatName = Literal["awq", "gptq", "compressed-tensors", "fp8", "fp8-channel", "fp8-block"]
EngineName = Literal["vllm-0.35", "vllm-0.10", "vllm-0.5", "autoawq"]
MethodName = Literal["rtn", "awq", "gptq", "awq+gptq", "best"]
GroupSize = Literal["auto", 32, 64, 128]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """Build from a user's values, refusing bad ones in plain words."""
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
        return f"{name} cannot be {problem['input']!r}: {problem['msg'].replace('Input', 'it', 1)}."


class Target(Settings):
    """What is written, and what must be able to load it."""

    format: FormatName = "awq"
    group_size: GroupSize = "auto"
    bits: float | None = None  # None: 4 for integer formats, 8 for FP8
    activations: Literal["dynamic", "static"] = "dynamic"  # static: calibrated input scales, for `fp8`
    tp: int = Field(1, ge=1, le=1024)
    expert_parallel: bool = False
    engine: EngineName | None = None  # None: the newest that reads the format
    gpu: str = "any"
    skip: tuple[str, ...] = ()
    fix: bool = True


class Sampling(Settings):
    """Which text calibrates the model."""

    calibration: tuple[str, ...] = ()  # files, folders or Hub data sets; none: the starter text
    samples: int = Field(128, ge=1, le=1_000_000)
    seq_len: int = Field(512, ge=2, le=1_048_576)
    seed: int = Field(0, ge=0)
    shuffle: bool = True
    column: str | None = None
    chat_template: bool = True
    skip_bad_rows: bool = False
    trust_tokenizer_code: bool = False


class Job(Target, Sampling):
    """One whole run."""

    model: str = Field(min_length=1)  # a folder or a Hub id
    output: Path
    method: MethodName | None = None  # None: awq+gptq, or rtn for FP8
    device: str = "auto"  # or several, with commas: one worker on each
    workers: int = Field(1, ge=1, le=256)
    threads: int | None = Field(None, ge=1, le=4096)
    eval: bool = True
    overwrite: bool = False

    @property
    def chosen_method(self) -> MethodName:
        return self.method or ("rtn" if self.format.startswith("fp8") else "awq+gptq")

    @property
    def needs_calibration(self) -> bool:
        return self.chosen_method != "rtn" or self.activations == "static"
