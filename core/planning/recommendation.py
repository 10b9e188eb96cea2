"""One export for a place and a goal, in plain words; and a few to compare, for a sweep."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.architecture.tensor_info import Headers
from bitlathe.core.engines.registry import engine_for
from bitlathe.core.errors import Refused
from bitlathe.core.findings import errors_among
from bitlathe.core.formats.registry import FORMATS
from bitlathe.core.planning.advice import advise, by_closeness, options_for
from bitlathe.core.planning.option_search import Option, OptionSearch, Source, no_findings
from bitlathe.core.planning.options import OF_SPLIT, export_title
from bitlathe.core.planning.places import Place
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.speed import TokenRate, plan_rate, roughly
from bitlathe.core.settings import Target
from bitlathe.core.system.disk import describe_bytes

Goal = Literal["balanced", "closest", "smallest", "fastest", "size"]
# Losses, where 4-bit AWQ in groups of 64 has 1.
GOOD_LOSS = 1.6  # 4 bits in any group
TOLERABLE_LOSS = 4.0  # the better sorts of 3 bits; below those, small models break down
USEFUL_CONTEXT = 4096  # tokens; an export that leaves room for fewer is chosen only if no other fits
ROOMY = "4096GB"  # a card on which everything fits
STEP_IN_SIZE = 1.02  # exports that differ less are not worth a run each
_REASONS = {
    "balanced": "the usual balance of size and quality",
    "closest": "the closest to the original that fits",
    "smallest": "the smallest that is still worth using",
    "fastest": "the fastest that keeps good quality",
    "size": "the closest to the original in that size",
}


@dataclass(frozen=True)
class Recommendation:
    settings: dict[str, Any]  # fields of Target; they replace every earlier choice of an export and a place
    plan: Plan
    words: str
    options: Sequence[Option] = ()  # all that fit there, among which it was chosen

    @property
    def title(self) -> str:
        return export_title(self.plan.target)

    @property
    def size_bytes(self) -> int:
        return self.plan.size_bytes

    @property
    def fits(self) -> bool | None:
        return self.plan.fit.fits

    @cached_property
    def rate(self) -> TokenRate | None:
        return plan_rate(self.plan)

    @property
    def tokens_per_second(self) -> float | None:
        """For one request, by an estimate, unless `verify` has measured it."""
        return self.rate.alone if self.rate else None


def recommend(
    architecture: Architecture,
    place: Place,
    goal: Goal = "balanced",
    size: str | None = None,
    headers: Headers | None = None,
    source: Source = no_findings,
) -> Recommendation:
    """If nothing fits, it is the smallest export, which says so. A model that loads nowhere there is refused."""
    if goal == "size" and size is None:
        raise Refused("Give the size that the export may have, such as 4GB.", "size")
    limit = Target.checked(size=size).size_bytes if goal == "size" else None

    def planned(settings: Mapping[str, Any]) -> Plan:
        plan = make_plan(architecture, Target.checked(**settings), headers)
        return plan.with_findings(source(plan.engine.name))

    for there in filter(None, (place, place.without_card)):
        options = _options(architecture, Target.checked(**there.settings), headers, source, there.engine is None)
        if not options:
            continue
        best, *rest = _ranked(options, goal, limit)
        plans = [planned(there.settings | best.settings)]
        if _warnings(plans[0]):  # a neighbour may need no padding
            near = [each for each in rest if _is_near(each, best, limit)][:5]
            plans += [planned(there.settings | each.settings) for each in near]
        plan = min(plans, key=_warnings)
        if limit and plan.size_bytes < limit < max(each.size_bytes for each in options if each.loss):
            with suppress(Refused):  # not every format and engine can mix widths
                sized = planned(dict(plan.target) | {"quant": None, "size": size})
                plan = sized if sized.verdict is plan.verdict and _warnings(sized) <= _warnings(plan) else plan
        settings = {name: getattr(plan.target, name) for name in there.settings}
        return Recommendation(settings, plan, _words(plan, goal, there, there is not place, limit, best.loss), options)

    roomy = Target.checked(**(place.settings | {"gpu_memory": ROOMY}))
    options = _options(architecture, roomy, headers, source, any_engine=False)
    if not options:
        plan = planned(place.settings | {"gpu_memory": ROOMY, "pp": 1})
        error = next(iter(errors_among(plan.findings)), None)
        raise Refused(error.message if error else f"{plan.engine.title} can load no export of this model.", "model")
    smallest = min(options, key=lambda each: (each.size_bytes, -each.target.tp * each.target.pp))
    settings = place.settings | smallest.settings
    plan = planned(settings)
    words = (
        f"This model is too large for {place.title}: even much reduced, it takes {describe_bytes(plan.size_bytes)}. "
        "Choose a smaller model, or somewhere with more memory."
    )
    return Recommendation(settings, plan, words)


def sweep_candidates(
    architecture: Architecture, target: Target, headers: Headers | None = None, source: Source = no_findings
) -> list[dict[str, Any]]:
    """Settings to lay over the target: the usual export, with a smaller and a closer one beside it, smallest first.

    They keep the target's engine and split. Where no card is named, they only have to load.
    """
    engine = engine_for(target.format, target.engine)
    search = OptionSearch(architecture, target, headers, source, splits=False)
    if search.memory(engine) is None or (target.gpu == "any" and not target.gpu_memory):
        search = OptionSearch(architecture, target.model_copy(update={"gpu_memory": ROOMY}), headers, source, False)
    options = [each for each in options_for(search, [engine], target.tp * target.pp) if each.loss]
    if not options:
        raise Refused("No export loads and fits on this target. `bitlathe check` with the same options says why.")
    chosen: list[Option] = []
    middle = _ranked(options, "balanced")[0]
    options = [each for each in options if not any(_is_better(other, each) for other in options)]
    closer = [each for each in options if each.loss < middle.loss / 2]
    wanted = [middle, _ranked(options, "smallest")[0], *sorted(closer, key=lambda each: each.size_bytes)[:1]]
    for option in (*wanted, *_ranked(options, "closest")):
        if len(chosen) < 3 and all(_differ(option, other) for other in chosen):
            chosen.append(option)
    chosen.sort(key=lambda each: each.size_bytes)
    return [{name: value for name, value in each.settings.items() if name not in OF_SPLIT} for each in chosen]


def _options(
    architecture: Architecture, target: Target, headers: Headers | None, source: Source, any_engine: bool
) -> Sequence[Option]:
    """Those that fit on the target's cards. `any_engine`: if the target's own has none, another's will do."""
    search = OptionSearch(architecture, target, headers, source)
    options = options_for(search, [engine_for(target.format, target.engine)], target.pp, must_pass=False)
    if options or not any_engine:
        return options
    advice = advise(architecture, target, headers, source, most_cards=target.pp)
    return advice.options


