"""A solved block, read back from its shard with gains on its modules' outputs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from bitlathe.core.checkpoint.files.headers import read_header
from bitlathe.core.checkpoint.files.tensors import TensorFiles
from bitlathe.core.exports.files import block_shard
from bitlathe.core.formats.activations import round_activations
from bitlathe.core.formats.format import Scheme
from bitlathe.core.formats.packing import pack, unpack
from bitlathe.core.formats.rescaling import rounded_to, with_row_gains
from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.tuning import norm_offsets, tuned_modules
from bitlathe.core.run.block.stored_forms import joined_latent
from bitlathe.core.system.transfers import upload


class StagedBlock(Mapping[str, Tensor]):
    """Each lookup decodes a weight on the device, with its numbers rounded just as `tensors` would store them.

    `logarithms` are those of the gains, for one of `tuned_modules` after another.
    """

    def __init__(
        self, staged: Path, plan: Plan, index: int, logarithms: Tensor, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._plan, self._index, self._device, self._dtype = plan, index, device, dtype
        self._path, self._shapes = plan.architecture.block_path(index), plan.architecture.block_shapes(index)
        self._files = TensorFiles(staged, headers=read_header(block_shard(staged, index)))
        self._linears = {name: each for each in plan.architecture.blocks[index].linears for name in each.names}
        self._offsets = norm_offsets(plan, index)
        sizes = tuned_modules(plan, index)
        gains = upload(logarithms.double().exp().float(), device)  # on the host, so that any device stores the same
        self._gains = dict(zip(sizes, gains.split([*sizes.values()]), strict=False))

    def __getitem__(self, name: str) -> Tensor:
        module = name.removesuffix(".weight")
        scheme = self._scheme(module) if module != name else None
        return self._decoded(module, scheme).to(self._dtype) if scheme else self._plain(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def tensors(self) -> dict[str, Tensor]:
        """The whole shard, with the gains in it."""
        changed: dict[str, Tensor] = {}
        for module in self._gains:
            if scheme := self._scheme(module):
                packed = pack(scheme, self._weight(module, scheme))
                changed |= {self._stored(f"{module}.{suffix}"): each.cpu() for suffix, each in packed.items()}
            else:
                changed[self._stored(f"{module}.weight")] = self._plain(f"{module}.weight").cpu()
        return {name: changed[name] if name in changed else self._files.read(name) for name in self._files.headers}

    def input_rounding(self, module: str) -> Callable[[Tensor], Tensor] | None:
        """How a server rounds a linear's input, if it does."""
        scheme = self._scheme(module)
        if scheme is None or scheme.activations is None:
            return None
        scale = None
        if scheme.input_scale:
            suffix, stored = scheme.input_scale
            scale = upload(self._read(f"{module}.{suffix}"), self._device).float().reshape(())
            scale = scale.reciprocal() if stored.of_inputs == "divisor" else scale
        return partial(round_activations, numbers=scheme.activations, scale=scale)

    def _scheme(self, module: str) -> Scheme | None:
        return self._plan.stored_scheme(self._index, self._linears.get(module), f"{self._path}.{module}.weight")

    def _plain(self, name: str) -> Tensor:
        module, tensor = name.removesuffix(".weight"), upload(self._read(name), self._device)
        if module not in self._gains:
            return tensor
        changes = self._gains[module].view(-1, *[1] * (tensor.dim() - 1)) - 1
        return rounded_to(tensor + changes * (tensor.float() + self._offsets.get(module, 0.0)), tensor.dtype)

    def _decoded(self, module: str, scheme: Scheme) -> Tensor:
        linear = self._linears.get(module)
        if linear is None:
            return self._weight(module, scheme).dequantize()
        if split := self._plan.latent_split(self._index, linear):
            stored = upload(self._read(f"{module}.{split.suffix}"), self._device)
            keys = unpack(replace(scheme, weights=split.keys), {scheme.codes: stored})
            return joined_latent(keys.dequantize(), self._weight(module, scheme).dequantize(), split)
        pieces = scheme.container.pieces(linear, module)
        parts = [self._weight(piece, scheme, rows).dequantize() for piece, rows in pieces.items()]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        if order := self._plan.column_order(self._index, linear):
            return weight[:, upload(torch.tensor(order, device="cpu").argsort(), self._device)]
        return weight

    def _weight(self, module: str, scheme: Scheme, rows: int | None = None) -> QuantizedWeight:
        packed = {}
        # Our groups are in order, and comparing a table of them would make the host wait.
        for suffix in scheme.tensors(1, 1).keys() - {"g_idx"}:
            if self._stored(f"{module}.{suffix}") in self._files.headers:
                tensor = self._read(f"{module}.{suffix}")
                is_layout = tensor.dim() == 1 and not tensor.is_floating_point()  # which the host reads
                packed[suffix] = tensor if is_layout else upload(tensor, self._device)
        weight = unpack(scheme, packed, rows)
        weight = weight.with_tensors(upload(each, self._device) for each in weight.tensors)
        return with_row_gains(weight, self._gains[module]) if module in self._gains else weight

    def _read(self, name: str) -> Tensor:
        return self._files.read(self._stored(name))

    def _stored(self, name: str) -> str:
        return self._plan.engine.stored_name(self._plan.architecture, f"{self._path}.{name}")
