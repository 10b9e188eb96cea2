"""Running one block within the model's own forward pass, while the blocks before it only hand back what was saved.

All that passes between blocks is packed into one row for each token, with the token's id. So it is stored, batched,
shared among workers and resumed just as plain hidden states are.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from bitlathe.core.architecture.derivation import BATCH, DIGITS, LENGTH, Passing, Slot
from bitlathe.core.errors import RunFailed

BASE = 256
SHIFT = 2  # an index may be -1, and 0 means that there is none
Key = tuple[str | int, ...]


class _Done(Exception):
    """The rest of the model is not needed."""


class Replay:
    """Takes over a model's blocks. `longest` is the most tokens in a sample."""

    def __init__(self, model: nn.Module, blocks_path: str, passing: Passing, longest: int) -> None:
        self._model, self._passing = model, passing
        self._capacities = [slot.capacity(longest) for slot in passing.slots]
        self._widths = passing.widths(longest)
        self.width = sum(self._widths)
        self._saved: dict[Key, Tensor] = {}
        self._next = 0  # the block that really runs
        self._block: Callable[..., Any] = nn.Identity()
        for index, block in enumerate(model.get_submodule(blocks_path).children()):
            block.forward = partial(self._stand_in, index)

    def start(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows [batch, length, width] before the first block."""
        return pad(to_digits(ids[..., None], 1).to(dtype), (0, self.width - DIGITS))

    def run(self, index: int, block: Callable[..., Any], rows: Tensor) -> Tensor:
        self._block = block
        try:
            self._forward(index, rows)
        except _Done:
            return self._packed(rows)
        finally:
            self._block, self._saved = nn.Identity(), {}
        raise RunFailed(f"The model passed over its block {index}.")

    def logits(self, rows: Tensor) -> Tensor:
        """From the last block's rows, or from any run of their tokens."""
        try:
            logits: Tensor = self._forward(len(self._passing.returns), rows).logits
        finally:
            self._saved = {}
        return logits

    def hidden_states(self, rows: Tensor) -> Tensor:
        return rows[..., DIGITS : DIGITS + self._widths[1]]

    def _packed(self, rows: Tensor) -> Tensor:
        """The ids of `rows`, with all that has been saved since."""
        columns = [rows[..., :DIGITS]]
        for number, slot in enumerate(self._passing.slots):
            if slot.path in self._saved:
                columns.append(_pack(slot, self._saved[slot.path], self._capacities[number]))
            else:
                columns.append(rows.new_zeros(*rows.shape[:2], self._widths[number + 1]))
        return torch.cat([each.to(rows.dtype) for each in columns], -1)

    def _forward(self, index: int, rows: Tensor) -> Any:
        ids, *columns = rows.split(self._widths, -1)
        pairs = zip(self._passing.slots, columns, strict=True)
        self._saved = {slot.path: _unpack(slot, each) for slot, each in pairs if slot.since < index}
        self._next = index
        return self._model(input_ids=from_digits(ids)[..., 0].clamp(min=0), use_cache=False)

    def _stand_in(self, index: int, *args: Any, **kwargs: Any) -> Any:
        shared = dictionaries(args, kwargs)
        if index == self._next:
            self._saved |= leaves(self._block(*args, **kwargs), shared)
            raise _Done
        if index == 0:
            self._restore(shared)
        count = self._passing.returns[index]
        if not count:
            return self._saved[0,]
        return tuple(self._saved.get((place,)) for place in range(count))

    def _restore(self, shared: Mapping[str | int, MutableMapping[Any, Any]]) -> None:
        for (argument, *within), tensor in self._saved.items():
            if len(within) == 1:
                shared[argument][within[0]] = tensor
            elif within:
                shared[argument][within[0]] = (*shared[argument].get(within[0], ()), tensor)


def dictionaries(args: Any, kwargs: Mapping[str, Any]) -> dict[str | int, MutableMapping[Any, Any]]:
    """The arguments through which a block can leave something for later ones, such as shared keys and values."""
    arguments: list[tuple[str | int, Any]] = [*enumerate(args), *kwargs.items()]
    return {key: each for key, each in arguments if isinstance(each, MutableMapping) and _is_shared(key)}


def leaves(output: Any, shared: Mapping[str | int, Mapping[Any, Any]]) -> Iterator[tuple[Key, Tensor]]:
    """The tensors that a block returned, and those in its dictionaries."""
    for place, each in enumerate((output,) if isinstance(output, Tensor) else output):
        if isinstance(each, Tensor):
            yield (place,), each
    for argument, dictionary in shared.items():
        for key, value in dictionary.items():
            if isinstance(value, Tensor):
                yield (argument, key), value
            elif isinstance(value, tuple):
                yield from (((argument, key, place), each) for place, each in enumerate(value))


def _is_shared(argument: str | int) -> bool:
    """Some models pass masks and rotations in a dictionary, by kind of layer. Those are made anew in every pass."""
    return not any(word in str(argument) for word in ("mask", "position"))


def _pack(slot: Slot, tensor: Tensor, capacity: int) -> Tensor:
    by_token = tensor.movedim((slot.shape.index(BATCH), slot.shape.index(LENGTH)), (0, 1))
    return (to_digits(by_token, capacity) if slot.indices else by_token).flatten(2)


def _unpack(slot: Slot, columns: Tensor) -> Tensor:
    rest = [size for size in slot.shape if size >= 0]
    if slot.indices:
        numbers = from_digits(columns.unflatten(2, (*rest[:-1], -1)))
        by_token = numbers[..., : int((numbers.flatten(0, -2)[0] > -SHIFT).sum())]
    else:
        by_token = columns.unflatten(2, rest)
    return by_token.movedim((0, 1), (slot.shape.index(BATCH), slot.shape.index(LENGTH))).contiguous()


def to_digits(numbers: Tensor, capacity: int) -> Tensor:
    """[..., n] -> [..., capacity * DIGITS]."""
    if numbers.shape[-1] > capacity:
        raise RunFailed(
            f"A block passes on {numbers.shape[-1]} indices for each token, more than the {capacity} expected."
        )
    shifted = pad(numbers.long() + SHIFT, (0, capacity - numbers.shape[-1]))
    return torch.stack([shifted // BASE**place % BASE for place in range(DIGITS)], -1).flatten(-2)


def from_digits(digits: Tensor) -> Tensor:
    places = digits.detach().long().unflatten(-1, (-1, DIGITS)).unbind(-1)
    return torch.stack([each * BASE**place for place, each in enumerate(places)]).sum(0) - SHIFT
