"""Where an input's channel scales, and a rotation, can be folded. Each candidate is tried, and used if exact."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from bitlathe.core.architecture.description import Fold, Input, Rows, source_rows
from bitlathe.core.families.derived.low_rank import EXPERT_MATRIX, LowRankModel, Matrix, relative_error
from bitlathe.core.families.derived.tracing import BlockTrace, hidden_of

SPREAD = 6  # trial factors lie within 2 ** ±SPREAD, as AWQ's do, so that a clamp bites
TOLERANCE = 2e-3
NEAREST = 5  # how many of the linears before an input are tried as its source


def with_fold(low_rank: LowRankModel, block: BlockTrace, input_: Input, heads: int) -> Input:
    """`input_` names matrices within the block. The result has the first fold that leaves every product as it was."""
    for fold in _candidates(low_rank, block, input_, heads):
        if (EXPERT_MATRIX in fold.source) != input_.per_expert:
            continue
        if _is_exact(low_rank, block, replace(input_, fold=fold)):
            freer = _freer(low_rank, block, input_, fold, heads)
            exact = (each for each in freer if _is_exact(low_rank, block, replace(input_, fold=each)))
            return replace(input_, fold=next(exact, fold))
    return input_


def _is_exact(low_rank: LowRankModel, block: BlockTrace, input_: Input) -> bool:
    low_rank.products = []
    with folded(low_rank, block.path, input_), low_rank:
        output = block.rerun()
    expected = [each.output for each in block.products] + [hidden_of(block.output)]
    actual = [each.output for each in low_rank.products] + [output]
    return len(actual) == len(expected) and max(map(relative_error, actual, expected)) < TOLERANCE


def _freer(low_rank: LowRankModel, block: BlockTrace, input_: Input, fold: Fold, heads: int) -> Iterator[Fold]:
    """What a fold into a linear may allow besides positive scales, the most first."""
    if not fold.rows:
        return
    columns = low_rank.matrices[f"{block.path}.{input_.linears[0]}"].right.shape[1]
    has_one_reader = len(input_.linears + input_.bystanders) == 1 and EXPERT_MATRIX not in input_.linears[0]
    if has_one_reader and columns % heads == 0:
        head = columns // heads
        rows = fold.rows if fold.rows.run == head else Rows(head, fold.rows.start, stride=head)
        yield replace(fold, rows=rows, rotates=True)
    yield replace(fold, gated=True)


@contextmanager
def folded(low_rank: LowRankModel, path: str, input_: Input) -> Iterator[None]:
    """The low-rank model with random scales folded in, as a run would fold AWQ's.

    For a rotation, each head's rows also move along by one. Only a linear map lets that and signed scales by.
    """
    fold = input_.fold
    assert fold
    readers = [low_rank.matrices[f"{path}.{name}"] for name in input_.linears + input_.bystanders]
    columns = readers[0].right.shape[1]
    source = low_rank.model.get_parameter(f"{path}.{fold.source}")
    exponents = torch.rand(len(source), generator=torch.Generator().manual_seed(0)) * 2 - 1
    factors = (SPREAD * exponents).exp2()
    if fold.signed:
        factors[::3] *= -1
    with ExitStack() as undo:
        if fold.rows:
            rows = torch.tensor(source_rows(fold.rows, columns))
            matrix = low_rank.matrices[f"{path}.{fold.source}"]
            undo.callback(setattr, matrix, "row_divisors", matrix.row_divisors)
            matrix.row_divisors = torch.ones(len(source)).index_put_((rows,), factors[rows])
            factors = factors[rows]
            if fold.rotates:
                _roll_heads(undo, matrix, readers, rows.view(-1, fold.rows.run))
        else:
            norm = low_rank.model.get_submodule(f"{path}.{fold.source}".rpartition(".")[0])
            change_until(undo, source, (source + fold.offset) / factors - fold.offset)
            if isinstance(bias := getattr(norm, "bias", None), Tensor):
                change_until(undo, bias, bias / factors)
        for matrix in readers:
            undo.callback(setattr, matrix, "column_factors", matrix.column_factors)
            matrix.column_factors = factors
        yield


def _roll_heads(undo: ExitStack, source: Matrix, readers: Sequence[Matrix], rows: Tensor) -> None:
    """`rows` [query heads, size] are the source's."""
    undo.callback(setattr, source, "row_order", source.row_order)
    source.row_order = torch.arange(len(source.left)).index_put_((rows,), rows.roll(1, 1))
    for reader in readers:
        undo.callback(setattr, reader, "column_order", reader.column_order)
        reader.column_order = torch.arange(rows.numel()).view_as(rows).roll(-1, 1).flatten()


def change_until(undo: ExitStack, parameter: Tensor, value: Tensor) -> None:
    """Sets the parameter until `undo` closes."""
    undo.callback(parameter.copy_, parameter.clone())
    parameter.copy_(value)


def _candidates(low_rank: LowRankModel, block: BlockTrace, input_: Input, heads: int) -> Iterator[Fold]:
    names = [each.name.removeprefix(f"{block.path}.") for each in block.products]
    first = min(names.index(name) for name in input_.linears + input_.bystanders)
    seen = block.products[first].input
    columns = seen.shape[-1]
    for name, output in block.called:
        weight = getattr(block.module.get_submodule(name), "weight", None)
        if isinstance(weight, nn.Parameter) and weight.shape == (columns,) and same_values(output, seen):
            yield from (Fold(f"{name}.weight", offset=offset) for offset in (0.0, 1.0))
            return
    earlier = [name for name in reversed(names[:first]) if names.count(name) == 1]
    for name in earlier[:NEAREST]:
        if f"{block.path}.{name}" not in low_rank.opaque:
            rows = len(low_rank.matrices[f"{block.path}.{name}"].left)
            yield from (Fold(name, pattern) for pattern in dict.fromkeys(_patterns(rows, columns, heads)))


def _patterns(rows: int, columns: int, heads: int) -> Iterator[Rows]:
    """The ways in which a linear's rows are known to become a later one's columns."""
    head = columns // heads if columns % heads == 0 else 0
    if rows >= columns:
        yield Rows(columns, start=rows - columns)  # up after gate, or v after q and k
        yield Rows(columns)
    if head and rows > columns and rows % heads == 0:
        yield Rows(head, start=rows // heads - head, stride=rows // heads)  # each head's values after its keys
    for values in (rows, (rows - columns) // 2):  # alone, or after q and k
        if head and 0 < values < columns and values % head == 0 and columns % values == 0:
            yield Rows(head, start=rows - values, stride=head, repeat=columns // values)


def same_values(one: object, other: Tensor) -> bool:
    return isinstance(one, Tensor) and one.numel() == other.numel() and torch.equal(one.flatten(), other.flatten())


def all_folded(low_rank: LowRankModel, folds: Sequence[tuple[str, Input]]) -> ExitStack:
    stack = ExitStack()
    for path, input_ in folds:
        stack.enter_context(folded(low_rank, path, input_))
    return stack