def _ranked(options: Sequence[Option], goal: Goal, limit: int | None = None) -> list[Option]:
    """The best for the goal first. What is not quantized at all comes last."""

    def key(option: Option) -> tuple[float, ...]:
        cramped = option.fit.context < min(USEFUL_CONTEXT, longest)
        return (not option.passes, not option.loss, cramped, *_merit(option, goal, limit))

    longest = max(each.fit.context for each in options)
    return sorted(options, key=key)


def _merit(option: Option, goal: Goal, limit: int | None) -> tuple[float, ...]:
    """Lower is better. Among exports that all lose too much, the closest is."""
    size, closeness = option.size_bytes, by_closeness(option)
    if goal == "closest":
        return closeness
    if goal == "size":
        return (max(0, size - (limit or 0)), *closeness)
    if goal == "smallest":
        return (max(option.loss, TOLERABLE_LOSS), size, *closeness)
    if goal == "fastest":
        return (max(option.loss, GOOD_LOSS), -roughly(option.rate.alone), *closeness)
    target = option.target
    is_default = (target.format, target.quant) == (option.asked.format, FORMATS[target.format].default_quant)
    is_usual = is_default and not (target.bits or target.attention_format) and option.loss <= GOOD_LOSS
    # Of the default's group sizes, the middle one. If it does not fit, the closest that does.
    return (not is_usual, abs(math.log(option.loss)) if is_usual else 0, *closeness)


def _is_near(option: Option, best: Option, limit: int | None) -> bool:
    """Whether it serves much the same purpose."""
    fits_limit = limit is None or option.size_bytes <= max(limit, best.size_bytes)
    return fits_limit and option.passes and option.size_bytes <= 1.15 * best.size_bytes and option.loss <= 2 * best.loss


def _is_better(one: Option, other: Option) -> bool:
    """Whether it is closer, and hardly larger."""
    return one.loss < other.loss and one.size_bytes < STEP_IN_SIZE * other.size_bytes


def _differ(one: Option, other: Option) -> bool:
    return max(one.size_bytes, other.size_bytes) >= STEP_IN_SIZE * min(one.size_bytes, other.size_bytes)


def _warnings(plan: Plan) -> int:
    return sum(finding.severity != "info" for finding in plan.findings)


def _words(plan: Plan, goal: Goal, place: Place, left_card: bool, limit: int | None, loss: float) -> str:
    share = plan.size_bytes / plan.original_bytes
    reason = _REASONS[goal]
    if limit and plan.size_bytes > limit:
        reason = "the smallest there is, though larger than you asked for"
    elif goal in ("balanced", "fastest") and loss > GOOD_LOSS:
        reason = _REASONS["closest"]
    sentences = [f"This is {reason}: about {share:.0%} of the original's size."]
    fits = "fits" if plan.fit.fits else "should fit"
    if left_card:
        sentences.append(f"It is too large for the graphics card alone, but {fits} in main memory, where it is slower.")
    else:
        sentences.append(f"It {fits} on {place.title}, and runs in {plan.engine.title}.")
    if loss > TOLERABLE_LOSS:
        sentences.append("Expect its answers to be clearly worse than the original's.")
    if plan.verdict is None:
        sentences.append(f"{plan.engine.title} is not known to run this kind of model rightly.")
    return " ".join(sentences + [error.message for error in errors_among(plan.findings)[:1]])
