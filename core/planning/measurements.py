"""What the measuring pass found, as the file that an export carries so that another size needs no second pass."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError, field_validator

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.checkpoint.files.documents import read_document
from bitlathe.core.errors import Refused
from bitlathe.core.formats.exl2.layout import WIDTHS
from bitlathe.core.formats.tensor_types import TensorTypes

MEASUREMENTS_NAME = "bitlathe-measurements.json"
VERSION = 2  # adds named types. A file without any is still written as version 1
MAX_BYTES = 64 << 20
_USUAL_NAME = re.compile(r"(adapter_|pytorch_)?(config|model)(-\d+-of-\d+)?\.(json|safetensors|bin)")
Amount = Annotated[float, Field(ge=0, le=1e100, allow_inf_nan=False)]


class KlEstimate(BaseModel):
    """What rounding adds to the model's KL, for one linear or for that projection in all of a block's experts."""

    kl: tuple[Amount, ...] = Field(min_length=len(WIDTHS), max_length=len(WIDTHS))  # for each token, at each of WIDTHS
    shares: tuple[Amount, ...] = Field(min_length=1)  # of that, for each group, the largest first
    types: dict[str, Amount] = {}  # like `kl`, by the name of a type

    def at(self, bits: int) -> float:
        return 0.0 if bits == 16 else self.kl[WIDTHS.index(bits)]

    def shares_of(self, groups: int) -> list[float]:
        """Padding adds groups of zeros, and which padding was measured depends on the target."""
        return [*self.shares, *[0.0] * groups][:groups]


class Measurements(BaseModel):
    version: int = 1
    model: dict[str, str]  # a digest for each of its files
    calibration: str  # a digest of the tokens
    blocks: list[dict[str, KlEstimate]]  # during the pass, only the first blocks
    tables: dict[str, dict[str, Amount]] = {}  # the KL of the head and of the embedding, by tensor and type

    @field_validator("model")
    @classmethod
    def _without_own_names(cls, digests: dict[str, str]) -> dict[str, str]:
        """An export publishes this, so a weight file that its user named goes by its digest."""
        return {name if _USUAL_NAME.fullmatch(name) else digest: digest for name, digest in digests.items()}

    def covers(self, architecture: Architecture) -> bool:
        wanted = [{linear.name for linear in block.linears} for block in architecture.blocks]
        return [set(block) for block in self.blocks] == wanted

    def has_types(self, names: Collection[str]) -> bool:
        """Whether every linear and table was measured in some of these, from which `in_all` infers the others."""
        measured = [*(each.types for block in self.blocks for each in block.values()), *(self.tables.values() or [{}])]
        return all(each.keys() & names for each in measured)

    def in_all(self, types: TensorTypes) -> "Measurements":
        """A type that is newer than the measurements gets the KL of the nearest, times their usual errors' ratio."""
        usual = {name: types.usual_error(name) for name in types.names}

        def completed(kls: dict[str, float]) -> dict[str, float]:
            known, inferred = [name for name in usual if kls.get(name)], {}
            for name in usual.keys() - kls.keys():
                nearest = min(known, key=lambda each: abs(math.log(usual[each] / usual[name])), default=None)
                inferred[name] = kls[nearest] * usual[name] / usual[nearest] if nearest else 0.0
            return kls | inferred

        blocks = []
        for block in self.blocks:
            blocks.append(
                {name: each.model_copy(update={"types": completed(each.types)}) for name, each in block.items()}
            )
        tables = {name: completed(kls) for name, kls in self.tables.items()}
        return self.model_copy(update={"blocks": blocks, "tables": tables})

    def as_json(self) -> str:
        if self.version > 1:
            return self.model_dump_json()
        return self.model_dump_json(exclude={"tables": True, "blocks": {"__all__": {"__all__": {"types"}}}})


def read_measurements(path: Path) -> Measurements:
    """`path` is the file, or an export that holds it."""
    path = path / MEASUREMENTS_NAME if path.is_dir() else path
    remedy = "Name an export that was fitted to a size, or leave --measurements out to measure again."
    try:
        document = read_document(path, MAX_BYTES)
    except Refused as error:
        raise Refused(f"{str(error).rpartition('. ')[0]}. {remedy}") from None  # its remedy is for a model's files
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise Refused(f"{path} is from a newer bitlathe. Upgrade, or leave --measurements out to measure again.")
    try:
        return Measurements.model_validate(document | {"version": version})
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise Refused(f"{path} does not hold bitlathe's measurements ({place}: {problem['msg']}). {remedy}") from None


def beside(output: Path) -> Iterator[tuple[Path, Measurements]]:
    """The readable measurements of the exports in the same folder as `output`."""
    with suppress(OSError):
        for path in sorted(output.parent.glob(f"*/{MEASUREMENTS_NAME}")):
            with suppress(Refused):
                yield path, read_measurements(path)
