"""The plan of a format in which every matrix has a named type."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

from bitlathe.core.architecture.description import Linear
from bitlathe.core.engines.units import Place
from bitlathe.core.formats.format import Scheme
from bitlathe.core.formats.tensor_types import LatentSplit, Matrix, TensorTypes, TypeName
from bitlathe.core.planning.carried import Carried
from bitlathe.core.planning.footprint import Held
from bitlathe.core.planning.plan import Plan


@dataclass(frozen=True)
class TypedPlan(Plan):
    """It leaves out draft layers, stores a tied table once, and a vision tower in a file of its own."""

    label: str = ""  # its mix, or the one that is nearest in size
    header_bytes: int = 0  # of all its files
    pinned: frozenset[str] = frozenset()  # the matrices whose type the user has chosen, by their source

    @staticmethod
    def of(plan: Plan) -> "TypedPlan":
        """With no types yet."""
        values = {each.name: getattr(plan, each.name) for each in fields(Plan)}
        typed = TypedPlan(**values)
        tower, findings = typed.tensor_types.tower_file(plan.source, plan.carried.shapes, plan.target.allow)
        header_bytes = typed.tensor_types.header_bytes(plan.architecture).start + (tower.header_bytes if tower else 0)
        carried = Carried([], tower.data_bytes, tower.data_bytes, tower.parameters) if tower else Carried([], 0, 0, 0)
        remarks = (*plan.remarks, *findings)
        typed = replace(typed, dropped_parameters=max(0, plan.carried.parameters - carried.parameters))
        return replace(typed, carried=carried, header_bytes=header_bytes, tower_file=tower, remarks=remarks)

    @property
    def tensor_types(self) -> TensorTypes:
        assert self.recipe.format.tensor_types
        return self.recipe.format.tensor_types

    @cached_property
    def matrices(self) -> Sequence[Matrix]:
        return self.tensor_types.matrices(self.architecture)

    @property
    def quant(self) -> str:
        return self.label

    @cached_property
    def types(self) -> dict[Matrix, TypeName]:
        found = {}
        for matrix in self.matrices:
            scheme = self.stored_scheme(matrix.block, matrix.linears[0] if matrix.linears else None, matrix.source)
            found[matrix] = scheme.weights.block_type if scheme else None
        return found

    @cached_property
    def fixed_bytes(self) -> int:
        """All but the matrices."""
        others = sum(self.tensor_types.other_bytes(self.architecture).values())
        return self.header_bytes + others + self.carried.size_bytes

    @cached_property
    def size_bytes(self) -> int:
        """The size of its files. Only their headers are estimated, until the tokenizer is read."""
        return self.fixed_bytes + bytes_of(self.types) + self.room_bytes

    @cached_property
    def quantized_share(self) -> float:
        quantized = sum(matrix.parameters for matrix, name in self.types.items() if name)
        return quantized / (self.architecture.parameters + self.carried.parameters)

    @cached_property
    def kept(self) -> frozenset[Place]:
        """The units, and the blocks' other matrices, that stay in 16 bit."""
        found = set()
        for matrix, name in self.types.items():
            if name is None and matrix.block is not None:
                own = matrix.source.removeprefix(f"{self.architecture.block_path(matrix.block)}.")
                found.add((matrix.block, matrix.linears[0].unit if matrix.linears else own.removesuffix(".weight")))
        return frozenset(found)

    @property
    def eight_bit(self) -> frozenset[Place]:
        return frozenset()

    @property
    def shares(self) -> str:
        """Such as "81% Q4_K, 19% Q6_K", of the matrices' weights."""
        weights: Counter[TypeName] = Counter()
        for matrix, name in self.types.items():
            weights[name] += matrix.parameters
        shares = ((count / weights.total(), name or "16 bit") for name, count in weights.most_common())
        return ", ".join(f"{share:.0%} {name}" if share >= 0.005 else f"under 1% {name}" for share, name in shares)

    def with_types(self, types: Mapping[Matrix, TypeName], label: str) -> Self:
        model, form = self.architecture, self.recipe.format
        schemes = {name: form.scheme(self.tensor_types.numbers(name)) for name in self.tensor_types.names}
        linears: dict[Place, Scheme] = {}
        others: dict[str, Scheme] = {}
        for matrix, name in types.items():
            if name and matrix.linears and matrix.block is not None:
                linears |= {(matrix.block, linear.name): schemes[name] for linear in matrix.linears}
            elif name:
                others[matrix.source] = schemes[name]
        in_order = [(index, linear.name) for index, linear in model.linears if (index, linear.name) in linears]
        head = others.pop(model.head_weight, None)
        plan = replace(
            self, schemes={place: linears[place] for place in in_order}, head=head, rounded=others, label=label
        )
        return replace(plan, held=plan._held(), quantization_config=plan.declared(()))

    def declared(self, carried: Iterable[str]) -> dict[str, Any]:
        """No file holds this. It is for the card and the reports."""
        config = self.scheme.container.write_config(self.scheme, ())
        return config | {"quant": self.label, "fitted": self.recipe.fitted, "shares": self.shares}

    def stored_scheme(self, block: int | None, linear: Linear | None, name: str) -> Scheme | None:
        return self.head if name == self.architecture.head_weight else super().stored_scheme(block, linear, name)

    def bits_of(self, block: int, linear: Linear) -> float:
        return self.scheme.format.bits_of(self.scheme_of(block, linear), linear)

    def column_order(self, block: int, linear: Linear) -> Sequence[int]:
        return self.tensor_types.column_order(self.architecture, block, linear)

    def latent_split(self, block: int, linear: Linear) -> LatentSplit | None:
        return self.tensor_types.latent_split(self.architecture, block, linear, self.scheme_of(block, linear).weights)

    def _held(self) -> Held:
        model, head = self.architecture, 0
        sizes = Counter(self.tensor_types.other_bytes(model))
        for matrix, name in self.types.items():
            if matrix.source == model.head_weight:
                head = matrix.sizes[name]
            if matrix.source != model.head_weight or model.tied:
                sizes[matrix.block] += matrix.sizes[name]
        blocks = tuple(sizes[index] for index in range(len(model.blocks)))
        return Held(blocks, sizes[None], head, model.tied, tower=self.tower_file)


def bytes_of(types: Mapping[Matrix, TypeName]) -> int:
    return sum(matrix.sizes[name] for matrix, name in types.items())
