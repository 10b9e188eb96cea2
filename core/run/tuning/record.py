"""What tuning saves after each step."""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import save_file

from bitlathe.core.methods.tuning import Descent
from bitlathe.core.project.workfolder import WorkFolder
from bitlathe.core.system.disk import write_atomically


class TuningFigures(BaseModel):
    text: str  # a digest of the samples
    kl_before: float  # on the held-out ones, as is the next
    kl: float  # the least so far
    rate: float = 0.0
    curvature: float = 0.0
    tokens: int = 0  # those that were stepped on
    trouble: str = ""  # why it ended early, other than by the held-out KL


class TuningRecord(NamedTuple):
    figures: TuningFigures
    descent: Descent

    @staticmethod
    def read(work: WorkFolder, done: int) -> "TuningRecord":
        with safe_open(record_path(work, done), "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return TuningRecord(TuningFigures.model_validate_json(file.metadata()["figures"]), Descent(**tensors))

    def write(self, work: WorkFolder, done: int) -> Path:
        metadata = {"figures": self.figures.model_dump_json()}
        return write_atomically(record_path(work, done), lambda path: save_file(vars(self.descent), path, metadata))


def record_path(work: WorkFolder, done: int) -> Path:
    return work.tuning / f"record-{done}"
