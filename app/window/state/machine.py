"""What this machine has free. The GPU is asked through its driver's own tool, as the window never imports torch."""

import contextlib
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

MIB = 1 << 20


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int


def has_gpu_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def find_gpus() -> list[Gpu]:
    """Can take seconds while the driver wakes."""
    command = ["nvidia-smi", "--query-gpu=memory.free,name", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
        fields = (line.partition(",") for line in lines)
        return [Gpu(name.strip(), int(free) * MIB) for free, _, name in fields if free.strip().isdecimal()]
    return []


def free_memory() -> int:
    return int(psutil.virtual_memory().available)


def free_disk(folder: Path) -> int:
    """Where a folder is, or would be made."""
    for place in (folder, *folder.parents):
        with contextlib.suppress(OSError, ValueError):
            return shutil.disk_usage(place).free
    return 0
