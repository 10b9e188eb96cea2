"""What `verify` found, as the terminal, the window, the card and `--json` show it."""

from typing import Any, Literal

from bitlathe.core.events import Record
from bitlathe.core.planning.measured_speeds import MeasuredSpeed

JSON_VERSION = 1
CheckName = Literal["token ids", "chat template", "stopping", "log-probabilities", "pictures", "files"]


class CheckResult(Record):
    name: CheckName
    agrees: bool | None  # None: it could not be checked, and `summary` says why
    summary: str  # this and `cause` are our own words and numbers, so they may be published
    cause: str = ""  # the likely one, and its remedy
    evidence: str = ""  # it may quote the server, so it is never published

    @property
    def word(self) -> str:
        return {True: "agrees", False: "differs", None: "not checked"}[self.agrees]


class Verification(Record):
    type: Literal["verification"] = "verification"
    server: str
    server_version: str
    checks: tuple[CheckResult, ...]
    kl: float | None  # from our log-probabilities to the server's; None if it gave none that are finite
    noise: float  # the same, to our own with 16-bit and 8-bit rounding
    tolerance: float
    tokens_per_second: float
    first_token_seconds: float
    measured: MeasuredSpeed | None = None  # as it is kept for the advice, if the server agrees
    card: str = ""  # what became of the export's card, in a sentence

    @property
    def agrees(self) -> bool:
        return all(check.agrees is not False for check in self.checks)

    @property
    def cause(self) -> str:
        """That of the first check to fail, since other tokens also explain what follows from them."""
        return next((check.cause for check in self.checks if check.agrees is False), "")

    @property
    def verdict(self) -> str:
        server = f"{self.server} {self.server_version}".strip()
        return f"{server} {'agrees' if self.agrees else 'does not agree'} with the export"

    @property
    def speed(self) -> str:
        return f"{self.tokens_per_second:,.1f} tokens a second for one request"

    def lines(self) -> list[str]:
        lines = [f"{self.verdict}. {self.cause}".strip()]
        for check in self.checks:
            lines.append(f"  {check.name:<18} {check.word:<12} {check.summary} {check.evidence}".rstrip())
        lines.append(f"  {'speed':<18} {self.speed}; the first came after {self.first_token_seconds:.2f} s.")
        return [*lines, self.card] if self.card else lines

    def as_dict(self) -> dict[str, Any]:
        lead = {"version": JSON_VERSION, "agrees": self.agrees, "cause": self.cause}
        return lead | self.model_dump(mode="json", exclude={"type", "measured"})
