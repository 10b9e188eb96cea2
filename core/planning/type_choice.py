"""Choosing each matrix's type: by a named mix, or within a size, where padding may allow better ones."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.engines.units import Place
from bitlathe.core.errors import Refused, RunFailed
from bitlathe.core.events import Finding
from bitlathe.core.formats.budget import at_least
from bitlathe.core.formats.tensor_types import Matrix, TypeName
from bitlathe.core.planning.fixes import Fix
from bitlathe.core.planning.measurements import Measurements
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.skips import is_skipped
from bitlathe.core.planning.spending import Option, choose
from bitlathe.core.planning.typed_plan import TypedPlan, bytes_of
from bitlathe.core.system.disk import describe_bytes

WORTH_PADDING = 0.97  # of the expected loss: a wider MLP is also slower
Losses = Callable[[Matrix, TypeName], float]


def with_types(untyped: Plan, skipped: Collection[Place]) -> TypedPlan:
    """For a size, the types are those that usual weights would get, until `allocate_types` has measurements."""
    plan = _named(TypedPlan.of(untyped), skipped)
    if not plan.recipe.fitted:
        return plan
    best = _best_padded(plan, skipped)
    chosen = best if plan.target.fix else plan
    size, sizes = _size(plan), _sizes(chosen)
    if size < sizes.start:
        or_pad = f", or let it be padded, which needs {at_least(_sizes(best).start)}" if best is not chosen else ""
        if plan.tower_file:
            tower = describe_bytes(plan.tower_file.size_bytes)
            or_pad += f", or leave out its vision tower's {tower} with --allow text-only"
        raise Refused(
            f"{plan.target.size} is too small: in the smallest types that its rows allow, this model needs "
            f"{at_least(sizes.start)}. Ask for more{or_pad}.",
            "size",
        )
    fitted = _fitted(chosen, _usual_losses(chosen))
    findings = []
    if size >= sizes.stop:
        message = f"{plan.target.size} is more than the widest type needs, so the export is smaller."
        findings.append(Finding(code="size-unused", severity="info", message=message, setting="size"))
    else:
        fitted = replace(fitted, room_bytes=size - fitted.size_bytes)
    if best is not plan:
        fix = _padding_fix(best, applied=best is chosen)
        fitted = replace(fitted, fixes=(fix,))
        findings += [_padded(best, key) for key in fitted.config_changes]
    return replace(fitted, remarks=(*fitted.remarks, *findings))


def fitting_sizes(plan: TypedPlan) -> range:
    """The sizes that a choice of types can give."""
    padded = _with_widths(plan, _padded_widths(plan), plan.kept) if plan.target.fix else plan
    return range(min(_sizes(plan).start, _sizes(padded).start), _sizes(plan).stop)


def allocate_types(
    plan: TypedPlan, measurements: Measurements, header_bytes: int, written: Mapping[Place, str]
) -> tuple[TypedPlan, Finding]:
    """`written` are the types of the linears that a run has finished. They stay, as do those that are not measured."""

    def measured(matrix: Matrix) -> list[Mapping[str, float]]:
        if matrix.block is None or not matrix.linears:
            return [measurements.tables[matrix.source]] if matrix.source in measurements.tables else []
        return [measurements.blocks[matrix.block][linear.name].types for linear in matrix.linears]

    def losses(matrix: Matrix, name: TypeName) -> float:
        return sum(each[name] for each in measured(matrix)) if name else 0.0

    types, pinned = dict(plan.types), set(plan.pinned)
    for matrix in plan.matrices:
        place = (matrix.block, matrix.linears[0].name) if matrix.block is not None and matrix.linears else None
        if place and place in written:
            types[matrix] = written[place]
        if place in written or not measured(matrix):
            pinned.add(matrix.source)
    settled = replace(plan.with_types(types, plan.label), header_bytes=header_bytes, pinned=frozenset(pinned))
    allocated = replace(_fitted(settled, losses), pinned=plan.pinned)
    if allocated.size_bytes > _size(plan):
        raise RunFailed(
            f"With its tokenizer, the export needs {at_least(allocated.size_bytes)}, which is more than "
            f"{plan.target.size}. Ask for more, and add --restart."
        )
    message = f"The weights are {allocated.shares}; the export is {describe_bytes(allocated.size_bytes)}."
    return allocated, Finding(code="allocated", severity="info", message=message)


def _named(plan: TypedPlan, skipped: Collection[Place]) -> TypedPlan:
    """The recipe's mix, with what `--skip` and `--head-bits` say."""
    model, target, quant = plan.architecture, plan.target, plan.recipe.quant
    assert quant
    pinned: dict[Matrix, TypeName] = {}
    for matrix in plan.matrices:
        if matrix.linears:
            is_kept = (matrix.block, matrix.linears[0].unit) in skipped
        else:
            is_kept = any(is_skipped(path, target.skip) for path in _paths(model, matrix))
        if is_kept:
            pinned[matrix] = None
        elif plan.recipe.fitted and matrix.block is not None and not matrix.linears:  # small, and not measured
            pinned[matrix] = max((name for name in matrix.sizes if name), key=matrix.sizes.__getitem__, default=None)
        elif matrix.source == model.head_weight and target.head_bits:
            pinned[matrix] = plan.tensor_types.head_type(matrix, target.head_bits)
    named = plan.with_types(plan.tensor_types.of_quant(model, quant) | pinned, quant)
    return replace(named, pinned=frozenset(matrix.source for matrix in pinned))


