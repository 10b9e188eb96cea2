"""Verdicts on a checkpoint in which units differ in their schemes."""

from collections.abc import Mapping
from dataclasses import replace

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.engines.units import Place, Unit, find_units
from bitlathe.core.formats.format import Scheme
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.planning.server import Loading, Server
from bitlathe.core.planning.verdicts import Verdict, judge_units
from bitlathe.core.settings import Target

Schemes = Mapping[Place, Scheme | None]  # of every unit; None: it is in 16 bit


def kept_places(schemes: Schemes) -> frozenset[Place]:
    return frozenset(place for place, scheme in schemes.items() if scheme is None)


def units_by_scheme(architecture: Architecture, schemes: Schemes) -> list[Unit]:
    """Every distinct layer, with blocks apart where their schemes differ."""
    units = []
    for unit in find_units(architecture, kept_places(schemes)):
        blocks: dict[Scheme | None, list[int]] = {}
        for block in unit.blocks:
            blocks.setdefault(schemes[block, unit.name], []).append(block)
        units += [replace(unit, blocks=tuple(each)) for each in blocks.values()]
    return units


class MixedServer(Server):
    """A server for `units_by_scheme`. `usual` is the scheme whose rules hold for the units in 16 bit."""

    def __init__(self, architecture: Architecture, usual: Scheme, schemes: Schemes, target: Target) -> None:
        super().__init__(architecture, usual, target)
        self._architecture, self._schemes = architecture, schemes
        used = [scheme for scheme in dict.fromkeys(schemes.values()) if scheme]
        self._servers = {scheme: Server(architecture, scheme, target) for scheme in used}
        self.sms = max((each.sms for each in (self, *self._servers.values())), key=len)
        for each in self._servers.values():
            each.sms = self.sms

    def scheme_of(self, unit: Unit) -> Scheme:
        return self._schemes[unit.blocks[0], unit.name] or self.scheme

    def load(self, unit: Unit) -> Loading:
        server = self._servers.get(self.scheme_of(unit))
        return server.load(unit) if server and not unit.kept else super().load(unit)

    def judge(self, units: list[Unit]) -> tuple[Verdict, ...]:
        """The verdicts on the layers, after all that any of the schemes puts in the way of the whole model."""
        verdicts = judge_units(self._architecture, self, units)
        for scheme, server in self._servers.items():
            if scheme == self.scheme:
                continue
            for verdict in judge_units(self._architecture, server, units):
                if not verdict.unit and verdict not in verdicts:
                    verdicts = (verdict, *verdicts)
        return verdicts


def server_for(architecture: Architecture, recipe: Recipe, group_size: int | None) -> Server:
    """The server that reads what a recipe writes."""
    usual, attention = recipe.scheme(group_size), recipe.attention_scheme
    if attention is None:
        return Server(architecture, usual, recipe.target)
    schemes = {(i, each.unit): attention if each.kind == "attention" else usual for i, each in architecture.linears}
    return MixedServer(architecture, usual, schemes, recipe.target)
