"""A model at its true sizes whose matrices are random and of low rank, so that any model runs in a moment.

What holds for every weight, such as where a scale can be folded, can be proved on it from config.json alone.
"""

import math
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from bitlathe.core.errors import Refused
from bitlathe.core.families.experts import Gating, projection_shapes
from bitlathe.core.families.overrides import SCALE_THEIR_INPUTS

RANK = 24
EXPERT_MATRIX = ".projections."  # in the name of one of IdenticalExperts' matrices
TABLE_ROWS = 1 << 12  # a lookup table repeats after this many rows
MOST_DENSE = 1 << 27  # elements of a matrix that is read otherwise than as a linear's
Shape = tuple[int, ...]
Widen = Callable[[str, Shape], tuple[Shape, int]]  # name, shape -> shape before padding, parts
_LOOKS = {"__get__", "dim", "size", "numel", "is_floating_point", "__len__", "__hash__"}
_CASTS = {"to", "float", "type", "type_as", "contiguous", "detach"}


@dataclass
class Matrix:
    """left @ right, as a fold leaves it."""

    name: str
    left: Tensor
    right: Tensor
    column_factors: Tensor | float = 1.0
    row_divisors: Tensor | float = 1.0
    column_order: Tensor | slice = field(default_factory=lambda: slice(None))  # undoes its source's `row_order`
    row_order: Tensor | slice = field(default_factory=lambda: slice(None))


class Product(NamedTuple):
    name: str  # of the matrix
    input: Tensor
    output: Tensor  # before any fold divides its rows


