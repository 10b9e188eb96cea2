"""What is asked of a worker, and what comes back: the core's events, and a few other answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, TypeAdapter

from bitlathe.core.architecture.derivation import Derivation
from bitlathe.core.architecture.tensor_info import Headers
from bitlathe.core.checkpoint.files.finding_models import FoundModel
from bitlathe.core.events import Event, Failed, Finding, Record, TaskAssessment, TextAssessment, Verdict
from bitlathe.core.project.sweeps import Candidate, SweepEvent
from bitlathe.core.serving.options import ServerOptions, VerifyOptions
from bitlathe.core.serving.outcome import Verification
from bitlathe.core.settings import Job, Sampling, Target

# Hidden commands. They and each message's `type` keep their spelling, as other releases use them.
COMMAND, HOST_COMMAND, DETACHED_COMMAND = "_worker", "_host", "_kept"
# Raise this with any change here, or in Job, that the other side of a connection would misread.
PROTOCOL = 2
CHUNK_BYTES = 1 << 16
Answer = TypeVar("Answer", bound=Record)
OrderName = Literal["pause", "continue", "stop", "forget"]
# What is said in one turn of a chat: text, or OpenAI's parts, with each picture as a data URL.
Said = str | tuple[dict[str, Any], ...]
STOPPED = Failed(status=130, message="Stopped.")


class Inspect(Record):
    type: Literal["inspect"] = "inspect"
    model: str
    revision: str | None = None
    adapter: str | None = None
    download: bool = False


class Preview(Record):
    type: Literal["preview"] = "preview"
    model: str
    sampling: Sampling
    scoring: bool = False  # its sources are rows to score on, and only a failure comes back
    revision: str | None = None
    adapter: str | None = None


class Run(Record):
    type: Literal["run"] = "run"
    job: Job
    one_block: bool = False
    candidates: tuple[Candidate, ...] | None = None  # of a sweep; with none in it, the advice supplies them


class Generate(Record):
    type: Literal["generate"] = "generate"
    models: tuple[str, ...]  # one after another, so that only one is in memory
    prompt: Said
    history: tuple[tuple[str, Said], ...] = ()  # each turn before the prompt, with its role
    max_tokens: int
    trust_tokenizer_code: bool
    revision: str | None = None  # this and the adapter are the last model's, which is the original
    adapter: str | None = None
    chat_template: bool = True
    device: str = "auto"


class Evaluate(Record):
    type: Literal["evaluate"] = "evaluate"
    export: str
    job: Job  # its model is the original


class Check(Record):
    type: Literal["check"] = "check"
    model: str
    target: Target
    revision: str | None
    adapter: str | None
    as_json: bool
    as_is: bool
    as_source: bool
    layers: bool = False


class Serve(Record):
    """Answered by ServerReady. The server runs until the other side hangs up."""

    type: Literal["serve"] = "serve"
    export: str
    options: ServerOptions = ServerOptions()
    listen: str = "127.0.0.1"
    port: int | None = None
    host: str | None = None  # which the worker reaches itself, so that it can forward the port
    key: str = Field(default="", repr=False)  # only on its way to a host, which has not this machine's environment


class Verify(Record):
    type: Literal["verify"] = "verify"
    export: str
    server: ServerOptions = ServerOptions()
    options: VerifyOptions = VerifyOptions()
    as_planned: bool = False  # a server that `options` name is one of Serve's
    host: str | None = None  # as in Serve
    key: str = Field(default="", repr=False)


class AskServer(Record):
    type: Literal["ask-server"] = "ask-server"
    url: str
    turns: tuple[tuple[str, Said], ...]  # each with its role
    max_tokens: int
    key_variable: str = ""


class AuditCheckpoint(Record):
    type: Literal["audit"] = "audit"
    checkpoint: str
    target: Target


class Repair(Record):
    type: Literal["repair"] = "repair"
    checkpoint: str
    output: Path
    target: Target


class FindModels(Record):
    type: Literal["find-models"] = "find-models"
    words: str = ""  # to search the Hub for; with none, the models on disk are listed


class FindGpus(Record):
    type: Literal["find-gpus"] = "find-gpus"
    if_any_card: bool = False  # spare a machine that has none the import of torch


class SurveyHost(Record):
    """What a host has free, and whether an export may go to `output` there."""

    type: Literal["survey"] = "survey"
    output: Path
    source: Path | None = None
    overwrite: bool = False


class Browse(Record):
    type: Literal["browse"] = "browse"
    folder: str


class FollowRun(Record):
    """Begin a run that outlives this request, unless it has begun, and follow it.

    Orders may come after this.
    """

    type: Literal["attend"] = "attend"
    attempt: str = Field(pattern="^[0-9a-f]{32}$")
    job: Job | None
    candidates: tuple[Candidate, ...] | None = None  # as in `Run`
    seen: int = 0  # events that need not be sent again
    folder: Path | None = None


class Order(Record):
    order: OrderName


class Greeting(Record):
    """A host's first words. Every version must keep them as they are."""

    type: Literal["greeting"] = "greeting"
    protocol: int
    release: str