def _paths(model: Architecture, matrix: Matrix) -> list[str]:
    """A tied table goes by both its names."""
    return [matrix.source, model.head] if matrix.source == model.head_weight else [matrix.source]


def _size(plan: TypedPlan) -> int:
    assert plan.target.size_bytes
    return plan.target.size_bytes


def _allowed(plan: TypedPlan, matrix: Matrix) -> list[TypeName]:
    """16 bits are never chosen over the widest type, whose loss is already too small to measure."""
    if matrix.source in plan.pinned:
        return [plan.types[matrix]]
    return [name for name in matrix.sizes if name] or [None]


def _sizes(plan: TypedPlan) -> range:
    """The least leaves room for the largest header."""
    by_matrix = [[matrix.sizes[name] for name in _allowed(plan, matrix)] for matrix in plan.matrices]
    margin = len(plan.tensor_types.header_bytes(plan.architecture))
    least = plan.fixed_bytes + margin + sum(map(min, by_matrix))
    return range(least, max(least, plan.fixed_bytes + sum(map(max, by_matrix))))


def _chosen(plan: TypedPlan, losses: Losses) -> dict[Matrix, TypeName]:
    options = {}
    for matrix in plan.matrices:
        options[matrix] = {name: Option(matrix.sizes[name], losses(matrix, name)) for name in _allowed(plan, matrix)}
    return choose(_size(plan) - plan.fixed_bytes, options)


def _fitted(plan: TypedPlan, losses: Losses) -> TypedPlan:
    types, tensor_types = _chosen(plan, losses), plan.tensor_types
    # Rows that are too short for a mix's main type make it as large as others, and its name would mislead.
    labels = [quant for quant, main in tensor_types.labels.items() if main in types.values()] or tensor_types.labels
    mixes = {quant: bytes_of(tensor_types.of_quant(plan.source, quant)) for quant in labels}
    nearest = min(mixes, key=lambda quant: abs(mixes[quant] - bytes_of(types)))
    return replace(plan.with_types(types, nearest), room_bytes=0)


def _usual_losses(plan: TypedPlan) -> Losses:
    """A large matrix costs more in all than a small one, but less for each weight. Padding adds no error."""
    unpadded = {matrix.source: matrix.parameters for matrix in plan.tensor_types.matrices(plan.source)}
    return lambda matrix, name: math.sqrt(unpadded[matrix.source]) * plan.tensor_types.usual_error(name)


def _expected_loss(plan: TypedPlan) -> float:
    if _size(plan) < _sizes(plan).start:
        return math.inf
    losses = _usual_losses(plan)
    return sum(losses(matrix, name) for matrix, name in _chosen(plan, losses).items())


def _padded_widths(plan: TypedPlan) -> dict[str, int]:
    """The widths that zeros would make a multiple of every type's block, by their keys in the config."""
    block, source = plan.tensor_types.widest_block, plan.source
    keys = (each.width_key for _, each in source.linears if each.split == "columns" and each.columns % block)
    return {key: math.ceil(source.config.size(key) / block) * block for key in dict.fromkeys(keys) if key}


def _with_widths(plan: TypedPlan, widths: dict[str, int], skipped: Collection[Place]) -> TypedPlan:
    return _named(replace(plan, architecture=plan.source.changed(widths), config_changes=widths), skipped)


def _best_padded(plan: TypedPlan, skipped: Collection[Place]) -> TypedPlan:
    """The plan itself, unless padding is expected to lose less at its size, or comes nearer to fitting it."""
    best = plan
    for key, width in _padded_widths(plan).items():
        padded = _with_widths(plan, best.config_changes | {key: width}, skipped)
        if _size(plan) < _sizes(best).start:
            best = min(best, padded, key=lambda each: _sizes(each).start)
        elif _expected_loss(padded) < WORTH_PADDING * _expected_loss(best):
            best = padded
    return best


def _padding_fix(padded: TypedPlan, applied: bool) -> Fix:
    config = padded.source.config
    title = ", ".join(f"pad {key} from {config[key]} to {width}" for key, width in padded.config_changes.items())
    return Fix("pad", title, 0, 0.0, "fast", {"fix": True}, "the default" if applied else "--fix", applied)


def _padded(plan: TypedPlan, key: str) -> Finding:
    before, block = plan.source.config[key], plan.tensor_types.widest_block
    message = (
        f"Rows of {before} weights cannot have the types with blocks of {block}, which suit this size better. "
        f"{key} is padded with zeros to {plan.config_changes[key]}, which changes no output."
    )
    return Finding(code="padded", severity="info", message=message, setting="fix")
