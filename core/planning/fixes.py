"""The ways around a layer that fails or is slow, each with its cost and the settings that choose it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from bitlathe.core.findings import errors_among
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.planning.search import GROUP_SIZES, Layout, LayoutSearch
from bitlathe.core.planning.server import Speed
from bitlathe.core.planning.verification import table_findings
from bitlathe.core.settings import Target, option_words
from bitlathe.core.system.disk import describe_bytes

FixKind = Literal["pad", "keep", "group", "expert-parallel", "format", "slower-kernel"]


@dataclass(frozen=True)
class Fix:
    kind: FixKind
    title: str  # such as "pad intermediate_size from 10944 to 11008"
    extra_bytes: int  # against the export with no fix
    extra_share: float
    speed: Speed  # "fast" or "slow"
    settings: dict[str, Any]  # the fields of Target that choose it
    options: str  # the same, for the command line
    applied: bool

    @property
    def cost(self) -> str:
        return describe_cost(self.extra_bytes, self.extra_share)

    def __str__(self) -> str:
        slower = ", on a slower kernel" if self.speed == "slow" and self.kind != "slower-kernel" else ""
        return f"{self.title} ({self.cost}{slower}; {self.options})"


def describe_cost(extra_bytes: int, share: float) -> str:
    if not extra_bytes:
        return "no larger"
    percent = f"{share:+.1%}" if abs(share) >= 0.0005 else "under 0.1%"
    return f"{describe_bytes(extra_bytes, signed=True)}, {percent}"


def find_fixes(search: LayoutSearch, target: Target, other_bytes: int) -> tuple[Fix, ...]:
    """The fixes, the fast and cheap first. `other_bytes` is what the export holds besides the blocks' linears."""
    start, chosen = search.unfixed(target), search.best(target)
    fixes: dict[str, Fix] = {}
    for kind, settings, layout in _attempts(search, target, start):
        helps = layout.rank.troubles < start.rank.troubles or kind == "slower-kernel"
        if layout.speed == "fails" or not helps:
            continue
        if kind == "format" and _is_listed_failure(layout):
            continue
        title, extra = _title(start, layout), layout.size_bytes - start.size_bytes
        if start.group_size:
            settings = {"group_size": start.group_size} | settings
        share = extra / (start.size_bytes + other_bytes)
        applied = title == _title(start, chosen)
        if title not in fixes:
            options = _options(settings, target)
            fixes[title] = Fix(kind, title, extra, share, layout.speed, settings, options, applied)
    return tuple(sorted(fixes.values(), key=lambda fix: (fix.speed != "fast", fix.extra_bytes)))


def _is_listed_failure(layout: Layout) -> bool:
    recipe, skips = Recipe(layout.server.target), any(unit.kept for unit in layout.units)
    return bool(errors_among(table_findings(layout.source, recipe.engine, recipe.features, skips)))


def _attempts(search: LayoutSearch, target: Target, start: Layout) -> Iterator[tuple[FixKind, dict[str, Any], Layout]]:
    troubled = [choice for choice in start.choices if choice.speed != "fast"]
    if not troubled:
        return
    changes: list[tuple[FixKind, dict[str, Any]]] = [("pad", {})]
    changes += [("group", {"group_size": size}) for size in GROUP_SIZES if size < (start.group_size or 0)]
    if any(choice.unit.routed for choice in troubled):
        changes.append(("expert-parallel", {"expert_parallel": True}))
    if looser := start.server.scheme.format.looser:
        changes.append(("format", {"format": looser}))
    for kind, change in changes:
        layout = search.best(start.server.target.model_copy(update=change | {"fix": True}))
        needs_fixing = {"fix": True} if layout.changes or layout.newly_kept else {}
        only_keeps = kind == "pad" and not layout.changes
        yield ("keep" if only_keeps else kind), change | needs_fixing, layout
    failing = [choice.unit for choice in troubled if choice.speed == "fails"]
    if not failing:
        yield "slower-kernel", {"fix": False}, start
    elif sum(unit.parameters for unit in failing) <= search.most_kept:
        names = list(dict.fromkeys(unit.name for unit in failing))
        layout = search.keeping(start, names)
        no_padding = {"fix": False} if layout.speed == "slow" else {}
        yield "keep", {"skip": (*target.skip, *names)} | no_padding, layout


def _title(start: Layout, layout: Layout) -> str:
    before, after = start.server.target, layout.server.target
    steps = ["use expert parallelism"] if after.expert_parallel > before.expert_parallel else []
    if after.format != before.format:
        steps.append(f"use {after.format}")
    if layout.group_size != start.group_size:
        steps.append(f"use group {layout.group_size}")
    steps += [f"pad {key} from {start.source.config[key]} to {width}" for key, width in layout.changes.items()]
    if names := dict.fromkeys(unit.name for unit in layout.newly_kept):
        steps.append(f"keep {' and '.join(names)} in 16 bit")
    return ", ".join(steps) or "accept the slower kernel"


def _options(settings: dict[str, Any], target: Target) -> str:
    """The settings for the command line, without what the target has already."""
    new_skips = tuple(each for each in settings.get("skip", ()) if each not in target.skip)
    words: list[str] = []
    for name, value in (settings | {"skip": new_skips}).items():
        if not (value is True and getattr(target, name)):
            words += option_words(name, value)
    return " ".join(words) or "the default"
