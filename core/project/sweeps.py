"""A sweep: several candidates of one job, its events, and its record in the sweep's folder."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.architecture.tensor_info import Headers
from bitlathe.core.errors import Refused
from bitlathe.core.events import Event, Failed, Finished, Record
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.settings import Job, Target, option_words
from bitlathe.core.system.disk import write_atomically

RECORD_NAME, REPORT_NAME = "bitlathe-sweep.json", "sweep.html"
RECORD_VERSION = 1
MOST_CANDIDATES = 32
NAME_LENGTH = 60
_SELF_EXPLAINING = ("format", "quant", "method", "engine")  # a folder's name gives only their values


class Candidate(Record):
    """The settings in which one export differs from the sweep's job."""

    settings: dict[str, Any]

    @classmethod
    def checked(cls, settings: Mapping[str, Any]) -> Self:
        for name in settings:
            if name in Job.model_fields and name not in Target.model_fields:
                flag = f"--{name.replace('_', '-')}"
                raise Refused(f"All candidates share {flag}. Give it once, outside --candidate.")
        target = Target.checked(**settings)
        return cls(settings={name: getattr(target, name) for name in settings})

    @property
    def options(self) -> str:
        """The settings as the command line takes them."""
        words = (word for name, value in self._typed() for word in option_words(name, value))
        return shlex.join(words)

    @property
    def name(self) -> str:
        """The name of its folder."""
        words: list[str] = []
        for name, value in self._typed():
            flag, *values = option_words(name, value) or [""]
            words += values if name in _SELF_EXPLAINING else [flag, *values[::2]]
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join(words))
        return name[:NAME_LENGTH].strip("-.") or "default"

    def job(self, shared: Job) -> Job:
        """`shared.output` is the sweep's folder."""
        allow = (*shared.allow, *self.settings.get("allow", ()))
        own = {"output": shared.output / self.name, "allow": allow}
        return Job.checked(**shared.model_dump(exclude_defaults=True) | self.settings | own)

    def _typed(self) -> list[tuple[str, Any]]:
        """JSON has turned tuples into lists."""
        values = ((name, value) for name, value in self.settings.items() if value is not None)
        return [(name, tuple(value) if isinstance(value, list) else value) for name, value in values]


def advised_candidates(architecture: Architecture, target: Target, headers: Headers | None = None) -> list[Candidate]:
    """About three that serve on the target. Each names its format, and what else differs from the target."""
    from bitlathe.core.planning.recommendation import sweep_candidates  # which reading a sweep's events does without

    found = []
    for settings in sweep_candidates(architecture, target, headers):
        if target.method in Recipe(Target.checked(**settings)).format.methods:
            settings = settings | {"method": target.method}
        own = {name: value for name, value in settings.items() if name == "format" or value != getattr(target, name)}
        found.append(Candidate.checked(own))
    return found


def check_candidates(candidates: Sequence[Candidate]) -> None:
    if len(candidates) > MOST_CANDIDATES:
        raise Refused(f"A sweep takes at most {MOST_CANDIDATES} candidates, not {len(candidates)}. Leave some out.")
    named: dict[str, Candidate] = {}
    for each in candidates:
        other = named.setdefault(each.name.casefold(), each)
        if other is not each:
            raise Refused(
                f"The candidates '{other.options}' and '{each.options}' would share the folder {each.name}. "
                "Leave one out, or put what differs first."
            )


class SweepStarted(Record):
    """The candidates are known. Each one's events follow, wrapped in a `CandidateEvent`."""

    type: Literal["sweep"] = "sweep"
    output: str
    candidates: tuple[Candidate, ...]


class CandidateEvent(Record):
    """An event of one candidate's run. Each run ends with `Finished` or `Failed`."""

    type: Literal["candidate"] = "candidate"
    name: str  # of the candidate's folder
    event: Annotated[Event, Field(discriminator="type")]


class CandidateResult(Record):
    candidate: Candidate
    finished: Finished | None = None
    failed: Failed | None = None  # with `finished`, if the export was written in spite of an error


class SweepFinished(Record):
    """Every candidate has ended, and at least one has an export."""

    type: Literal["swept"] = "swept"
    output: str
    outcomes: tuple[CandidateResult, ...]
    recommended: str | None  # a candidate's name
    reason: str  # the rule by which it was chosen, or why none was
    report: str  # the path of the page with the table and the plot


SweepEvent = SweepStarted | CandidateEvent | SweepFinished


class Begun(BaseModel):
    """The run by which a candidate's export is known again."""

    inputs: str  # a digest of all that decides its bytes and its figures
    time: float  # as in the first event of its log


class SweepRecord(BaseModel):
    version: int = RECORD_VERSION
    commits: dict[str, str] = {}  # by Hub id, that which the sweep began with
    begun: dict[str, Begun] = {}  # by the candidate's name

    @classmethod
    def load(cls, folder: Path) -> Self:
        """An empty record for a new or empty folder. Any other folder without one is refused."""
        try:
            if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
                return cls()
            record = cls.model_validate_json((folder / RECORD_NAME).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise Refused(
                f"{folder} is not empty and holds no sweep. Choose a new or empty folder.", "output"
            ) from None
        except ValidationError:
            raise Refused(f"{folder / RECORD_NAME} is damaged. Choose a new folder for the sweep.", "output") from None
        except OSError as error:
            raise Refused(f"Cannot use {folder}: {error.strerror}. Choose another folder.", "output") from None
        if record.version > RECORD_VERSION:
            raise Refused(f"{folder} holds a sweep of a newer bitlathe. Upgrade, or choose another folder.", "output")
        return record

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / RECORD_NAME, self.model_dump_json(indent=1))
