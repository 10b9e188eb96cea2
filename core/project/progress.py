"""`progress.json`: the one record of how far a run has come."""

import json
from pathlib import Path

from pydantic import BaseModel, JsonValue

from bitlathe.core import __version__
from bitlathe.core.errors import Refused
from bitlathe.core.network.batching import Batching
from bitlathe.core.project.output import PROGRESS_NAME

WORK_VERSION = 3
BACKWARD, MEASURE, QUANTIZE = "backward", "measure", "quantize"  # the stages that save progress
COMPARE = "compare"
TUNE, STORE_TUNED = "tune", "store-tuned"
Inputs = dict[str, JsonValue]


class StageProgress(BaseModel):
    done: int = 0  # its steps whose results are saved. A step is one block of one pass
    finished: bool = False  # nothing is left, and a resumed run skips it
    shares: int = 1  # into how many files the backward pass deals its samples


class Progress(BaseModel):
    version: int = WORK_VERSION
    release: str = __version__
    inputs: Inputs  # everything that decides the result, by a name fit for a message
    batching: Batching
    device: str
    dtype: str  # of the hidden states
    lengths: list[list[int]]  # for each worker, of the samples in its file of hidden states
    commits: dict[str, str] = {}  # by Hub id, that which the run began with
    seconds: float = 0.0
    # Since version 2:
    digests: dict[str, str] = {}  # of every file that resuming trusts, by its path in the folder
    sources: dict[int, str] = {}  # for each finished block, a digest of the weights that it read
    numbers: list[list[int]] = []  # as `lengths`, each sample's place among the run's, if known
    blames_model: bool = False  # the run failed on the model's values, so expect a new copy of it
    # Since version 3, whose `sources` are digests of the stored bytes:
    stages: dict[str, StageProgress] = {}  # by name
    stamps: str = ""  # a digest of the sizes and times of the model's files
    held_out: str = ""  # a digest of the held-out samples, if their states are saved

    def stage(self, name: str) -> StageProgress:
        return self.stages.get(name, StageProgress())

    def with_stage(self, name: str, stage: StageProgress) -> "Progress":
        return self.changed(stages=self.stages | {name: stage})

    def changed(self, **fields: object) -> "Progress":
        return self.model_copy(update=fields)

    @property
    def blocks_done(self) -> int:
        """The block that the saved states enter. After damage, later blocks may be finished too."""
        return self.stage(QUANTIZE).done

    @property
    def leading_blocks(self) -> int:
        """How many blocks are finished before the first that is not."""
        return next(index for index in range(len(self.sources) + 1) if index not in self.sources)


def load_progress(work: Path) -> Progress | None:
    """An older version keeps its number, as the rest of its migration needs the model."""
    try:
        document = json.loads((work / PROGRESS_NAME).read_bytes())
        if document["version"] > WORK_VERSION:
            raise Refused(f"The unfinished run in {work} is from a newer bitlathe. Upgrade to resume it.")
        if "blocks_done" in document:  # versions 1 and 2
            document["stages"] = {QUANTIZE: {"done": document["blocks_done"]}}
        return Progress.model_validate(document)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, RecursionError):
        reason = f"The work folder {work} is damaged: {PROGRESS_NAME} cannot be read."
        raise cannot_resume(reason) from None


def cannot_resume(reason: str) -> Refused:
    return Refused(f"{reason} To discard that run and start again, add --restart.", "restart")
