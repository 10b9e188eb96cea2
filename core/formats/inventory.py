"""A quantized checkpoint's headers against what its config.json says that they must be."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from bitlathe.core.formats.declaration import FLOATS, Stored
from bitlathe.core.formats.layout import stored_tensors
from bitlathe.core.formats.names import stored_name
from bitlathe.core.formats.scheme import Scheme
from bitlathe.core.models.architecture import Architecture
from bitlathe.core.models.description import Linear
from bitlathe.core.models.headers import TensorInfo
from bitlathe.core.project.settings import EngineName


class Fault(NamedTuple):
    kind: Literal["missing", "misshapen"]
    tensor: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.tensor} {self.detail or 'is missing'}"


class Module(NamedTuple):
    """One linear as it is stored."""

    linear: Linear
    name: str  # within its block, by our names
    path: str  # in the files
    suffixes: tuple[str, ...]  # of its packed tensors; none if it is in 16 bit


@dataclass
class Inventory:
    naming: EngineName  # an engine whose names the files use
    blocks: list[list[Module]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    scalar_scales: list[tuple[Linear, str]] = field(default_factory=list)  # FP8 scales of shape [], not [1]
    accounted: set[str] = field(default_factory=set)


def take_inventory(architecture: Architecture, scheme: Scheme, headers: Mapping[str, TensorInfo]) -> Inventory:
    inventory = Inventory("vllm-0.10" if any(".experts.0.w1." in name for name in headers) else "vllm-0.35")

    def check(name: str, wanted: Stored, linear: Linear | None = None) -> None:
        found = headers.get(name)
        if found is None:
            inventory.faults += [] if wanted.optional else [Fault("missing", name)]
            return
        inventory.accounted.add(name)
        if linear and wanted.shape == (1,) and not found.shape:
            inventory.scalar_scales.append((linear, name))
        elif tuple(found.shape) != wanted.shape:
            inventory.faults.append(Fault("misshapen", name, f"has shape {[*found.shape]}, not {[*wanted.shape]}"))
        if found.dtype not in wanted.dtypes:
            inventory.faults.append(Fault("misshapen", name, f"has dtype {found.dtype}, not {wanted.dtypes[0]}"))

    for name, shape in architecture.outer_shapes().items():
        check(name, Stored(FLOATS, shape))
    for index, block in enumerate(architecture.blocks):
        prefix, modules = architecture.block_path(index), []
        for name, shape in block.plain:
            check(stored_name(architecture, inventory.naming, f"{prefix}.{name}"), Stored(FLOATS, shape))
        for linear in block.linears:
            packed = stored_tensors(scheme, linear.rows, linear.columns)
            plain = {"weight": Stored(FLOATS, (linear.rows, linear.columns))}
            for name in linear.names:
                path = stored_name(architecture, inventory.naming, f"{prefix}.{name}.")[:-1]
                is_plain = f"{path}.weight" in headers and headers[f"{path}.weight"].dtype in FLOATS
                for suffix, wanted in (plain if is_plain else packed).items():
                    check(f"{path}.{suffix}", wanted, linear)
                suffixes = tuple(suffix for suffix in packed if not is_plain and f"{path}.{suffix}" in headers)
                modules.append(Module(linear, name, path, suffixes))
        inventory.blocks.append(modules)
    return inventory
