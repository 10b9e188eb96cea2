"""From a model's config and a target to the plan of an export."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.architecture.tensor_info import Headers
from bitlathe.core.engines.units import Place, find_units
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.formats.format import Scheme
from bitlathe.core.planning import footprint
from bitlathe.core.planning.carried import find_carried
from bitlathe.core.planning.findings import explain
from bitlathe.core.planning.fixes import find_fixes
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.planning.sample_count import growth_notes
from bitlathe.core.planning.search import Layout, LayoutSearch
from bitlathe.core.planning.sizes import with_budget
from bitlathe.core.planning.skips import match_skips
from bitlathe.core.planning.towers import tower_findings
from bitlathe.core.planning.type_choice import with_types
from bitlathe.core.planning.verdicts import Verdict
from bitlathe.core.planning.verification import loads_with_skips, table_findings
from bitlathe.core.settings import Target


def make_plan(architecture: Architecture, target: Target, headers: Headers | None = None) -> Plan:
    """A plan that cannot load says why in its findings; only settings that make no sense are refused.

    The source's `headers`, where they are at hand, tell what it holds beside the language model.
    """
    recipe = Recipe(target).checked()
    skipped, findings = match_skips(architecture, target.skip, _other_matrices(architecture, recipe))
    search = search_for(architecture, recipe, skipped)
    chosen = search.best(target)
    padded = architecture.changed(chosen.changes)
    carried = find_carried(padded, headers)
    head = chosen.head
    other_bytes = footprint.other_bytes(padded, head) + carried.size_bytes
    fixes = find_fixes(search, target, other_bytes)
    findings += explain(search.unfixed(target), chosen, fixes, other_bytes)
    findings += _notes(recipe)
    findings += growth_notes(architecture, recipe)
    findings += chosen.server.scheme.container.findings(architecture)
    findings += listed_findings(chosen, recipe)
    findings += _unrounded(chosen.verdicts, recipe)
    plan = Plan(
        recipe=recipe,
        scheme=chosen.server.scheme,
        source=architecture,
        architecture=padded,
        config_changes=chosen.changes,
        schemes=_schemes(padded, chosen),
        loads=chosen.speed != "fails",
        remarks=tuple(findings),
        quantization_config={},
        carried=carried,
        held=chosen.held(carried),
        verdicts=chosen.verdicts,
        fixes=fixes,
        head=head,
    )
    if recipe.format.tensor_types:
        return _typed(plan, skipped)
    if plan.passes and not plan.loads:
        _require_packable(plan)
    return with_budget(replace(plan, quantization_config=plan.declared(carried.modules)))


def _other_matrices(architecture: Architecture, recipe: Recipe) -> list[str]:
    """What the format quantizes beside the blocks' linears."""
    with suppress(Refused):  # the engine's verdict says why
        if types := recipe.format.tensor_types:
            return [architecture.head, *(each.source for each in types.matrices(architecture) if not each.linears)]
    return []


def _typed(plan: Plan, skipped: Collection[Place]) -> Plan:
    """A model that the format does not cover has no types, and no `--allow` can give it any."""
    if plan.passes or _other_matrices(plan.source, plan.recipe):
        return with_types(plan, skipped)
    return plan


def search_for(architecture: Architecture, recipe: Recipe, skipped: Collection[Place]) -> LayoutSearch:
    may_keep = loads_with_skips(architecture, recipe.engine, recipe.features)
    return LayoutSearch(architecture, find_units(architecture, skipped), may_keep=may_keep)


def listed_findings(chosen: Layout, recipe: Recipe) -> Iterator[Finding]:
    """What the lists of families and of towers say of a layout. A size budget leaves units in 16 bit."""
    skips = any(unit.kept for unit in chosen.units) or recipe.target.size is not None
    yield from table_findings(chosen.source, recipe.engine, recipe.features, skips)
    yield from tower_findings(chosen.source, recipe.engine, recipe.target.tp)


def _schemes(padded: Architecture, chosen: Layout) -> dict[Place, Scheme]:
    """The scheme of each quantized linear."""
    of_units: dict[Place, Scheme] = {}
    for unit in chosen.units:
        if not unit.kept:
            of_units |= {(block, unit.name): chosen.server.scheme_of(unit) for block in unit.blocks}
    return {(i, each.name): of_units[i, each.unit] for i, each in padded.linears if (i, each.unit) in of_units}


def _require_packable(plan: Plan) -> None:
    """A layer that breaks an engine's rule can still be written, unless its groups or words would end short."""
    for index, linear in plan.architecture.linears:
        if (index, linear.unit) in plan.kept:
            continue
        numbers = plan.base_scheme(linear).weights
        word = 32 // numbers.bits if numbers.bits < 8 or plan.scheme.format.grouped else 1
        if linear.columns % abs(numbers.group_size) or linear.columns % word or linear.rows % word:
            raise Refused(
                f"{linear.name} has {linear.columns} inputs and {linear.rows} outputs, which cannot be stored in this "
                "format and group size, whatever is allowed. Choose another, or leave the layer out with --skip.",
                "group_size",
            )


def _unrounded(verdicts: Sequence[Verdict], recipe: Recipe) -> Iterator[Finding]:
    sms = sorted({sm for verdict in verdicts for sm in verdict.unrounded})
    if sms and recipe.target.gpu != "any":
        message = (
            f"On SM {', '.join(map(str, sms))} the kernels keep the activations in 16 bit. It is no faster there than "
            "a format for weights alone, and closer to the original than its score, which rounds them."
        )
        yield Finding(code="activations-unrounded", severity="info", message=message, setting="format")


def _notes(recipe: Recipe) -> Iterator[Finding]:
    target = recipe.target
    if not recipe.format.grouped and target.group_size != "auto":
        numbers = recipe.format.weights
        has_groups = numbers.group_size > 0 and numbers.group_rows == 1
        groups = f"groups of {numbers.group_size}" if has_groups else "no groups"
        if recipe.format.tensor_types:
            groups = "the groups of its types"
        message = f"The {target.format} format has {groups}, so the group size {target.group_size} is not used."
        yield Finding(code="group-unused", severity="info", message=message, setting="group_size")
