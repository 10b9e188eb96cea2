"""For a target that is refused, the least change of options that is then accepted. Each is tried before it is given."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.architecture.tensor_info import Headers
from bitlathe.core.engines.registry import ENGINES, engine_for
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.findings import errors_among
from bitlathe.core.formats.registry import FORMATS
from bitlathe.core.planning.advice import Advice, advise
from bitlathe.core.planning.fit import NO_ROOM, SPILLS, Fit
from bitlathe.core.planning.option_search import Settings, Source, no_findings
from bitlathe.core.planning.options import BLANK, DEFAULTS, OF_SPLIT, describe_change
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.verdicts import possible_tp_sizes
from bitlathe.core.settings import Target

# The errors at a target, its fit, and the settings of the fixes that it offers.
Judge = Callable[[Target], tuple[Sequence[Finding], Fit, Sequence[Settings]]]
MOST_TRIED = 60
SERVING = frozenset({"engine", "context", *OF_SPLIT})  # all that can change for a checkpoint that is already made


def plan_remedies(
    plan: Plan, headers: Headers | None = None, source: Source = no_findings, advice: Advice | None = None
) -> list[Settings]:
    """The least change; and where that gives up context, or there is none, the closest export that fits as asked."""
    errors = errors_among(plan.findings)
    if not any(error.setting in DEFAULTS for error in errors):
        return []
    least = least_change(plan.source, plan.target, plan_judge(plan.source, headers, source), DEFAULTS)
    remedies = [least] if least else []
    if not least or (plan.fit.fits is False and "context" in least):
        advice = advice or advise(plan.source, plan.target, headers, source)
        remedies[:0] = [option.settings for option in advice.closest if option.passes and option.loss][:1]
    return remedies


def plan_judge(architecture: Architecture, headers: Headers | None, source: Source) -> Judge:
    def judge(target: Target) -> tuple[Sequence[Finding], Fit, Sequence[Settings]]:
        tried = make_plan(architecture, target, headers)
        tried = tried.with_findings(source(tried.engine.name))
        return errors_among(tried.findings), tried.fit, [fix.settings for fix in tried.fixes]

    return judge


def followable_findings(plan: Plan, headers: Headers | None, found: Sequence[Finding]) -> list[Finding]:
    """A plan's findings, with a remedy that passes in each error. `found` is what its source's files showed."""
    return with_remedies(plan.findings, plan.target, plan_remedies(plan, headers, lambda _engine: found))


def least_change(
    architecture: Architecture, target: Target, judge: Judge, movable: Collection[str], most: int = MOST_TRIED
) -> Settings | None:
    """A search by breadth, in which each step mends the first error that is left."""
    queue: deque[Settings] = deque([{}])
    seen: set[Target] = set()
    while queue and len(seen) < most:
        changes = queue.popleft()
        tried = target.model_copy(update=changes)
        if tried in seen:
            continue
        seen.add(tried)
        try:
            errors, fit, fixes = judge(tried)
        except Refused as refusal:
            steps = list(_reset(refusal.setting))
        else:
            if not errors:
                return changes
            steps = list(_steps(architecture, tried, errors[0], fit, fixes))
        queue += [changes | step for step in steps if all(name in movable for name in step)]
    return None


def with_remedies(findings: Sequence[Finding], target: Target, remedies: Sequence[Settings]) -> list[Finding]:
    """An error's own advice mends only that error, so any that names an option gives way to what was tried."""
    if not remedies:
        return list(findings)
    words = f"It passes {'; or '.join(describe_change(target, each) for each in remedies)}."
    result = []
    for finding in findings:
        if finding.severity == "error" and finding.setting in DEFAULTS:
            advice = words if advises_options(finding) else f"{finding.advice} {words}".strip()
            finding = finding.model_copy(update={"advice": advice})
        result.append(finding)
    return result


def advises_options(finding: Finding) -> bool:
    return "--" in finding.advice or finding.code in (NO_ROOM, SPILLS)


def _reset(setting: str) -> Iterator[Settings]:
    if setting in DEFAULTS and setting not in ("gpu", "gpu_memory"):  # the cards are what the user has
        yield {setting: DEFAULTS[setting]}


def _steps(
    architecture: Architecture, target: Target, error: Finding, fit: Fit, fixes: Sequence[Settings]
) -> Iterator[Settings]:
    if error.code in (NO_ROOM, SPILLS):
        yield from _splits(architecture, target)
        if fit.shorter_context:
            yield {"context": fit.shorter_context}
    elif error.setting == "tp":
        yield from _splits(architecture, target)
    elif error.setting == "context":
        yield {"context": engine_for(target.format, target.engine).context_limit(architecture)}
    elif error.setting in ("engine", "format", "gpu"):
        yield from fixes
        yield from _engines_and_formats(target)
    else:
        yield from fixes if error.module else ()
        yield from _reset(error.setting)


def _splits(architecture: Architecture, target: Target) -> Iterator[Settings]:
    """Those on no more cards, with the largest TP sizes: first in as many stages as there are, then in more."""
    cards = target.tp * target.pp
    sizes = [tp for tp in possible_tp_sizes(architecture)[::-1] if tp < target.tp]
    sizes = [1] if engine_for(target.format, target.engine).without_tp else sizes[:3]
    for tp in sizes:
        yield {"tp": tp}
    for tp in sizes:
        yield {"tp": tp, "pp": cards // tp}


def _engines_and_formats(target: Target) -> Iterator[Settings]:
    """Another engine for this format; the nearest formats for this engine; and then each other engine's own."""
    own, form = engine_for(target.format, target.engine), FORMATS[target.format]
    for engine in ENGINES.values():
        if engine is not own and form.name in engine.formats:
            yield {"engine": engine.name}
    blank = {name: value for name, value in BLANK.items() if name not in OF_SPLIT}
    for name in [name for name in dict.fromkeys((*form.nearest, *own.formats)) if name in FORMATS][:4]:
        if name != form.name and name in own.formats:
            yield blank | {"format": name, "engine": target.engine}
    for engine in dict.fromkeys(map(engine_for, FORMATS)):
        if engine is not own:
            yield blank | {"format": next(iter(engine.formats))}
