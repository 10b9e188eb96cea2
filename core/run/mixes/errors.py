"""A solved block's errors on disk, at a byte for each weight, so that the backward pass can build it again."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from bitlathe.core.system.disk import write_atomically
from bitlathe.core.system.transfers import upload

STEPS = 127  # from zero to a row's largest error


def write_errors(
    path: Path, modules: Iterable[str], solved: Callable[[str], Tensor], original: Mapping[str, Tensor]
) -> Path:
    """`solved` gives a new float32 weight for a module."""
    tensors = {}
    for module in modules:
        error = solved(module).sub_(original[f"{module}.weight"])
        steps = error.abs().amax(1, keepdim=True).clamp_(min=1e-30) / STEPS
        tensors[module] = error.div_(steps).round_().to(torch.int8).contiguous().cpu()
        tensors[f"{module} steps"] = steps.cpu()
    return write_atomically(path, lambda partial: save_file(tensors, partial))


class StoredErrors:
    """Each is read when it is asked for."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._file, self._device = safe_open(path, "pt"), device
        self.modules = {name for name in self._file.keys() if not name.endswith(" steps")}  # noqa: SIM118

    def of(self, module: str) -> Tensor:
        codes, steps = (upload(self._file.get_tensor(name), self._device) for name in (module, f"{module} steps"))
        return codes * steps
