"""One engine reading one scheme on the target's GPUs: which kernel a layer gets, or why it gets none."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.engines.gpus import capabilities
from bitlathe.core.engines.registry import engine_for
from bitlathe.core.engines.rules import Axis, Hazard, Kernel, Layers, Need
from bitlathe.core.engines.units import Extent, Unit
from bitlathe.core.formats.format import Scheme
from bitlathe.core.formats.numbers import WHOLE
from bitlathe.core.settings import Target

Speed = Literal["fast", "slow", "fails"]
SPEEDS: tuple[Speed, ...] = ("fast", "slow", "fails")
Extents = dict[Axis, list[Extent]]


@dataclass(frozen=True)
class Loading:
    """The worst that happens to a layer on any of the target's GPUs."""

    speed: Speed
    kernels: tuple[Kernel, ...] = ()  # one for each SM; none if it fails
    code: str = ""
    reason: str = ""


def _fails(code: str, reason: str) -> Loading:
    return Loading("fails", code=code, reason=reason)


def worst(speeds: Iterable[Speed]) -> Speed:
    return max(speeds, key=SPEEDS.index, default="fast")


class Server:
    def __init__(self, architecture: Architecture, scheme: Scheme, target: Target) -> None:
        self.scheme, self.target = scheme, target
        self.engine = engine_for(scheme.format.name, target.engine)
        self.rules = self.engine.support(scheme)
        self.sms = capabilities(target.gpu, self.rules.made_for)
        self._whole_experts = self.engine.whole_experts.get((architecture.model_type, scheme.format.name))
        self._model_type = architecture.model_type
        self._group = scheme.weights.group_size

    def ranks(self, unit: Unit) -> int:
        """How many GPUs divide each of the unit's weights."""
        return 1 if unit.routed and (self.target.expert_parallel or self._whole_experts) else self.target.tp

    def scheme_of(self, unit: Unit) -> Scheme:
        return self.scheme

    def load(self, unit: Unit) -> Loading:
        layers, extents = self._layers(unit), unit.extents(self.ranks(unit))
        if failure := self._failure(unit, layers, extents):
            return failure
        chosen, reason = [], ""
        for sm in self.sms:
            offered = [kernel for kernel in layers.kernels if unit.kept or self._offers(kernel, sm)]
            kernel = next((each for each in offered if not self._unmet(each.needs, extents)), None)
            if kernel is None:
                return _fails("misaligned" if offered else "no-kernel", self._why(offered, extents, sm))
            for hazard in kernel.hazards:
                if self._meets(hazard, unit):
                    return _fails(hazard.code, f"On SM {sm}, {hazard.reason}")
            if not kernel.fast and not reason:
                reason = self._why([each for each in offered if each.fast], extents, sm, "fast kernel")
            chosen.append(kernel)
        if reason:
            return Loading("slow", tuple(chosen), "slow-kernel", reason)
        return Loading("fast", tuple(chosen))

    def _layers(self, unit: Unit) -> Layers:
        if unit.kept:
            return self.rules.kept_experts if unit.routed else self.rules.kept_linears
        return (self._whole_experts or self.rules.experts) if unit.routed else self.rules.linears

    def _failure(self, unit: Unit, layers: Layers, extents: Extents) -> Loading | None:
        """What stops the layer whichever kernel is tried."""
        title, form = self.engine.title, self.scheme.format.name
        if not layers.kernels and unit.kept:
            sort = "experts" if unit.routed else "a layer"
            return _fails("cannot-skip", f"{title} cannot leave {sort} of a {form} model in 16 bit.")
        if not layers.kernels:
            bits = f"{self.scheme.weights.bits}-bit" if self.scheme.group_size else form
            sort = "experts for this model family" if unit.routed else "linears"
            return _fails("no-kernel", f"{title} has no {bits} {sort}.")
        if unit.state_groups % self.target.tp and not unit.kept:
            reason = f"{title} copies Mamba's one state group to every GPU, and can do that only in 16 bit."
            return _fails("one-group", reason)
        for extent in (*extents["inputs"], *extents.get("parts", ())):
            if extent.total % extent.ranks:
                return _fails("misaligned", f"The {extent} is not a whole number.")
        inputs = extents["inputs"][0]
        if self._group == WHOLE and inputs.ranks > 1 and not (unit.kept or self.rules.splits_per_row_scales):
            return _fails("misaligned", f"The {inputs} cuts the one group of each row.")
        if unmet := self._unmet(layers.needs, extents):
            if layers.misread and inputs.share % self._group:
                return _fails("loads-wrong", f"The {unmet}. {layers.misread}")
            return _fails("misaligned", f"The {unmet}.")
        return None

    def _meets(self, hazard: Hazard, unit: Unit) -> bool:
        if hazard.families and self._model_type not in hazard.families:
            return False
        if hazard.unit and hazard.unit != unit.name:
            return False
        return {
            "always": True,
            "absorbed": unit.linears[0].absorbed,
            "head": not unit.blocks,
            "joined whole": len(unit.linears) > 1 and unit.linears[0].split == "none",
            "spread zeros": self.target.expert_parallel and not self.scheme.weights.symmetric,
            "weights alone": self.scheme.activations is None,
        }[hazard.when]

    def _offers(self, kernel: Kernel, sm: int) -> bool:
        """Whether the kernel takes this scheme on this GPU, shapes aside."""
        numbers = self.scheme.weights
        takes_group = kernel.groups is None or numbers.group_size in kernel.groups
        takes_zeros = numbers.symmetric or not kernel.symmetric_only
        return sm in kernel.sms and numbers.bits in kernel.bits and takes_group and takes_zeros

    def _unmet(self, needs: tuple[Need, ...], extents: Extents) -> str:
        """The arithmetic of the first need that does not hold."""
        for axis, multiple in needs:
            size = abs(self._group) if multiple == "group" else multiple
            for extent in extents[axis]:
                if extent.share % size:
                    tiles = "blocks" if size == self.scheme.weights.group_rows else "tiles"
                    pieces = "groups" if multiple == "group" else tiles
                    return f"{extent} is {extent.share / size:.8g} {pieces} of {size}"
        return ""

    def _why(self, refusing: list[Kernel], extents: Extents, sm: int, wanted: str = "kernel") -> str:
        if refusing:
            kernel = refusing[-1]
            return f"The {self._unmet(kernel.needs, extents)}, which {kernel.name} does not take on SM {sm}."
        numbers = self.scheme.weights
        what = self.scheme.format.name
        if self.scheme.group_size:
            symmetry = "symmetric" if numbers.symmetric else "asymmetric"
            what = f"{symmetry} {numbers.bits}-bit {what} at group {numbers.group_size}"
        return f"{self.engine.title} has no {wanted} for this layer in {what} on SM {sm}."
