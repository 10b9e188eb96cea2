"""The smallest exact change of layout that loads: smaller groups, and zero-padded widths."""

from dataclasses import dataclass, replace

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.errors import Refused
from bitlathe.core.formats.format import Scheme
from bitlathe.core.formats.numbers import WHOLE
from bitlathe.core.planning.footprint import unit_bytes
from bitlathe.core.planning.mixed import MixedServer, Schemes, units_by_scheme
from bitlathe.core.planning.search import GROUP_SIZES, Layout, LayoutSearch
from bitlathe.core.planning.verdicts import Verdict
from bitlathe.core.settings import Target

Sizes = dict[int, int]  # a group size, and the one that it becomes


@dataclass(frozen=True)
class RepairedLayout:
    sizes: Sizes
    changes: dict[str, int]  # config key: padded width
    verdicts: tuple[Verdict, ...]
    steps: tuple[str, ...]  # such as "split groups of 128 into groups of 64"
    extra_bytes: int  # in the blocks' linears

    @property
    def loads(self) -> bool:
        return all(verdict.speed != "fails" for verdict in self.verdicts)


def regrouped(scheme: Scheme, sizes: Sizes) -> Scheme:
    """A scheme as a repair writes it."""
    held = scheme.weights.group_size
    size = sizes.get(held, held) if scheme.format.grouped else held
    return replace(scheme, reordered=False).with_weights(group_size=size)


def find_layout(architecture: Architecture, usual: Scheme, schemes: Schemes, target: Target) -> RepairedLayout:
    """The best layout there is, which may still not load."""
    units = units_by_scheme(architecture, schemes)
    search = LayoutSearch(architecture, units, may_keep=False)  # a decoded weight does not fit 16 bits exactly
    distinct = dict.fromkeys(filter(None, schemes.values())) or {usual: None}
    found = []
    held_sizes = [each.weights.group_size for each in distinct if each.format.grouped]
    for sizes in _splits(held_sizes, target):
        new = {place: scheme and regrouped(scheme, sizes) for place, scheme in schemes.items()}
        server = MixedServer(architecture, regrouped(usual, sizes), new, target)
        fixed = search.fixed(Layout.unchanged(architecture, server, units))
        found.append((fixed.rank, sizes, fixed.changes, server.judge(fixed.units), fixed.size_bytes))
    _, sizes, changes, verdicts, size_bytes = min(found, key=lambda each: each[0])
    factor = stored_width_factor(architecture)
    steps = []
    for held, size in sizes.items():
        if size != held:
            steps.append(f"split {_groups(held)} into {_groups(size)}")
    for key, width in changes.items():
        steps.append(f"pad {key} from {architecture.config[key] * factor} to {width * factor}")
    held_bytes = sum(unit_bytes(schemes[unit.blocks[0], unit.name] or usual, unit) for unit in units)
    return RepairedLayout(sizes, changes, verdicts, tuple(steps), size_bytes - held_bytes)


def stored_width_factor(architecture: Architecture) -> int:
    """First-generation Qwen's config counts gate and up together."""
    return 2 if architecture.document.get("model_type") == "qwen" else 1


def _groups(size: int) -> str:
    return "rows" if size == WHOLE else f"groups of {size}"


def _splits(held: list[int], target: Target) -> list[Sizes]:
    """The choices: no change, or every group that a size divides split to that size."""

    def split(size: int) -> Sizes:
        return {each: size if each == WHOLE or each % size == 0 else each for each in held}

    if target.group_size == "auto":
        return [{}, *map(split, GROUP_SIZES)]
    asked = split(target.group_size)
    unmet = [each for each, size in asked.items() if size != target.group_size]
    if unmet:
        raise Refused(
            f"Groups of {unmet[0]} cannot become groups of {target.group_size}: each has a scale of its "
            "own, so they can be split but not merged. Leave out --group-size, or quantize the original model."
        )
    return [asked]
