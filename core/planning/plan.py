"""The planner's answer, which the rest of a run follows."""

from dataclasses import dataclass
from typing import Any

from bitlathe.core.events import Finding
from bitlathe.core.formats.scheme import Scheme
from bitlathe.core.models.architecture import Architecture
from bitlathe.core.planning.fixes import Fix
from bitlathe.core.planning.verdicts import Verdict
from bitlathe.core.project.settings import EngineName, Target


@dataclass(frozen=True)
class Plan:
    target: Target
    engine: EngineName
    scheme: Scheme
    source: Architecture
    architecture: Architecture  # the source with `config_changes` applied
    config_changes: dict[str, int]  # zero-padded widths
    kept: frozenset[tuple[int, str]]  # (block, unit) left in 16 bit
    loads: bool
    findings: tuple[Finding, ...]
    quantization_config: dict[str, Any]
    size_bytes: int  # of the weight files
    quantized_share: float
    gpu_bytes: int = 0  # the weights on each serving GPU
    verdicts: tuple[Verdict, ...] = ()  # with the fixes applied
    fixes: tuple[Fix, ...] = ()  # the one applied, if any, and the alternatives

    @property
    def serve_flags(self) -> tuple[str, ...]:
        """What `vllm serve` must be given so that an older version finds a kernel."""
        return max((verdict.flags for verdict in self.verdicts), key=len, default=())

    def quantizes(self, block: int, unit: str) -> bool:
        return (block, unit) not in self.kept
