"""Which kernels run in Triton on a device, and the finding for one that gave way to torch."""

from collections.abc import Iterator

import torch

from bitlathe.core.events import Finding
from bitlathe.kernels.codewords import round_groups
from bitlathe.kernels.matmul import int4_matmul
from bitlathe.kernels.pack import pack_words
from bitlathe.kernels.score import score_grids
from bitlathe.kernels.sweep import sweep
from bitlathe.kernels.twins import SelfCheck, Twin, uses_triton

QUANTIZING: tuple[Twin[...], ...] = (score_grids, sweep, round_groups, pack_words)
SERVING: tuple[Twin[...], ...] = (int4_matmul,)


def self_checks(device: torch.device) -> list[SelfCheck]:
    """Check every kernel now. A CPU has none to check."""
    return [twin.check(device) for twin in QUANTIZING + SERVING if uses_triton(device)]


class Fallbacks:
    """This reports, once, each Triton kernel that gives way to torch."""

    def __init__(self, twins: tuple[Twin[...], ...]) -> None:
        self._twins = twins
        self._reported: set[SelfCheck] = set()

    def new(self, device: torch.device) -> Iterator[Finding]:
        for twin in self._twins:
            check = twin.checks.get(device)
            if check and check.problem and check not in self._reported:
                self._reported.add(check)
                yield fallback_finding(check)


def fallback_finding(check: SelfCheck) -> Finding:
    card = "an AMD GPU that ROCm supports" if torch.version.hip else "a GPU of SM 80 or later"
    return Finding(
        code="kernel-fallback",
        severity="warning",
        message=(
            f"The Triton kernel {check.kernel} is not used on {check.device}: {check.problem}. "
            "torch does its work instead, as well but more slowly."
        ),
        advice=f"Triton needs Linux, a C compiler, {card}, and the release that came with torch.",
    )
