"""A model's forward pass in pieces: the embedding, any one block, the head. All the arithmetic is transformers'."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.errors import RunFailed
from bitlathe.core.families.experts import Projection, RoutedExperts, fetching
from bitlathe.core.network.lazy import LazyBlock
from bitlathe.core.network.sample import Sample, Shown
from bitlathe.core.network.stored import StoredBlock
from bitlathe.core.network.weights import Weights
from bitlathe.core.system.devices import total_memory
from bitlathe.core.system.shares import RESIDENT_EXPERTS
from bitlathe.core.system.transfers import upload

Pass = Callable[[Tensor], Tensor]
EMBEDDED = 512  # about how many tokens are embedded at once


class _StopAtInput(Exception):
    def __init__(self, input_: Tensor) -> None:
        self.input = input_


def _stop(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    raise _StopAtInput(arguments[0])


class Network(ABC):
    """Holds no block's weights. Batches are padded on the right, where causal attention needs no mask."""

    width: int  # of a token's row in the states between blocks
    pads = True  # False: the samples of a batch must be of one length
    windows_in_cache = False  # True: every window of its attention shows in its cache, and none only in its code
    _model: Any
    _blocks: list[nn.Module]  # on the meta device

    def __init__(self, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        self.architecture, self.device, self.dtype = architecture, device, dtype

    @abstractmethod
    def embedder(self, weights: Weights) -> Pass:
        """From ids [batch, length] to the first block's input [batch, length, width]."""

    @abstractmethod
    def run_block(self, index: int, block: nn.Module, hidden: Tensor) -> Tensor:
        """[batch, length, width] through a block made by `build_block`."""

    @abstractmethod
    def head(self, weights: Weights) -> Pass:
        """From the last block's output [batch, length, width] to logits [batch, length, vocabulary]."""

    @abstractmethod
    def whole(self, weights: Weights, blocks: Iterable[nn.Module]) -> Any:
        """transformers' model with all its weights in place. This uses the network up."""

    @abstractmethod
    def module_path(self, name: str) -> str:
        """Where a name of the export's block is in transformers' block."""

    def embed_samples(self, weights: Weights, samples: Sequence[Sample]) -> Iterator[Tensor]:
        """The first block's input [tokens, width], a few samples at a time."""
        assert not any(sample.shown for sample in samples), "this network was not made for pictures"
        embed = self.embedder(weights)
        for length, group in groupby(samples, len):  # so that none is padded
            ids = torch.tensor([sample.ids for sample in group], device="cpu")
            yield from (embed(some).flatten(0, 1) for some in ids.split(math.ceil(EMBEDDED / length)))

    def showing(self, rows: Sequence[tuple[Shown, int]], count: int) -> AbstractContextManager[None]:
        """For a call of the `whole` model on `count` tokens of each row.

        `rows` has the pictures of each, if they have any, and the first token's position, which is negative in padding.
        """
        assert not rows, "this network was not made for pictures"
        return nullcontext()

    def picture_tokens(self, rows: Tensor) -> Tensor | None:
        """[..., width] -> whether the tower gave each token's embedding, [...]. None: it gave none."""
        return None

    def hidden_states(self, rows: Tensor) -> Tensor:
        """[..., width] -> [..., hidden], without whatever else the blocks pass on."""
        return rows

    def looked_up(self, weights: Weights, ids: Tensor) -> Tensor:
        """The embeddings [batch, length, hidden], as the gradients at the first block's input refer to them."""
        return self.embedder(weights)(ids)

    def module_of(self, block: nn.Module, linear: str) -> nn.Module:
        return block.get_submodule(self.module_path(f"{linear}.weight").removesuffix(".weight"))

    def run_until(self, index: int, block: nn.Module, hidden: Tensor, last: nn.Module | None) -> Tensor:
        """What `last` is given within the block; if it is None or never called, the block's output."""
        try:
            with last.register_forward_pre_hook(_stop) if last is not None else nullcontext():
                return self.run_block(index, block, hidden)
        except _StopAtInput as reached:
            return reached.input

    def head_input(self, weights: Weights) -> Pass:
        """From the last block's output to what the head's matrix reads, [batch, length, hidden]."""
        head = self._up_to_head(weights)

        def reach(hidden: Tensor) -> Tensor:
            try:
                with self._model.get_output_embeddings().register_forward_pre_hook(_stop):
                    head(hidden)
            except _StopAtInput as reached:
                return reached.input
            raise RunFailed("This model never calls its head as a layer. Leave out --head-bits.")

        return reach

    def _up_to_head(self, weights: Weights) -> Pass:
        """`head`, for a pass that stops before the matrix, and so need not load it."""
        return self.head(weights)

    def on_device(self, index: int, weights: Mapping[str, Tensor], sharers: int = 1) -> LazyBlock:
        """A block's weights, sent as they are needed. `sharers` such blocks divide the room for experts."""
        room = int(RESIDENT_EXPERTS * total_memory(self.device)) // sharers
        # What the device keeps, the host need not.
        on_cached = weights.on_host.forget if isinstance(weights, StoredBlock) else None
        return LazyBlock(self.architecture, index, lambda name: upload(weights[name], self.device), room, on_cached)

    def load_block(self, index: int, weights: Weights) -> nn.Module:
        return self.build_block(index, self.on_device(index, weights.block_for(index, self.device)))

    def resident_block(self, index: int, weights: Weights) -> nn.Module:
        """The block with all its experts on the device, ready for use."""
        exact = self.architecture.blocks[index].full_precision
        stored = weights.block_for(index, self.device)
        return self.build_block(index, {name: self._cast(stored[name], name in exact) for name in stored})

    def deferred_block(self, index: int, load: Callable[[], nn.Module]) -> nn.Module:
        """A block that takes no memory, since it is loaded for each call."""
        block: nn.Module = deepcopy(self._blocks[index], {id(self._model.config): self._model.config})
        block.forward = lambda *args, **kwargs: load()(*args, **kwargs)
        return block

    def build_block(self, index: int, weights: Mapping[str, Tensor]) -> nn.Module:
        """Block `index` filled with `weights`, which it shares where they have the right device and dtype.

        An expert's are looked up each time it is used.
        """
        block: nn.Module = deepcopy(self._blocks[index], {id(self._model.config): self._model.config})
        description = self.architecture.blocks[index]
        routed: set[str] = set()
        if experts := description.experts:

            def projection(name: str) -> Projection:
                routed.add(name)
                return fetching(lambda: self._cast(weights[name]))

            path = self.module_path(experts.module)
            projections = []
            for number in range(experts.count):
                projections.append([projection(f"{name}.weight") for name in experts.names(number)])
            block.set_submodule(path, RoutedExperts(block.get_submodule(path), projections))
        parts: dict[str, list[Tensor]] = {}
        for name in (name for name in weights if name not in routed):
            tensor = self._cast(weights[name], name in description.full_precision)
            parts.setdefault(self.module_path(name), []).append(tensor)
        state = {name: torch.cat(each) if len(each) > 1 else each[0] for name, each in parts.items()}
        # With no shared experts, transformers still builds an MLP of width 0.
        for name, parameter in block.named_parameters():
            if not parameter.numel():
                state[name] = torch.empty_like(parameter, device=self.device, dtype=self.dtype)
        block.requires_grad_(False).load_state_dict(state, assign=True)
        return block

    def _cast(self, tensor: Tensor, full_precision: bool = False) -> Tensor:
        dtype = torch.float32 if full_precision else self.dtype
        return tensor.to(self.device, dtype if tensor.is_floating_point() else tensor.dtype)

    def _parameter(self, tensor: Tensor) -> nn.Parameter:
        return nn.Parameter(self._cast(tensor), requires_grad=False)
