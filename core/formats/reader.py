"""Reading a quantized checkpoint back, ours or another tool's, a block at a time."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from bitlathe.core.errors import Refused
from bitlathe.core.formats.inventory import Module, take_inventory
from bitlathe.core.formats.layout import read_declaration
from bitlathe.core.formats.names import stored_name
from bitlathe.core.formats.packing import check_readable, unpack
from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.models.architecture import describe
from bitlathe.core.models.source import read_config
from bitlathe.core.models.tensors import TensorFiles


class StoredBlock(NamedTuple):
    plain: dict[str, Tensor]  # by tensor name within the block
    packed: dict[str, dict[str, Tensor]]  # by module name, then suffix: what `packing.unpack` takes


class Export:
    """Every tensor's name and shape is checked on opening."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self.document = read_config(str(folder))
        self.scheme = read_declaration(self.document).scheme
        check_readable(self.scheme)
        self.architecture = describe(self.document)
        self.files = TensorFiles(self.folder)
        self.inventory = take_inventory(self.architecture, self.scheme, self.files.headers)
        if faults := self.inventory.faults:
            raise Refused(
                f"{folder} does not match its config.json: {faults[0]}"
                f"{f', and {len(faults) - 1} more tensors are wrong' * (len(faults) > 1)}. "
                "`bitlathe check` lists them. Download or quantize it again."
            )

    def tensor(self, name: str) -> Tensor:
        """One of `architecture.outer_shapes()`."""
        return self.files.read(name)

    def packed(self, module: Module) -> dict[str, Tensor]:
        return {suffix: self.files.read(f"{module.path}.{suffix}") for suffix in module.suffixes}

    def weight(self, module: Module) -> QuantizedWeight:
        try:
            return unpack(self.scheme, self.packed(module))
        except (IndexError, RuntimeError) as error:  # what the headers cannot show: a bad g_idx or weight_shape
            raise Refused(f"{module.path} in {self.folder} is damaged ({error}). Download it again.") from None

    def stored_block(self, index: int) -> StoredBlock:
        packed = {module.name: self.packed(module) for module in self.inventory.blocks[index] if module.suffixes}
        return StoredBlock(self._plain(index), packed)

    def block(self, index: int) -> dict[str, Tensor]:
        """The keys of `architecture.block_shapes(index)`, with quantized weights decoded to float32."""
        quantized = (module for module in self.inventory.blocks[index] if module.suffixes)
        return self._plain(index) | {f"{module.name}.weight": self.weight(module).dequantize() for module in quantized}

    def _plain(self, index: int) -> dict[str, Tensor]:
        names = [name for name, _ in self.architecture.blocks[index].plain]
        names += [f"{module.name}.weight" for module in self.inventory.blocks[index] if not module.suffixes]
        path, naming = self.architecture.block_path(index), self.inventory.naming
        return {name: self.files.read(stored_name(self.architecture, naming, f"{path}.{name}")) for name in names}
