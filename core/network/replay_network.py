"""The network of a derived family. Each block runs within the model's own forward pass: see derived/replay.py."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.core.architecture.derivation import Derivation, Passing
from bitlathe.core.families.derived.meta_model import float32_names, join
from bitlathe.core.families.derived.replay import Replay
from bitlathe.core.network.network import Network, Pass
from bitlathe.core.network.skeleton import put_tensor
from bitlathe.core.network.weights import Weights


@dataclass(frozen=True)
class Layout:
    """Where a checkpoint's tensors go in transformers' model, and how its blocks hand on their results."""

    blocks_path: str
    passing: Passing
    outer: Mapping[str, str]  # from the model's names to the checkpoint's
    prelude: Sequence[str]  # the model's names of those that are read before the last block ends
    module_path: Callable[[str], str]  # within a block, from the checkpoint's names to the model's
    joined: Sequence[str] = ()

    @staticmethod
    def derived(found: Derivation) -> "Layout":
        names = found.built.__getitem__
        return Layout(found.built_blocks_path, found.passing, found.built_outer, found.prelude, names, found.joined)


class ReplayNetwork(Network):
    """Holds what every pass reads before the blocks. Of that, the lookup tables stay in the host's memory."""

    def __init__(
        self, weights: Weights, device: torch.device, dtype: torch.dtype, longest: int, model: Any, layout: Layout
    ) -> None:
        """`model` is from `meta_model`."""
        super().__init__(weights.architecture, device, dtype)
        if device.type == "cpu":  # it would advise installing kernels that need a GPU
            logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
        self._layout = layout
        self._zero = torch.zeros((), device=device, dtype=dtype)
        self._model = model
        for module in self._model.modules():
            for leaf, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, leaf, buffer if buffer.is_meta else buffer.to(device))
        self._blocks = deepcopy(list(self._model.get_submodule(layout.blocks_path)))
        for index, block in enumerate(self._blocks):
            self._join(index, block)
        # Models ask their parameters for a device and a dtype, even those that text never reaches.
        parameters = self._model.named_parameters(remove_duplicate=False)
        self._put({name: self._nothing(each) for name, each in parameters})
        self._replay = Replay(self._model, layout.blocks_path, layout.passing, longest)
        self.width = self._replay.width
        # The number of indices goes with a sample's length.
        self.pads = not any(slot.indices for slot in layout.passing.slots)
        for built in layout.prelude:
            owner = self._model.get_submodule(built.rpartition(".")[0])
            if isinstance(owner, nn.Embedding) and built.endswith(".weight"):
                self._keep_on_host(owner, self._read(weights, built))
            else:
                self._put(self._on_device(weights, [built]))

    def embedder(self, weights: Weights) -> Pass:
        return lambda ids: self._replay.start(ids.to(self.device), self.dtype)

    def run_block(self, index: int, block: nn.Module, hidden: Tensor) -> Tensor:
        if index or not hidden.requires_grad:
            return self._replay.run(index, block, hidden)

        def attach(_module: nn.Module, _ids: object, looked_up: Tensor) -> Tensor:
            """The first block's rows hold only ids. The gradient at what those look up goes to the states' place."""
            place = self.hidden_states(hidden)[..., : looked_up.shape[-1]]
            return looked_up + (place - place.detach()) if place.shape == looked_up.shape else looked_up

        with self._model.get_input_embeddings().register_forward_hook(attach):
            return self._replay.run(index, block, hidden)

    def looked_up(self, weights: Weights, ids: Tensor) -> Tensor:
        rows: Tensor = self._model.get_input_embeddings()(ids.to(self.device))
        return rows

    def head(self, weights: Weights) -> Pass:
        return partial(self._logits, self._on_device(weights, self._postlude()))

    def whole(self, weights: Weights, blocks: Iterable[nn.Module]) -> Any:
        self._model.set_submodule(self._layout.blocks_path, nn.ModuleList(blocks))
        self._put(self._on_device(weights, self._postlude()))
        return self._model

    def module_path(self, name: str) -> str:
        return self._layout.module_path(name)

    def hidden_states(self, rows: Tensor) -> Tensor:
        return self._replay.hidden_states(rows)

    def _postlude(self) -> list[str]:
        return [name for name in self._layout.outer if name not in self._layout.prelude]

    def _logits(self, postlude: Mapping[str, Tensor], rows: Tensor) -> Tensor:
        self._put(postlude)
        try:
            return self._replay.logits(rows)
        finally:
            self._put({name: self._nothing(each) for name, each in postlude.items()})

    def _nothing(self, like: Tensor) -> Tensor:
        """Zeros that take no memory."""
        return self._zero.expand(like.shape)

    def _join(self, index: int, block: nn.Module) -> None:
        """Give the block a linear for each piece in which the publisher stores one."""
        built = self.architecture.derivation.built if self.architecture.derivation else {}
        shapes = {built.get(name, ""): shape for name, shape in self._shapes(index).items()}
        for path in self._layout.joined:
            pieces = sorted(name for name in shapes if re.fullmatch(rf"{re.escape(path)}\.\d\.weight", name))
            if pieces:
                join(block, path, [shapes[name][0] for name in pieces])

    def _shapes(self, index: int) -> dict[str, tuple[int, ...]]:
        return self.architecture.block_shapes(index) if self._layout.joined else {}

    def _read(self, weights: Weights, built: str) -> Tensor:
        name = self._layout.outer[built]
        return weights.head() if name == f"{self.architecture.head}.weight" else weights.tensor(name)

    def _on_device(self, weights: Weights, names: Iterable[str]) -> dict[str, Tensor]:
        exact = float32_names(self._model)
        return {name: self._cast(self._read(weights, name), bool(exact.search(name))) for name in names}

    def _put(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            put_tensor(self._model, name, tensor)

    def _keep_on_host(self, embedding: nn.Embedding, table: Tensor) -> None:
        """Each lookup sends the device only the rows that it wants. Subclasses scale them, so their code still runs."""
        resting = nn.Parameter(table, requires_grad=False)
        embedding.weight, embedding.padding_idx = resting, None
        if type(embedding).__name__.endswith("PositionalEmbedding"):  # it is given no ids, and is small
            embedding.weight = self._parameter(table)
            return

        def before(_module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            used, positions = args[0].cpu().unique(return_inverse=True)
            embedding.weight = self._parameter(table[used])
            return (positions.to(self.device),)

        embedding.register_forward_pre_hook(before)
        embedding.register_forward_hook(lambda *_: setattr(embedding, "weight", resting), always_call=True)
