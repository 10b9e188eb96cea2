"""`bitlathe doctor`."""

import platform
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, version

from bitlathe import __version__

PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "safetensors",
    "huggingface_hub",
    "datasets",
    "PySide6-Essentials",
    "pyqtgraph",
)


def doctor() -> None:
    """Report versions, devices, kernel self-checks and missing system libraries, for a bug report."""
    sections: dict[str, Callable[[], Iterator[str]]] = {"Versions": _versions, "Devices": _devices, "Window": _window}
    for title, lines in sections.items():
        print(title)
        try:
            for line in lines():
                print(f"  {line}", flush=True)
        except Exception as error:  # a broken installation is just what this is run on
            print(f"  cannot tell: {type(error).__name__}: {error}")


def _versions() -> Iterator[str]:
    yield f"bitlathe {__version__}" + (" (bundle)" if getattr(sys, "frozen", False) else "")
    yield f"Python {platform.python_version()} on {platform.platform()}"
    for package in PACKAGES:
        try:
            yield f"{package} {version(package)}"
        except PackageNotFoundError:
            yield f"{package} is not installed"


def _devices() -> Iterator[str]:
    import torch

    from bitlathe.core.devices import dtype_name, fast_dtype, free_memory
    from bitlathe.core.kernel_checks import self_checks
    from bitlathe.core.planning.budget import describe_bytes

    def room(device: torch.device) -> str:
        return f"{describe_bytes(free_memory(device))} free, computes in {dtype_name(fast_dtype(device))}"

    instructions = torch.backends.cpu.get_cpu_capability()
    yield f"cpu: {instructions}, {torch.get_num_threads()} threads, {room(torch.device('cpu'))}"
    for device in (torch.device("cuda", index) for index in range(torch.cuda.device_count())):
        major, minor = torch.cuda.get_device_capability(device)
        name = torch.cuda.get_device_name(device)
        yield f"{device}: {name}, SM {major}{minor}, CUDA {torch.version.cuda}, {room(device)}"
        for check in self_checks(device):
            yield f"  Triton kernel {check.kernel}: {check.problem or 'agrees with torch'}"
    if not torch.cuda.device_count():
        why = "torch finds none" if torch.version.cuda else "this build of torch has no CUDA"
        yield f"No GPU ({why}), so the Triton kernels are neither used nor checked."


def _window() -> Iterator[str]:
    from bitlathe.app.window.requirements import require_libraries, require_window
    from bitlathe.core.errors import Refused

    try:
        require_libraries(x11=sys.platform == "linux")
        yield "Qt finds its system libraries."
        require_window()
        yield "A window can open."
    except Refused as error:
        yield from filter(None, str(error).splitlines())
