"""The one stream that the window, the terminal, the run log and the tests all read.

docs/reference/events.md is generated from the docstrings here, and from the comment on each field.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from bitlathe.core.settings import Job

LOG_VERSION = 1
Severity = Literal["info", "warning", "error"]
TextKind = Literal["general", "unused-rows", "eval-data"]  # the starter text's scoring part, or the user's own
TaskKind = Literal["short-answer", "number", "choice", "tool-call", "label"]
Outcome = Literal["as-good", "slightly-worse", "worse", "too-few-rows"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Finding(Record):
    """Something that the user should know: a fix, a fallback or a risk."""

    type: Literal["finding"] = "finding"
    code: str
    severity: Severity
    module: str = ""  # the layer that it is about
    message: str  # what happened, and what was done
    advice: str = ""  # what the user can do
    block: int | None = None
    setting: str = ""  # the setting that would change it
    allowed: bool = False  # it was an error, and `--allow` names its code

    def __str__(self) -> str:
        return f"{self.message} {self.advice}".rstrip()


class Started(Record):
    """The inputs were accepted. A resumed run goes on to repeat the events of its finished blocks."""

    type: Literal["started"] = "started"
    version: int = LOG_VERSION  # of the log's format
    release: str  # of bitlathe
    time: float  # seconds since the epoch
    job: Job  # every setting, by its project key
    family: str
    blocks: int
    resumed_blocks: int = 0  # those that were already finished
    method: str
    group_size: int | None
    device: str
    dtype: str  # in which the run computes
    workers: int = 1
    commits: dict[str, str] = {}  # the commit that each Hub id is pinned to


class Phase(Record):
    """What the run is busy with, and how far it is where that is known."""

    type: Literal["phase"] = "phase"
    name: Literal["download", "prepare", "measure", "quantize", "tune", "export", "evaluate"]
    detail: str = ""
    done: int = 0
    total: int = 0  # 0 if it is not known
    asking: bool = False  # `done` and `total` count the questions, which are the final check's last part


class LayerDone(Record):
    """One linear is quantized.

    An error is the squared output error over the squared output; where no data ran, the weights'.
    """

    type: Literal["layer"] = "layer"
    module: str
    block: int
    projection: str  # the name within its block, without an expert's number
    expert: int | None = None
    error: float  # on the calibration tokens, which flatter a method that was fitted to them
    rtn_error: float  # plain rounding's, on the same
    held_out_error: float | None = None  # on samples outside calibration, if any reached it
    held_out_rtn_error: float | None = None
    kl_estimate: float | None = None  # what it adds to the model's KL, after a backward pass
    tokens: int | None = None  # calibration tokens that reached it
    search: tuple[tuple[float, float], ...] = ()  # AWQ's exponents, each with its error over 0's
    damping: float | None = None  # GPTQ's
    bits: float | None = None  # where the run chose them
    block_type: str | None = None  # in a GGUF, such as Q4_K


class BlockDone(Record):
    """One block is finished and saved."""

    type: Literal["block"] = "block"
    block: int
    blocks: int
    seconds: float
    eta_seconds: float | None  # for the remaining blocks, once the run has warmed up
    check_seconds: float | None = None  # an estimate for the final check, which comes on top
    asking_seconds: float = 0  # the part of `check_seconds` that is for the questions
    tuning_seconds: float = 0.0  # an estimate for tuning, which comes between the blocks and the check
    memory_bytes: int  # peak so far: the GPU's where one is used, else the process's


class Scores(Record):
    """The export against the original, on general text."""

    kl: float
    perplexity: float
    source_perplexity: float
    top1: float  # the share of tokens at which both choose the same
    tokens: int

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.4f}, "
            f"perplexity {self.perplexity:.2f} (original {self.source_perplexity:.2f}), "
            f"top-1 agreement {self.top1:.1%}, on {self.tokens:,} tokens"
        )


class Figure(Record):
    value: float
    margin: float | None  # half of the 95% interval, given two samples or more


class Figures(Record):
    """How close one quantized model is to the original."""

    kl: Figure
    top1: Figure
    perplexity_change: Figure  # 0.02 is 2% above the original's


class ScoredToken(Record):
    text: str
    kl: float
    source_choice: str  # the token that the original found likeliest in its place
    export_choice: str


class Passage(Record):
    """A stretch of text on which the export differs much from the original."""

    before: str  # the end of the text that leads up to it
    tokens: tuple[ScoredToken, ...]


class TextAssessment(Record):
    """The export and plain rounding, each against the original, on one text."""

    text: TextKind
    answers_only: bool  # only the assistant's tokens were scored
    samples: int
    tokens: int
    source_perplexity: float
    export: Figures
    rounded: Figures | None  # plain rounding's, unless the export is plainly rounded
    kl_saved: Figure | None  # plain rounding's KL less the export's, sample by sample
    passages: tuple[Passage, ...] = ()  # the worst first; the user's are not published
    source: str = ""  # of `--eval-data`; not published
    pictures: bool = False  # these are the rows with pictures, which are scored apart from those without


class FlippedRow(Record):
    """A row that only one of the two models answers rightly."""

    place: str  # such as "line 3"
    question: str  # a long text is shortened, here and in the answers
    expected: str
    original: str
    export: str
    lost: bool  # it is the export that is wrong


class UnjudgedRow(Record):
    """A row that counts as neither right nor wrong."""

    place: str
    reason: str


class TaskAssessment(Record):
    """Both models' right answers on one source of `--eval-data`, or on one `--task`."""

    source: str  # published only if it is `standard`
    kind: TaskKind  # that of most rows
    rows: int  # those that were judged
    original_correct: int
    export_correct: int
    same_answers: int  # rows that both answer alike, rightly or not
    lost: int  # rows that only the original answers rightly
    gained: int  # rows that only the export does
    unjudged: int = 0
    standard: bool = False  # it is one of lm-evaluation-harness's own
    flipped_rows: tuple[FlippedRow, ...] = ()  # up to 100, the lost first; not published
    unjudged_rows: tuple[UnjudgedRow, ...] = ()  # up to 100; not published
    pictures: bool = False  # these are the rows with pictures, which are judged apart from those without


