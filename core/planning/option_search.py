"""The search behind the advice: every scheme that an engine reads, in every way to split it over some cards."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.architecture.tensor_info import Headers
from bitlathe.core.engines.engine import Engine
from bitlathe.core.engines.gpus import memory_of
from bitlathe.core.engines.registry import engine_for
from bitlathe.core.engines.units import find_units
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.findings import apply_allow, errors_among, loading_verdict
from bitlathe.core.formats.format import Format, Scheme
from bitlathe.core.formats.registry import FORMATS
from bitlathe.core.planning import footprint
from bitlathe.core.planning.carried import find_carried
from bitlathe.core.planning.fit import Fit, tightest_fit
from bitlathe.core.planning.footprint import Held
from bitlathe.core.planning.llama_memory import memory_for
from bitlathe.core.planning.losses import layout_loss, plan_loss
from bitlathe.core.planning.measured_speeds import speeds_for
from bitlathe.core.planning.options import BLANK, export_title, setting_words
from bitlathe.core.planning.planner import listed_findings, make_plan
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.planning.search import GROUP_SIZES, LayoutSearch
from bitlathe.core.planning.sizes import fitting_sizes
from bitlathe.core.planning.skips import match_skips
from bitlathe.core.planning.speed import TokenRate, Work, estimate_rate, find_work, roughly, with_measurement
from bitlathe.core.planning.verdicts import Verdict, possible_tp_sizes
from bitlathe.core.planning.verification import loads_with_skips, table_findings
from bitlathe.core.settings import Target, listed_values

Settings = dict[str, Any]
Source = Callable[[str], Sequence[Finding]]  # what was found in the model's files, for the engine of this name
AVERAGE_BITS = (8, 6, 5, 4.25, 3.5, 3)  # tried in a format that takes any average, besides its least


def no_findings(_engine: str) -> Sequence[Finding]:
    return ()


@dataclass(frozen=True)
class Option:
    """One export on one split."""

    settings: Settings  # the fields of Target that choose it
    asked: Target  # what they are laid over
    scheme: str  # the same for the splits of one export
    size_bytes: int
    fit: Fit
    loss: float  # its KL, where 4-bit AWQ in groups of 64 has 1
    rate: TokenRate
    copies: int  # servers, each on its own cards
    loads: bool | None  # the verdict of its plan; False only for an error that no choice mends
    passes: bool  # no error refuses it

    @cached_property
    def target(self) -> Target:
        return self.asked.model_copy(update=self.settings)

    @property
    def engine(self) -> Engine:
        return engine_for(self.target.format, self.target.engine)

    @property
    def cards(self) -> int:
        return self.target.tp * self.target.pp * self.copies

    @property
    def speed(self) -> float:
        return math.sqrt(self.rate.alone * self.rate.batched)

    @property
    def options(self) -> str:
        return " ".join(setting_words(self.settings, self.asked))

    @property
    def title(self) -> str:
        target, parts = self.target, [export_title(self.target)]
        if self.engine is not engine_for(self.asked.format, self.asked.engine):
            parts.append(f"for {self.engine.title}")
        if not self.engine.without_tp:
            parts.append(f"TP {target.tp}")
        if target.pp > 1:
            parts.append(f"{target.pp} stages")
        if target.expert_parallel:
            parts.append("expert parallel")
        if self.copies > 1:
            parts.append(f"{self.copies} copies")
        return ", ".join(parts)


@dataclass(frozen=True)
class _HeldLayout:
    """An export at one TP size, in any number of stages."""

    architecture: Architecture  # padded
    scheme: Scheme
    held: Held
    verdicts: tuple[Verdict, ...]
    findings: tuple[Finding, ...]
    size_bytes: int
    loss: float
    tp: int

    @cached_property
    def work(self) -> Work:
        return find_work(self.architecture, self.held, self.scheme, self.verdicts, self.tp)


class OptionSearch:
    """It keeps the target's GPU, context, skips and allowances, and remembers each layout that it has made."""

    def __init__(
        self, architecture: Architecture, target: Target, headers: Headers | None, source: Source, splits: bool = True
    ) -> None:
        """Without `splits` it keeps the target's split too."""
        self._other_splits = splits
        self.architecture, self.target, self._headers, self._source = architecture, target, headers, source
        skipped, self._skip_findings = match_skips(architecture, target.skip)
        units = find_units(architecture, skipped)
        self._searches = {may_keep: LayoutSearch(architecture, units, may_keep=may_keep) for may_keep in (False, True)}
        self._carried = find_carried(architecture, headers)
        self._has_experts = any(block.experts for block in architecture.blocks)
        self._weights = sum(unit.parameters for unit in units)
        self._tp_sizes = possible_tp_sizes(architecture)
        self._layouts: dict[Target, _HeldLayout | None] = {}
        self._measured = speeds_for(architecture)

    def memory(self, engine: Engine) -> int | None:
        """One card's bytes, or the machine's, if they are known for this engine."""
        if engine.needs_gpu:
            return self.target.gpu_memory_bytes or memory_of(self.target.gpu)
        memory = memory_for(self.target)
        return memory.size_bytes if memory else None

    def schemes(self, engine: Engine) -> list[list[Settings]]:
        """For each kind of numbers, the settings that write it: several, where containers differ."""
        found: dict[object, list[Settings]] = {}
        for form in FORMATS.values():
            for variant in self._variants(form) if form.name in engine.formats else ():
                recipe = Recipe(Target.checked(format=form.name, **variant))
                scheme = recipe.scheme(variant.get("group_size"))
                numbers = (scheme.weights, scheme.activations, recipe.attention_scheme, recipe.quant, recipe.bits)
                found.setdefault(numbers, []).append({"format": form.name} | variant)
        return list(found.values())

    def smallest_size(self, engine: Engine) -> Settings | None:
        """In a format with a type for each tensor, a `--size` can go below every named mix."""
        for form in FORMATS.values():
            if form.tensor_types and form.name in engine.formats:
                there = self.target.model_copy(update=BLANK | {"format": form.name, "engine": engine.name})
                if sizes := fitting_sizes(make_plan(self.architecture, there, self._headers)):
                    return {"format": form.name, "size": f"{math.ceil(sizes.start / 1e6)}MB"}
        return None

    def options(self, engine: Engine, alike: Sequence[Settings], cards: int, narrow_head: bool = False) -> list[Option]:
        """The best splits of the first of `alike` that fits. The cache is in FP8 only if asked for, or needed."""
        caches = ("auto", "fp8") if self.target.kv_cache == "auto" else ("fp8", "auto")
        for cache in caches:
            for scheme in alike:
                form = FORMATS[scheme["format"]]
                settings = BLANK | scheme | {"kv_cache": cache} | self._beside(engine, form)
                if narrow_head and not settings["size"]:
                    settings["head_bits"] = min(form.head_choices)
                if found := list(self._splits(engine, settings, cards)):
                    alone = max(found, key=lambda each: (roughly(each.rate.alone), each.rate.batched))
                    batched = max(found, key=lambda each: (roughly(each.rate.batched), each.rate.alone))
                    return [alone] if alone is batched else [alone, batched]
        return []

    def _variants(self, form: Format) -> list[Settings]:
        if form.default_quant:
            return [{"quant": name} for name in listed_values("quant")]
        if form.average_bits:
            return [{"bits": bits} for bits in (*AVERAGE_BITS, form.average_bits[0])]
        sizes = GROUP_SIZES if form.grouped else ("auto",)
        variants: list[Settings] = [{"group_size": size} for size in sizes]
        variants += [{"group_size": size, "zero_points": True} for size in sizes if form.zero_points]
        variants += [{"bits": bits} for bits in form.other_bits]
        variants += [{"attention_format": form.wider.name}] if form.wider and self._has_experts else []
        return variants

    def _beside(self, engine: Engine, form: Format) -> Settings:
        """The engine, unless it goes without saying, and the longest context there is if a longer was asked for."""
        is_implied = self.target.engine is None and engine is engine_for(form.name)
        settings: Settings = {"engine": None if is_implied else engine.name}
        limit = engine_for(self.target.format, self.target.engine).context_limit(self.architecture)
        if limit and (self.target.context or 0) > limit:
            settings["context"] = limit
        return settings

    def _splits(self, engine: Engine, settings: Settings, cards: int) -> Iterator[Option]:
        try:
            recipe = Recipe(self.target.model_copy(update=settings)).checked()
        except Refused:
            return
        # The codes alone, which no split makes smaller, tell the fewest cards that could hold it.
        codes = 0 if recipe.target.size else self._weights * min(recipe.bits, recipe.scheme(None).weights.bits) / 8
        fewest = math.ceil(codes / (self.memory(engine) or math.inf))
        if not self._other_splits:
            split = settings | {"tp": self.target.tp, "expert_parallel": self.target.expert_parallel}
            if layout := self._layout(self.target.model_copy(update=split)):
                yield from self._staged(layout, split, [self.target.pp], cards)
            return
        for tp in [1] if engine.without_tp else self._tp_sizes:
            spreads = (False, True) if self._has_experts and tp > 1 else (False,)
            stages = range(max(1, math.ceil(fewest / tp)), min(cards // tp, len(self.architecture.blocks)) + 1)
            for spread in spreads if stages else ():
                split = settings | {"tp": tp, "expert_parallel": spread}
                if layout := self._layout(self.target.model_copy(update=split)):
                    # Counts of stages that leave no room for another come first. Others matter only if those fail.
                    full = [pp for pp in stages if pp == cards // tp // (cards // tp // pp)]
                    found = list(self._staged(layout, split, full, cards))
                    yield from found or self._staged(layout, split, [pp for pp in stages if pp not in full], cards)

    def _staged(self, layout: _HeldLayout, split: Settings, stages: Iterable[int], cards: int) -> Iterator[Option]:
        for pp in stages:
            settings = split | {"pp": pp}
            recipe = Recipe(self.target.model_copy(update=settings))
            target, engine = recipe.target, recipe.engine
            fit = tightest_fit(layout.architecture, layout.held, engine, target)
            if fit.fits is False:
                continue
            listed = list(table_findings(self.architecture, engine, recipe.features, skips=False))
            if loading_verdict(listed) is False:
                continue
            findings = [*layout.findings, *fit.notes, *self._skip_findings, *self._source(engine.name)]
            copies = cards // (target.tp * pp)
            rate = estimate_rate(layout.work, fit, engine, target, copies)
            yield Option(
                settings=settings,
                asked=self.target,
                scheme=" ".join(setting_words(split | {"tp": 1, "expert_parallel": False})),
                size_bytes=layout.size_bytes,
                fit=fit,
                loss=layout.loss,
                rate=with_measurement(rate, self._measured, self.architecture, recipe, layout.scheme, fit),
                copies=copies,
                loads=loading_verdict(findings),
                passes=not errors_among(apply_allow(findings, target.allow)),
            )

    def _layout(self, target: Target) -> _HeldLayout | None:
        """None if it does not load."""
        if target not in self._layouts:
            recipe = Recipe(target)
            try:
                layout = self._searched(recipe) if recipe.divisible else self._planned(target)
            except Refused:  # too narrow for so few bits
                layout = None
            self._layouts[target] = layout if layout and loading_verdict(layout.findings) is not False else None
        return self._layouts[target]

    def _searched(self, recipe: Recipe) -> _HeldLayout | None:
        """What `make_plan` would give, without the work of listing its fixes and writing its config."""
        search = self._searches[loads_with_skips(self.architecture, recipe.engine, recipe.features)]
        chosen = search.best(recipe.target)
        if chosen.speed == "fails" or _gains_nothing(chosen.server.scheme, chosen.verdicts):
            return None
        padded = self.architecture.changed(chosen.changes)
        return _HeldLayout(
            architecture=padded,
            scheme=chosen.server.scheme,
            held=chosen.held(self._carried),
            verdicts=chosen.verdicts,
            findings=tuple(listed_findings(chosen, recipe)),
            size_bytes=chosen.size_bytes + footprint.other_bytes(padded, chosen.head) + self._carried.size_bytes,
            loss=layout_loss(chosen),
            tp=recipe.target.tp,
        )

    def _planned(self, target: Target) -> _HeldLayout | None:
        """For a format whose layers get their widths only from the whole plan."""
        plan = make_plan(self.architecture, target, self._headers)
        if not plan.loads:
            return None
        loss = plan_loss(plan)
        return _HeldLayout(
            plan.architecture, plan.scheme, plan.held, plan.verdicts, plan.remarks, plan.size_bytes, loss, 1
        )


def _gains_nothing(scheme: Scheme, verdicts: Sequence[Verdict]) -> bool:
    """Whether it would run here just as a format for weights alone does."""
    looser = FORMATS.get(scheme.format.looser or "")
    if looser is None or looser.activations:
        return False
    return any(verdict.unrounded for verdict in verdicts)