class Upload(Record):
    """A file or a folder for a host."""

    digest: str = Field(pattern="^[0-9a-f]{64}$")
    name: str
    sizes: dict[str, int]  # of its files, by their paths from `name` on, in the order in which they are sent


class OfferedUploads(Record):
    """The answer to a greeting. The request follows the files."""

    parcels: tuple[Upload, ...]  # the key that hosts of every release read


class WantedUploads(Record):
    """The answer to an offer. It is repeated as each upload arrives."""

    type: Literal["wanted"] = "wanted"
    paths: tuple[str, ...]  # of every upload, on the host
    missing: tuple[int, ...]


class WorkerState(Record):
    type: Literal["standing"] = "standing"
    pid: int
    paused: bool


class Ended(Record):
    type: Literal["ended"] = "ended"
    failure: Failed | None = None  # if the run's own events do not say how it ended
    diagnostics: str = ""


class HostRoom(Record):
    type: Literal["room"] = "room"
    free_memory: int
    free_disk: int
    problem: str = ""  # with the output
    neighbours: tuple[str, ...] = ()  # the names that are taken beside it
    cpu_flops: float = 0  # 0 from a release that does not measure it


class Listing(Record):
    type: Literal["listing"] = "listing"
    folder: str  # absolute
    folders: tuple[str, ...]
    files: tuple[str, ...]
    left_out: int  # for being too many
    free_disk: int


class SelfTest(Record):
    type: Literal["self-test"] = "self-test"
    device: str


class Gpu(Record):
    device: str  # such as cuda:1
    name: str
    free_bytes: int


class ModelsFound(Record):
    type: Literal["models"] = "models"
    models: tuple[FoundModel, ...]


class GpusFound(Record):
    type: Literal["gpus"] = "gpus"
    gpus: tuple[Gpu, ...] = ()  # those that torch can use
    fallback: tuple[Finding, ...] = ()  # why `auto` would take the CPU, though there is a card


class Inspected(Record):
    type: Literal["inspected"] = "inspected"
    document: dict[str, Any]  # config.json, as the export starts from it
    folder: Path | None = None  # None until the weights are on this machine
    weight_files: int = 0
    weight_bytes: int = 0
    headers: Headers | None = None  # only where there is a vision tower, whose size config.json does not give
    derivation: Derivation | None = None  # so that the window need not derive it, which takes torch and seconds
    config_only: bool = False  # there are no weights with it, and none to download
    refusal: str = ""  # why the model cannot even be planned
    problem: str = ""  # with the weights: the model can still be planned
    findings: tuple[Finding, ...] = ()
    side_findings: dict[str, tuple[Finding, ...]] = Field(default_factory=dict)  # of side files, by engine

    def findings_for(self, engine: str) -> tuple[Finding, ...]:
        return (*self.findings, *self.side_findings.get(engine, ()))