class IdenticalExperts(nn.Module):
    """Routed experts that are all one, told apart by a factor."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.count = len(original.get_parameter("down_proj"))
        self.gating = Gating(original)
        self.scales_inputs = type(original).__name__ in SCALE_THEIR_INPUTS
        self.transposed = getattr(original, "is_transposed", True)
        self.stack_shapes = {name: tuple(each.shape) for name, each in original.named_parameters()}
        self.inward_stack = "gate_up_proj" if "gate_up_proj" in self.stack_shapes else "up_proj"
        shapes = projection_shapes(original)
        self.projections = nn.ParameterList(torch.empty(shape, device="meta") for shape in shapes)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        *inward, down = self.projections
        factors = (top_k_weights * (1 + top_k_index / self.count)).sum(-1, keepdim=True)
        inner = self.gating.forward(None, *(linear(hidden_states, each) for each in inward))
        return linear(inner, down) * factors


class LowRankModel(TorchFunctionMode):
    """Fills a meta model, which then runs within `with low_rank:` and leaves a record of what it read."""

    def __init__(self, model: nn.Module, widen: Widen = lambda _name, shape: (shape, 1)) -> None:
        super().__init__()
        self.model = model
        self.products: list[Product] = []
        self.read: dict[str, None] = {}  # every tensor, in the order of first use
        self.opaque: set[str] = set()  # matrices that were read otherwise than by a linear or a lookup
        self.splits: dict[int, tuple[int, ...]] = {}  # how a width was cut up
        self.matrices: dict[str, Matrix] = {}
        self._widen = widen
        self._names: dict[int, str] = {}
        self._drawn: dict[object, Any] = {}
        for path, module in model.named_modules():
            for leaf, parameter in list(module.named_parameters(recurse=False)):
                name = f"{path}.{leaf}".lstrip(".")
                setattr(module, leaf, nn.Parameter(self._stand_in(name, parameter), requires_grad=False))
        self._names = {id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = (*args, *kwargs.values())
        names = [self._names[id(each)] for each in given if id(each) in self._names]
        called = getattr(func, "__name__", "")
        if called == "split" and len(args) > 1 and isinstance(args[1], list | tuple):
            self.splits.setdefault(sum(args[1]), tuple(filter(None, args[1])))
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")  # of a getter
        if not names or (called in _LOOKS and attribute not in ("T", "mT", "data")):
            return func(*args, **kwargs)
        self.read.update(dict.fromkeys(names))
        matrix = self.matrices.get(self._names.get(id(args[1]), "")) if len(args) > 1 else None
        if matrix and func is functional.linear:
            return self._linear(matrix, args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        if matrix and func is functional.embedding:
            rows = matrix.left[args[0] % len(matrix.left)]
            return rows @ matrix.right * math.sqrt(matrix.right.shape[1])
        if called in _CASTS and id(args[0]) in self._names:
            return func(*args, **kwargs)
        dense_args = [self._dense(each) for each in args]
        return func(*dense_args, **{key: self._dense(value) for key, value in kwargs.items()})

    def _linear(self, matrix: Matrix, tokens: Tensor, bias: Tensor | None) -> Tensor:
        output = (tokens[..., matrix.column_order] * matrix.column_factors) @ matrix.right.T @ matrix.left.T
        output = output if bias is None else output + bias
        self.products.append(Product(matrix.name, tokens, output))
        return (output / matrix.row_divisors)[..., matrix.row_order]

    def _dense(self, argument: Any) -> Any:
        matrix = self.matrices.get(self._names.get(id(argument), ""))
        if matrix is None:
            return argument
        self.opaque.add(matrix.name)
        if argument.numel() > MOST_DENSE or len(matrix.left) < len(argument):
            raise Refused(f"it reads the large matrix {matrix.name} in a way that bitlathe cannot follow")
        key = id(matrix.left), id(matrix.right)
        if key not in self._drawn:
            self._drawn[key] = matrix.left @ matrix.right
        return self._drawn[key]

    def _stand_in(self, name: str, parameter: Tensor) -> Tensor:
        """Tensors that differ only in their block's number share their values, so memory follows one block."""
        shape = tuple(parameter.shape)
        if not parameter.is_floating_point():
            return torch.zeros(shape, dtype=parameter.dtype)
        narrow, parts = self._widen(name, shape)
        seed = re.sub(r"\.\d+\.", ".", name, count=1)
        key = seed, shape
        if len(shape) == 2:
            if key not in self._drawn:
                owner = self.model.get_submodule(name.rpartition(".")[0])
                if isinstance(owner, nn.Embedding) and shape[0] > 1 << 20:
                    self._drawn[key] = _factors(seed, (TABLE_ROWS, narrow[1]), (TABLE_ROWS, shape[1]), parts)
                else:
                    self._drawn[key] = _factors(seed, narrow, shape, parts)
            self.matrices[name] = Matrix(name, *self._drawn[key])
        if len(shape) == 2 or parameter.numel() > MOST_DENSE:
            return torch.zeros(()).expand(shape)
        if key not in self._drawn:
            spread = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.2
            centre = 0.0 if len(shape) > 1 or "bias" in name.rpartition(".")[2] else 1.0
            self._drawn[key] = _padded(centre + spread * _noise(seed, narrow), shape, parts)
        drawn: Tensor = self._drawn[key]
        return drawn.clone() if len(shape) < 2 else drawn


def _factors(seed: str, narrow: Shape, shape: Shape, parts: int) -> tuple[Tensor, Tensor]:
    """A random matrix of the `narrow` shape, padded to `shape`: [rows, RANK] and [RANK, columns]."""
    left = _noise(seed, (narrow[0], RANK)) / math.sqrt(RANK)
    right = _noise(f"{seed}'", (narrow[1], RANK)) / math.sqrt(max(1, narrow[1]))
    return _padded(left, (shape[0], RANK), parts), _padded(right, (shape[1], RANK), 1).T


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The relative difference, which is infinite for another shape or a NaN."""
    if actual.shape != expected.shape:
        return math.inf
    error = (actual - expected).norm() / expected.norm().clamp(min=1e-12)
    return float(error.nan_to_num(math.inf, math.inf))


def _noise(name: str, shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def _padded(tensor: Tensor, shape: tuple[int, ...], parts: int) -> Tensor:
    """Zeros are added to each of `parts` runs of rows."""
    if tensor.shape == shape:
        return tensor
    padded = tensor.new_zeros(shape)
    padded.unflatten(0, (parts, -1))[:, : len(tensor) // parts] = tensor.unflatten(0, (parts, -1))
    return padded
