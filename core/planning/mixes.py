"""The mixes of precisions that a run compares at its size, and what the comparison found.

Each mix is what the one allocator makes of other measurements: those of each layer alone, the same corrected by what
each cost among its quantized neighbours, or made-up ones in which all weights are alike.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel

from bitlathe.core.architecture.description import Linear
from bitlathe.core.engines.units import Place
from bitlathe.core.formats.exl2.layout import GROUP, WIDTHS
from bitlathe.core.planning.measurements import KlEstimate, Measurements
from bitlathe.core.planning.plan import Plan

Mix = Literal["alone", "neighbours", "even"]
WORDS: dict[Mix, str] = {
    "neighbours": "by each layer's cost among quantized ones",
    "alone": "by each layer's cost alone",
    "even": "spread evenly",
}
# How far a measured share is expected to lie from its prediction: for a kind of linear, and for one within its kind.
KIND_SPREAD, OWN_SPREAD = 0.5, 0.25
LEAST_FACTOR, MOST_FACTOR = 0.25, 4.0
GOLDEN = (5**0.5 - 1) / 2  # its multiples, less their whole parts, lie evenly between 0 and 1


class Share(NamedTuple):
    """A linear's part of the KL of a model in which all are quantized."""

    kl: float
    variance: float  # of that, from the scatter among tokens


class Comparison(BaseModel):
    version: Literal[1] = 1
    tokens: int = 0  # on which the mixes are judged
    kl: dict[Mix, float] = {}  # of those whose KL is finite
    shares: dict[int, dict[str, Share]] = {}  # in the mix "alone", by block and linear

    @property
    def best(self) -> Mix:
        return min(self.kl, key=self.kl.__getitem__, default="alone")

    def describe(self) -> str:
        if not self.kl:
            return ""
        figures = [f"{self.kl[mix]:.3g} with bits {WORDS[mix]}" for mix in sorted(self.kl, key=self.kl.__getitem__)]
        return f"On {self.tokens:,} held-out tokens, the blocks' KL was {'; '.join(figures)}. The first is used."


def all_alike(plan: Plan) -> Measurements:
    """Measurements by which bits are spread evenly. Slight differences deal any wider choices out along the model."""
    types = plan.recipe.format.tensor_types
    errors = {name: types.usual_error(name) for name in types.names} if types else {}

    def estimate(place: int, linear: Linear) -> KlEstimate:
        size = linear.parameters * (1 + 1e-6 * (place * GOLDEN % 1))
        groups = -(-linear.columns // GROUP)
        return KlEstimate(
            kl=tuple(size / 4**bits for bits in WIDTHS),
            shares=tuple((1 - 0.01 * (group + 0.5) / groups) / groups for group in range(groups)),
            types={name: size * error for name, error in errors.items()},
        )

    blocks: list[dict[str, KlEstimate]] = [{} for _ in plan.architecture.blocks]
    for place, (index, linear) in enumerate(plan.architecture.linears):
        blocks[index][linear.name] = estimate(place, linear)
    return Measurements(model={}, calibration="", blocks=blocks)


def among_neighbours(measurements: Measurements, plan: Plan, shares: Mapping[int, Mapping[str, Share]]) -> Measurements:
    """The blocks' measurements, each times the factor by which its share in `plan` differed from its prediction.

    A share is believed as far as its variance allows. For the rest, a linear gets the factor of its kind.
    """
    ratios = _ratios(measurements, plan, shares)
    of_kinds = {}
    for kind in {name for _, name in ratios}:
        alike = [Share(each.kl, each.variance + OWN_SPREAD**2) for (_, name), each in ratios.items() if name == kind]
        of_kinds[kind] = _weighted_mean([Share(1, KIND_SPREAD**2), *alike])

    blocks = []
    for index, block in enumerate(measurements.blocks):
        scaled = {}
        for name, estimate in block.items():
            factor = of_kinds.get(name, 1.0)
            if (index, name) in ratios:
                factor = _weighted_mean([Share(factor, OWN_SPREAD**2), ratios[index, name]])
            scaled[name] = _scaled(estimate, min(max(factor, LEAST_FACTOR), MOST_FACTOR))
        blocks.append(scaled)
    return Measurements(model={}, calibration="", blocks=blocks)


def _ratios(measurements: Measurements, plan: Plan, shares: Mapping[int, Mapping[str, Share]]) -> dict[Place, Share]:
    """Each share over its prediction, where both are scaled to the same sum."""
    predicted = {}
    for index, linear in plan.architecture.linears:
        if linear.name in shares.get(index, {}) and (index, linear.name) in plan.schemes:
            predicted[index, linear.name] = _predicted(measurements.blocks[index][linear.name], plan, index, linear)
    total = sum(shares[index][name].kl for index, name in predicted)
    total_predicted = sum(predicted.values())
    ratios = {}
    for (index, name), kl in predicted.items():
        if kl > 0 and total > 0:
            expected, share = kl * total / total_predicted, shares[index][name]
            ratios[index, name] = Share(share.kl / expected, share.variance / expected / expected)
    return ratios


def _predicted(estimate: KlEstimate, plan: Plan, index: int, linear: Linear) -> float:
    numbers = plan.scheme_of(index, linear).weights
    if numbers.block_type:
        return estimate.types[numbers.block_type]
    widths = numbers.widths(linear.columns)
    if len(set(widths)) == 1:
        return estimate.at(widths[0])
    return sum(share * estimate.at(bits) for share, bits in zip(estimate.shares_of(len(widths)), widths, strict=True))


def _weighted_mean(values: Sequence[Share]) -> float:
    weights = [1 / max(each.variance, 1e-12) for each in values]
    return sum(weight * each.kl for weight, each in zip(weights, values, strict=True)) / sum(weights)


def _scaled(estimate: KlEstimate, factor: float) -> KlEstimate:
    kl = tuple(factor * each for each in estimate.kl)
    return estimate.model_copy(update={"kl": kl, "types": {name: factor * kl for name, kl in estimate.types.items()}})
