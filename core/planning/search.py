"""The search for the smallest export that loads on the fast kernels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.engines.units import Unit
from bitlathe.core.formats.format import Scheme
from bitlathe.core.planning.carried import Carried
from bitlathe.core.planning.fit import Fit, find_fit
from bitlathe.core.planning.footprint import Held, held_weights, unit_bytes
from bitlathe.core.planning.mixed import server_for
from bitlathe.core.planning.outside import head_scheme
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.planning.server import Server, Speed, worst
from bitlathe.core.planning.verdicts import Verdict, judge_units
from bitlathe.core.settings import Target

GROUP_SIZES = (128, 64, 32)
WIDEST_TILE = 128  # every rule on a GPU's share of a width asks for a divisor of this
MOST_KEPT = 0.25  # the share of the linears' weights that a fix may leave in 16 bit


@dataclass(frozen=True)
class UnitLayout:
    """What becomes of one kind of layer."""

    original: Unit
    unit: Unit
    speed: Speed
    size_bytes: int

    @property
    def newly_kept(self) -> bool:
        return self.unit.kept and not self.original.kept


class Rank(NamedTuple):
    """Lower is better: first load, then be fast, then be small."""

    failing: int  # parameters
    slow: int
    size_bytes: int

    @property
    def troubles(self) -> tuple[int, int]:
        return self.failing, self.slow


def _rank(choices: list[UnitLayout]) -> Rank:
    def parameters(speed: Speed) -> int:
        return sum(choice.original.parameters for choice in choices if choice.speed == speed)

    return Rank(parameters("fails"), parameters("slow"), sum(choice.size_bytes for choice in choices))


@dataclass(frozen=True)
class Layout:
    """One way to export the model."""

    source: Architecture
    server: Server
    choices: list[UnitLayout]
    changes: dict[str, int]  # config key: padded width

    @staticmethod
    def unchanged(source: Architecture, server: Server, units: list[Unit]) -> "Layout":
        return Layout(source, server, [_choose(server, unit, unit) for unit in units], {})

    @property
    def group_size(self) -> int | None:
        return self.server.scheme.group_size

    @property
    def units(self) -> list[Unit]:
        return [choice.unit for choice in self.choices]

    @property
    def newly_kept(self) -> list[Unit]:
        return [choice.unit for choice in self.choices if choice.newly_kept]

    @property
    def size_bytes(self) -> int:
        """The size of the blocks' linears, which are all that layouts differ in."""
        return self.rank.size_bytes

    @cached_property
    def rank(self) -> Rank:
        return _rank(self.choices)

    @cached_property
    def verdicts(self) -> tuple[Verdict, ...]:
        return judge_units(self.source, self.server, self.units)

    @cached_property
    def head(self) -> Scheme | None:
        return head_scheme(self.source, self.server)

    def held(self, carried: Carried) -> Held:
        return held_weights(self.source, self.server, self.units, self.head, carried.tower_bytes, carried.partial)

    def fit(self, carried: Carried) -> Fit:
        padded = self.source.changed(self.changes)
        return find_fit(padded, self.held(carried), self.server.engine, self.server.target)

    @property
    def speed(self) -> Speed:
        return worst(verdict.speed for verdict in self.verdicts)


class LayoutSearch:
    """Layouts for one model with the user's skips. They are remembered, as a grid's cells ask for the same ones."""

    def __init__(self, source: Architecture, units: list[Unit], *, may_keep: bool = True) -> None:
        self.source, self.units = source, units
        self.most_kept = MOST_KEPT * sum(unit.parameters for unit in units) if may_keep else -1
        self._found: dict[Target, Layout] = {}

    def best(self, target: Target) -> Layout:
        """The layout that these settings lead to."""
        if target not in self._found:
            self._found[target] = self._best(target)
        return self._found[target]

    def unfixed(self, target: Target) -> Layout:
        """The model as it stands, at the group size asked for or else the largest."""
        group_size = GROUP_SIZES[0] if target.group_size == "auto" else target.group_size
        return self.best(target.model_copy(update={"group_size": group_size, "fix": False}))

    def keeping(self, start: Layout, names: list[str]) -> Layout:
        """The layout with these units in 16 bit."""
        choices = [_keep(start.server, each) if each.unit.name in names else each for each in start.choices]
        return replace(start, choices=choices)

    def _best(self, target: Target) -> Layout:
        if target.group_size != "auto" and not target.fix:
            server = server_for(self.source, Recipe(target), target.group_size)
            return Layout.unchanged(self.source, server, self.units)
        start = self.unfixed(target)
        if not any(start.rank.troubles) or not any(verdict.unit for verdict in start.verdicts):
            return start  # there is nothing to fix, or no fix could help
        if target.group_size == "auto" and start.server.scheme.format.grouped:
            found = [self.best(target.model_copy(update={"group_size": size})) for size in GROUP_SIZES]
            return min(found, key=lambda layout: layout.rank)
        return self.fixed(start) if target.fix else start

    def fixed(self, start: Layout) -> Layout:
        """Layers that share a config key are padded together. If any layer still fails, nothing is changed."""
        choices = {choice.original: choice for choice in start.choices}
        changes, room = {}, self.most_kept
        for key in dict.fromkeys(unit.width_key for unit in self.units):
            units = [unit for unit in self.units if unit.width_key == key]
            if all(choices[unit].speed == "fast" for unit in units):
                continue
            width = self.source.config.size(key) if key else 0
            widths = _widths(width, start.server.target.tp)
            tried = {each: _at_width(start.server, units, each, room) for each in widths}
            best = min(tried, key=lambda each: _rank(tried[each]))
            if key and best != width:
                changes[key] = best
            choices |= {choice.original: choice for choice in tried[best]}
            room -= _counted(choice for choice in tried[best] if choice.newly_kept)
        fixed = Layout(self.source, start.server, list(choices.values()), changes)
        return start if fixed.rank.failing else fixed


def _choose(server: Server, original: Unit, unit: Unit) -> UnitLayout:
    return UnitLayout(original, unit, server.load(unit).speed, unit_bytes(server.scheme_of(unit), unit))


def _keep(server: Server, choice: UnitLayout) -> UnitLayout:
    return _choose(server, choice.original, replace(choice.unit, kept=True))


def _counted(choices: Iterable[UnitLayout]) -> int:
    """The weights that count towards MOST_KEPT. A Mamba projection with one group has no other way to load."""
    return sum(choice.unit.parameters for choice in choices if choice.unit.state_groups != 1)


def _widths(width: int, tp: int) -> list[int]:
    """The width itself, and the next multiple of everything that a rule could ask of it."""
    steps = {ranks * tile for ranks in (1, tp) for tile in (1, 8, 16, 32, 64, WIDEST_TILE)}
    steps |= {step // shared for step in steps for shared in (2, 3, 4) if step % shared == 0}  # for shared experts
    return sorted({math.ceil(width / step) * step for step in steps})


def _at_width(server: Server, units: list[Unit], width: int, room: float) -> list[UnitLayout]:
    """The units padded to this width (0: they have none), with what still fails left in 16 bit if there is room."""
    choices = [_choose(server, unit, unit.widened(width) if width else unit) for unit in units]
    if _counted(choice for choice in choices if choice.speed == "fails") > room:
        return choices
    return [_keep(server, each) if each.speed == "fails" else each for each in choices]