class Previewed(Record):
    type: Literal["previewed"] = "previewed"
    texts: tuple[str, ...]  # the first few samples, decoded
    thumbnails: tuple[tuple[str, ...], ...] = ()  # of those of them that have pictures, which come first; base64 JPEG
    lengths: dict[int, int]  # how many samples of text alone have each length
    picture_samples: int = 0
    pictures: int = 0
    rows_used: int
    rows_left_out: int
    columns: tuple[str, ...]
    findings: tuple[Finding, ...]


class Columns(Record):
    """The data's columns, when the user has to choose one."""

    type: Literal["columns"] = "columns"
    names: tuple[str, ...]


class GeneratedText(Record):
    type: Literal["text"] = "text"
    model: int  # its place in the request
    text: str


class ServerReady(Record):
    type: Literal["server-ready"] = "server-ready"
    server: str
    url: str  # from this machine
    own_url: str  # from the server's
    command: str
    usual_port: int
    key_variable: str
    has_key: bool


class Evaluated(Record):
    type: Literal["evaluated"] = "evaluated"
    assessments: tuple[TextAssessment, ...]
    tasks: tuple[TaskAssessment, ...]
    verdict: Verdict | None


class Checked(Record):
    type: Literal["checked"] = "checked"
    printed: str  # as `bitlathe check` lays it out
    serves: bool


class RepairEstimate(Record):
    """What a repair for one TP size would do."""

    tp: int
    steps: tuple[str, ...] = ()  # none: it would be a copy
    size_bytes: int = 0  # an estimate
    refusal: str = ""  # why there is no repair


class Audited(Record):
    type: Literal["audited"] = "audited"
    family: str
    format: str
    bits: int
    group_size: int | None
    size_bytes: int
    loads: bool | None  # None: not known
    fits: bool | None = None
    tp_sizes: tuple[int, ...]  # those at which it loads as it is
    layers: tuple[tuple[str, str, str], ...]  # each kind's name, shape on each GPU and kernel
    estimates: tuple[RepairEstimate, ...]  # the target's TP size among them
    findings: tuple[Finding, ...]
    settings: dict[str, Any] = Field(default_factory=dict)  # its quantization_config


FromHost = HostRoom | Listing | ModelsFound | WantedUploads | WorkerState | Ended
AboutModels = Inspect | Preview | Run | Generate | Evaluate | Check | AuditCheckpoint | Repair
AboutMachines = FindGpus | FindModels | SelfTest | SurveyHost | Browse
AboutServers = Serve | Verify | AskServer
Request = AboutModels | AboutServers | AboutMachines | FollowRun
FromModels = Inspected | Previewed | Columns | GeneratedText | Evaluated | Checked | Audited
Message = Event | SweepEvent | FromModels | ServerReady | Verification | GpusFound | FromHost
_REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="type")])
_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


@dataclass(frozen=True)
class Reply:
    """A request, and all that came of it."""

    request: Request
    answers: tuple[Message, ...]
    failure: Failed | None

    def answer(self, kind: type[Answer]) -> Answer | None:
        return next((each for each in self.answers if isinstance(each, kind)), None)


def as_line(message: Record) -> bytes:
    return message.model_dump_json().encode() + b"\n"


def parse_request(line: bytes) -> Request:
    return _REQUEST.validate_json(line)


def parse_message(line: bytes) -> Message:
    return _MESSAGE.validate_json(line)


def read_batches(stream: BufferedReader) -> Iterator[tuple[bytes, list[Message]]]:
    """Whole lines as they come, and their messages. A line torn by a kill is dropped."""
    pending = b""
    while chunk := stream.read1(CHUNK_BYTES):
        whole, newline, pending = (pending + chunk).rpartition(b"\n")
        batch = [parse_message(line) for line in whole.splitlines() if line.strip()]
        if batch:
            yield whole + newline, batch
