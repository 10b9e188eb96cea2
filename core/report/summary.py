"""A run's events, folded into what the window and the report show."""

import heapq
import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from bitlathe.core.events import BlockDone, Event, Failed, Finding, Finished, LayerDone, Phase, Started

SEVERITY_ORDER = {"error": 0, "warning": 1, "info": 2}


class Layer(NamedTuple):
    """A LayerDone, made light: a large run holds tens of thousands."""

    module: str
    block: int
    projection: str
    expert: int | None
    error: float
    rtn_error: float
    tokens: int | None
    search: tuple[tuple[float, float], ...]
    damping: float | None
    bits: float | None

    @property
    def badness(self) -> float:
        """Orders layers by error, with NaN as the worst."""
        return math.inf if math.isnan(self.error) else self.error


@dataclass
class Cell:
    """One projection of one block: a single layer, or one for each expert."""

    worst: Layer
    layers: list[Layer] = field(default_factory=list)


@dataclass
class RunSummary:
    started: Started | None = None
    phase: Phase | None = None
    finished: Finished | None = None
    failed: Failed | None = None
    blocks: list[BlockDone] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    cells: dict[tuple[int, str], Cell] = field(default_factory=dict)
    errors: "array[float]" = field(default_factory=lambda: array("d"))  # block, error, rtn_error for each layer
    projections: dict[str, None] = field(default_factory=dict)  # in the order first seen
    bits: set[float] = field(default_factory=set)  # all that layers were given, in a run that chose them

    def add(self, event: Event) -> None:
        match event:
            case LayerDone():
                self._add_layer(Layer(*(getattr(event, name) for name in Layer._fields)))
            case Started():
                self.started = event
            case Phase():
                self.phase = event
            case BlockDone():
                self.blocks.append(event)
            case Finding():
                self.findings.append(event)
            case Finished():
                self.finished = event
            case Failed():
                self.failed = event

    def _add_layer(self, layer: Layer) -> None:
        self.layers.append(layer)
        self.errors.extend((layer.block, layer.error, layer.rtn_error))
        self.projections[layer.projection] = None
        if layer.bits is not None:
            self.bits.add(layer.bits)
        cell = self.cells.setdefault((layer.block, layer.projection), Cell(layer))
        cell.layers.append(layer)
        if layer.badness > cell.worst.badness:
            cell.worst = layer

    @property
    def block_count(self) -> int:
        return self.started.blocks if self.started else 0

    @property
    def alerts(self) -> list[Finding]:
        """What must not be missed: NaN first, then other errors and warnings."""
        urgent = [finding for finding in self.findings if finding.severity != "info" or is_nan_alert(finding)]
        return sorted(by_severity(urgent), key=lambda finding: not is_nan_alert(finding))

    def worst_layers(self, count: int) -> list[Layer]:
        return heapq.nlargest(count, self.layers, key=lambda layer: layer.badness)


def is_nan_alert(finding: Finding) -> bool:
    return finding.code.startswith("nan")


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda finding: SEVERITY_ORDER[finding.severity])


def short_name(projection: str) -> str:
    """`self_attn.q_proj` is `q`, and `mlp.shared_experts.up_proj` is `shared up`."""
    *path, name = projection.split(".")
    owner = "shared " if "shared" in projection else "experts " if "experts" in path else ""
    return owner + (name.partition("_proj")[0] or name)