class Verdict(Record):
    """Whether the export does as well as the original."""

    outcome: Outcome
    basis: Literal["answers", "kl"]
    part: int | None  # which of `tasks`, or for KL of `assessments`, decided it; None if all tasks together
    low: float  # the 95% interval of the change in the share of right answers, or of the KL
    high: float
    more_rows: int | None = None  # about how many more would settle it, if they are too few and more would help


class Finished(Record):
    """The export is whole and in place."""

    type: Literal["finished"] = "finished"
    output: str
    seconds: float
    source_bytes: int
    size_bytes: int
    quantized_share: float  # of the parameters
    scores: Scores | None
    checks: tuple[str, ...]  # a sentence for each check that really ran
    serve_command: str
    other_commands: tuple[tuple[str, str], ...] = ()  # other ways to start it, each after its heading
    upload_command: str = ""  # empty after an error that was not allowed
    assessments: tuple[TextAssessment, ...] = ()
    loads: bool | None = None  # on the target, if that is known
    cautions: tuple[str, ...] = ()  # what whoever serves the export must know, a sentence each
    tasks: tuple[TaskAssessment, ...] = ()
    verdict: Verdict | None = None
    takes_pictures: bool = False  # the export can be shown pictures


class Failed(Record):
    """The run ended without an export."""

    type: Literal["failed"] = "failed"
    status: int  # the exit status: 2 refused, 1 failed, 130 stopped
    message: str
    setting: str = ""  # the setting that would change it


Event = Started | Phase | LayerDone | BlockDone | Finding | Finished | Failed
_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])


def parse_event(line: str | bytes) -> Event:
    """The inverse of `event.model_dump_json()`."""
    return _EVENT.validate_json(line)
