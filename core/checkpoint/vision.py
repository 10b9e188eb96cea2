"""A checkpoint's tower and its processor's files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.checkpoint.files.image_settings import processor_documents
from bitlathe.core.network.weights import Vision


class _Tensors(Mapping[str, Tensor]):
    def __init__(self, names: list[str], read: Callable[[str], Tensor]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> Tensor:
        return self._read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def vision_of(
    model: Architecture,
    folder: Path,
    names: Iterable[str],
    read: Callable[[str], Tensor],
    adapter_folder: Path | None = None,
) -> Vision | None:
    """`names` are all that `read` takes."""
    if not model.takes_pictures:
        return None
    within = tuple(f"{tower}." for tower in model.towers)
    tensors = _Tensors([name for name in names if f"{name}.".startswith(within)], read)
    return Vision(model.document, tensors, processor_documents(folder, adapter_folder))
