"""A plan in words: what was wrong, what was done about it, and what else could be done."""

from collections.abc import Iterator, Sequence

from bitlathe.core.engines.engine import Engine
from bitlathe.core.engines.registry import ENGINES
from bitlathe.core.engines.units import Unit
from bitlathe.core.events import Finding
from bitlathe.core.planning.fixes import Fix, describe_cost
from bitlathe.core.planning.search import Layout
from bitlathe.core.planning.server import Server
from bitlathe.core.planning.verdicts import Verdict, judge_units

COSTLY = 0.05


def explain(start: Layout, chosen: Layout, fixes: Sequence[Fix], other_bytes: int) -> list[Finding]:
    """`start` is the model with no fix, and `chosen` is what will be written."""
    others = [fix for fix in fixes if not fix.applied]
    advice = f"You can {'; or '.join(map(str, others))}." if others else ""
    remedy = advice or "No fix serves here. Choose another TP size, format, GPU or engine."
    found = []
    for verdict in chosen.verdicts:
        if verdict.speed != "fast":
            found.append(verdict.finding(remedy if verdict.speed == "fails" else advice))
    found += _announce(start, chosen, start.size_bytes + other_bytes)
    for fix in fixes:
        if fix.applied and fix.extra_share > COSTLY:
            found.append(_costly(fix, others))
    return found + list(_in_other_engines(start))


def _troubles(layout: Layout) -> list[Verdict]:
    return [verdict for verdict in layout.verdicts if verdict.unit and verdict.speed != "fast"]


def _announce(start: Layout, chosen: Layout, total: int) -> Iterator[Finding]:
    """One finding for each fix, with the layer that called for it."""

    def finding(code: str, cause: Verdict, action: str, extra: int, setting: str = "fix") -> Finding:
        slow = f" It would run on a slower kernel ({cause.kernel})." if cause.speed == "slow" else ""
        message = f"{cause.reason}{slow} {action} ({describe_cost(extra, extra / total)})."
        return Finding(code=code, severity="warning", module=cause.module, message=message, setting=setting)

    unfixed = Layout.unchanged(chosen.source, chosen.server, start.units)  # at the chosen group size
    if chosen.group_size != start.group_size:
        remaining = {verdict.module for verdict in _troubles(unfixed)}
        cause = min(_troubles(start), key=lambda verdict: (verdict.module in remaining, verdict.speed != "fails"))
        action = f"The group size is {chosen.group_size} instead"
        smaller = finding("smaller-group", cause, action, unfixed.size_bytes - start.size_bytes, "group_size")
        yield smaller.model_copy(update={"severity": "info"})  # it was left to us, and smaller groups lose less
    causes = {verdict.module: verdict for verdict in _troubles(unfixed)}
    steps = list(zip(unfixed.choices, chosen.choices, strict=True))
    for key, width in chosen.changes.items():
        padded = [(old, new) for old, new in steps if old.unit.width_key == key and not new.newly_kept]
        modules = [old.unit.module(chosen.source) for old, _ in steps if old.unit.width_key == key]
        troubles = [causes[module] for module in modules if module in causes]
        cause = min(troubles, key=lambda verdict: verdict.speed != "fails")
        action = f"{key} is padded with zeros from {chosen.source.config[key]} to {width}, which changes no output"
        yield finding("padded", cause, action, sum(new.size_bytes - old.size_bytes for old, new in padded))
    for old, new in steps:
        if new.newly_kept:
            cause = causes[old.unit.module(chosen.source)]
            yield finding("kept-16-bit", cause, "The layer is kept in 16 bit", new.size_bytes - old.size_bytes)


def _costly(applied: Fix, others: Sequence[Fix]) -> Finding:
    cheaper = "; or ".join(str(fix) for fix in others if fix.extra_bytes < applied.extra_bytes)
    return Finding(
        code="costly-fix",
        severity="warning",
        message=f"The fix makes the export {applied.extra_share:.1%} larger.",
        advice=f"It is cheaper to {cheaper}." if cheaper else "Nothing cheaper loads at this TP size.",
        setting="group_size" if "group_size" in applied.settings else "format",
    )


def _in_other_engines(start: Layout) -> Iterator[Finding]:
    """Routed experts are where engines differ most."""
    if not any(verdict.unit for verdict in start.verdicts):
        return
    engines = [engine for engine in ENGINES.values() if not engine.without_tp]
    for choice in start.choices:
        if choice.unit.routed and choice.speed != "fast":
            outcomes = ". ".join(_in_engine(start, choice.unit, engine) for engine in engines)
            yield Finding(
                code="engines",
                severity="info",
                module=choice.unit.module(start.source),
                message=f"With these experts as they stand, {outcomes}.",
                setting="engine",
            )


def _in_engine(start: Layout, experts: Unit, engine: Engine) -> str:
    target = start.server.target.model_copy(update={"engine": engine.name})
    verdicts = judge_units(start.source, Server(start.source, start.server.scheme, target), [experts])
    if any(verdict.speed == "fails" for verdict in verdicts):
        return f"{engine.title} cannot load them"
    slower = "the slower " if verdicts[-1].speed == "slow" else ""
    return f"{engine.title} uses {slower}{verdicts[-1].kernel}"
