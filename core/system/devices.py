"""Where the arithmetic runs, and in which precision."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.system.cards import find_cards, remedy
from bitlathe.core.system.limits import free_host_memory, host_memory, usable_processors
from bitlathe.kernels.memory import out_of_memory

MIB = 1 << 20
HOST = torch.device("cpu")
_BFLOAT16_SM = (8, 0)
_ARCH = re.compile(r"(sm|compute)_(\d+)(\d)")


def choose_device(name: str) -> torch.device:
    """A GPU that is asked for and cannot be used is refused.

    For `auto`, `fallback_findings` says why it is not.
    """
    if name == "cpu":
        return torch.device("cpu")
    number = name.removeprefix("cuda:")
    if problem := gpu_problem(int(number) if number.isdecimal() else None):
        if name != "auto":
            raise Refused(str(problem))
        return torch.device("cpu")
    gpus = usable_gpus()
    if name == "auto":
        name = "cuda" if gpus else "cpu"
    choices = ["cpu", "cuda", *map(str, gpus)] if gpus else ["cpu"]
    if name not in choices:
        raise Refused(f"There is no device {name!r} that torch can use here. Choose auto, {', '.join(choices)}.")
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)


def fallback_findings(name: str) -> list[Finding]:
    """The warning for `auto` on a machine whose card torch cannot use."""
    problem = gpu_problem() if name == "auto" else None
    if problem is None:
        return []
    message = f"{problem.message} The CPU is used, which is far slower."
    return [problem.model_copy(update={"message": message})]


def usable_gpus() -> list[torch.device]:
    """torch's own count includes cards that it has no code for, or whose driver is too old for it."""
    count = 0 if _startup_error() else torch.cuda.device_count()
    return [torch.device("cuda", index) for index in range(count) if not _missing_code(index)]


def gpu_problem(index: int | None = None) -> Finding | None:
    """Why torch cannot use this card, or the current one.

    None if it can, or if there is no such card.
    """
    if cause := _startup_error():
        cards = find_cards()
        if not cards and not torch.cuda.device_count():
            return None
        name = cards[0].name if cards else "a GPU"
    else:
        index = torch.cuda.current_device() if index is None else index
        cause = _missing_code(index) if index < torch.cuda.device_count() else ""
        if not cause:
            return None
        name, cards = torch.cuda.get_device_name(index), find_cards()
    message = f"This machine has {name}, but torch {torch.__version__} cannot use it: {cause}."
    return Finding(code="gpu-unusable", severity="warning", message=message, advice=remedy(cards), setting="device")


def _startup_error() -> str:
    if not (torch.version.cuda or torch.version.hip):
        return "this build is for the CPU alone"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error).partition(". ")[0].strip(" .\n")
    return ""


def _missing_code(index: int) -> str:
    """A binary runs on later cards of its own generation, and PTX (compute_N) on all later cards."""
    if torch.version.hip:
        return ""
    major, minor = torch.cuda.get_device_capability(index)
    for kind, built_major, built_minor in _ARCH.findall(" ".join(torch.cuda.get_arch_list())):
        is_older = (int(built_major), int(built_minor)) <= (major, minor)
        if is_older and (kind == "compute" or int(built_major) == major):
            return ""
    return f"this build has no code for SM {major}{minor}"


def warm_up(device: torch.device) -> None:
    """Make cuBLAS's and cuSOLVER's handles now.

    They take memory outside torch's pool, which may later hold it all.
    """
    if device.type != "cuda":
        return
    try:
        with torch.enable_grad():
            square = torch.eye(2, device=device, requires_grad=True)
            (square @ square).sum().backward()  # in a thread of its own, which has its own handle
        torch.linalg.cholesky_ex(square.detach())
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        remedy = "Free its memory" if out_of_memory(error) else "Run `bitlathe doctor`"
        cause = str(error).strip().partition("\n")[0]
        raise Refused(f"{device} cannot start ({cause}). {remedy}, or choose another device.") from None


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it.

    Never float16: activations overflow it, and CPUs only emulate it.
    """
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= _BFLOAT16_SM
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def scoring_dtype(device: torch.device) -> torch.dtype:
    """bfloat16's own noise would hide an 8-bit format's error; on a GPU it is what the server computes in."""
    return fast_dtype(device) if device.type == "cuda" else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return host_memory()


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_memory()
    try:
        return torch.cuda.mem_get_info(device)[0]
    except RuntimeError as error:
        if out_of_memory(error):  # too full even to ask
            return 0
        raise


def default_threads() -> int:
    """torch's own default is the machine's cores, whatever share of them a container has."""
    return min(torch.get_num_threads(), usable_processors())


@contextmanager
def tuned(threads: int) -> Iterator[None]:
    """Set torch up for a run, and put it back afterwards."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    old_threads, old_precision = torch.get_num_threads(), matmul.fp32_precision
    torch.set_num_threads(threads)
    # Experts make matmuls of ever new shapes, and by default oneDNN keeps buffers for
    # the last 1024 of them.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    # This routes float32 through oneDNN, twice as fast on AMD. Only some processors
    # then really drop bits. On Intel's, MKL is a little faster.
    matmul.fp32_precision = "bf16"
    probe = torch.full((64, 64), 1 + 2**-12, device="cpu")
    has_fast_mkl = torch.backends.mkl.is_available() and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    if has_fast_mkl or not torch.equal(probe @ torch.eye(64, device="cpu"), probe):
        matmul.fp32_precision = old_precision
    _reuse_freed_memory()
    try:
        with _without_tf32():
            yield
    finally:
        torch.set_num_threads(old_threads)
        matmul.fp32_precision = old_precision


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Some containers turn TF32 on. Its 10 bits are too few for GPTQ's error feedback."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if os.environ.get("NVIDIA_TF32_OVERRIDE", "0") != "0":  # cuBLAS obeys it whatever torch asks for
        del os.environ["NVIDIA_TF32_OVERRIDE"]
    matmul.allow_tf32 = False  # this older switch sets the newer one too, and torch raises if they disagree
    try:
        yield
    finally:
        matmul.allow_tf32 = before == "tf32"
        matmul.fp32_precision = before


def _reuse_freed_memory() -> None:
    """glibc returns large temporaries to the system at once, and faulting them in again costs more than the sums."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 * MIB)
        mallopt(trim_threshold, 256 * MIB)
