"""A block's tensors, made when they are asked for. A large mixture's experts fit on no small card all at once."""

from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from bitlathe.core.models.architecture import Architecture


class LazyBlock(Mapping[str, Tensor]):
    """Whatever is made is kept, but of the routed experts only the first `room` bytes."""

    def __init__(self, architecture: Architecture, index: int, make: Callable[[str], Tensor], room: int = 0) -> None:
        self._names = architecture.block_shapes(index)
        linears = architecture.block(index).linears
        self._routed = {f"{name}.weight" for linear in linears if linear.routed for name in linear.names}
        self._make, self._room = make, room
        self._kept: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name in self._kept:
            return self._kept[name]
        if name not in self._names:
            raise KeyError(name)
        tensor = self._make(name)
        if name in self._routed:
            self._room -= tensor.nbytes
        if name not in self._routed or self._room >= 0:
            self._kept[name] = tensor
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def fill(self) -> None:
        """Make all that will be kept."""
        for name in self._names:
            if name not in self._routed or self._room > 0:
                self[name]

    def shed(self) -> bool:
        """Keep no expert from now on. The result says whether that frees any memory."""
        held, self._room = self._routed & self._kept.keys(), 0
        for name in held:
            del self._kept[name]
        return bool(held)
