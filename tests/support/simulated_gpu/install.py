"""Putting the simulated card in the place of torch.cuda and of Triton's launches, for the length of a `with`."""

import threading
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from interpreter import interpret_triton
from torch.utils._python_dispatch import _disable_current_modes

from bitlathe.core.checkpoint.sources import decoding
from bitlathe.core.formats.gguf import codebooks
from bitlathe.core.methods import awq
from bitlathe.core.methods.quantizers import codebook, gguf, grid
from bitlathe.core.system import transfers
from bitlathe.core.system.kernel_checks import QUANTIZING, SERVING
from bitlathe.kernels import rounding
from bitlathe.kernels.twins import SelfCheck, Twin
from simulated_gpu.card import Card, GpuMistake, Stream
from simulated_gpu.tensors import Functions, GpuTensor, Operations, tensors_in, unwrapped

CACHES = (
    (grid, "_shares"),
    (gguf, "_uploaded"),
    (gguf, "_places"),
    (codebook, "_shortest_first"),
    (codebook, "_codes_by_byte"),
    (codebooks, "_lookups"),
    (codebooks, "_minuses"),
    (rounding, "lookup"),
    (awq, "_noise"),
    (transfers, "_stream"),
    (decoding, "_pairs"),
)
SHAPES_ALONE = {  # kernels' results on a card that computes no values
    "sweep": lambda targets, *_: torch.empty_like(targets),
    "score_grids": lambda _groups, scales, *_: torch.empty_like(scales),
    "round_groups": lambda values, *_: values.new_empty(len(values), values.shape[1] + 1, values.shape[2]),
}


@contextmanager
def simulated_gpu(*, triton=False, sm=(9, 0), total_bytes=80 << 30, invent=None):
    """Two cards, of which only cuda:1 may be used.

    With `triton` the kernels run in Triton's interpreter, which is slow; without, their torch twins stand in.
    """
    card = Card(torch.device("cuda", 1), sm, total_bytes, invent)
    with pytest.MonkeyPatch.context() as patch:
        for module, name in CACHES:  # or an earlier card's tensors stay
            patch.setattr(module, name, cache(getattr(module, name).__wrapped__))
        _replace_cuda(patch, card)
        _follow_into_threads(patch, card)
        (_interpret_kernels if triton else _stand_in_for_kernels)(patch, card)
        for twin in QUANTIZING + SERVING:
            patch.setattr(twin, "checks", {card.device: SelfCheck(twin.name, card.device)} if invent else {})
        with Functions(card), Operations(card):
            yield card


def _replace_cuda(patch, card):
    def index_of(device):
        index = device if isinstance(device, int) else None if device is None else torch.device(device).index
        return card.current if index is None else index

    def on_the_card(what, answer):
        """These start CUDA on the card that they are asked about, which takes some of its memory."""

        def ask(device=None):
            card.require(index_of(device), what)
            return answer()

        return ask

    @contextmanager
    def switched(device):
        before, card.current = card.current, index_of(device)
        try:
            yield
        finally:
            card.current = before

    def generator(device="cpu"):
        if torch.device(device).type != "cuda":
            return host_generator(device)
        card.require(index_of(device), "a generator is made")
        made = host_generator()
        return card.generators.setdefault(made._cdata, made)

    @contextmanager
    def on_stream(stream):
        before, card.stream = card.stream, stream
        try:
            with switched(card.device):
                yield
        finally:
            card.stream = before

    functions = {
        "init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90"],
        "get_device_name": lambda device=None: "a simulated GPU",
        "get_device_capability": lambda device=None: card.sm,
        "get_device_properties": lambda device=None: SimpleNamespace(total_memory=card.total_bytes),
        "current_device": lambda: card.current,
        "set_device": lambda device: setattr(card, "current", index_of(device)),
        "device": switched,
        "device_of": lambda tensor: switched(tensor.device),
        "empty_cache": lambda: None,
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": lambda device=None: (card.total_bytes - card.live_bytes, card.total_bytes),
        "max_memory_allocated": on_the_card("memory is measured", lambda: card.peak_bytes),
        "reset_peak_memory_stats": on_the_card("memory is measured", card.reset_counts),
        "synchronize": on_the_card("the host waits", card.wait),
        "current_stream": on_the_card("a stream is used", lambda: card.stream),
        "Stream": _Called(
            "Stream", (), {"make": on_the_card("a stream is made", lambda: Stream(card)), "real": Stream}
        ),
        "stream": on_stream,
        "set_sync_debug_mode": lambda mode: patch.setattr(card, "wait", _forbidden if mode == "error" else may_wait),
    }
    may_wait, host_generator = card.wait, torch.Generator
    for name, function in functions.items():
        patch.setattr(torch.cuda, name, function)
    patch.setattr(torch.version, "cuda", "13.0")
    patch.setattr(torch, "Generator", _Called("Generator", (), {"make": generator, "real": host_generator}))
    patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.view_as(tensor))


class _Called(type):
    """A class that is called like a function, since libraries also use it in annotations."""

    def __call__(cls, *args, **kwargs):
        return cls.make(*args, **kwargs)

    def __instancecheck__(cls, instance):
        return isinstance(instance, cls.real)


def _forbidden(*_):
    raise GpuMistake("the host waits for the GPU")


def _follow_into_threads(patch, card):
    """torch's modes belong to a thread, and are left while it goes back through a graph."""
    run, backward = threading.Thread.run, torch.autograd._engine_run_backward

    def simulated_run(thread):
        with Functions(card), Operations(card):
            run(thread)

    def simulated_backward(*args, **kwargs):
        with Functions(card):
            return backward(*args, **kwargs)

    patch.setattr(threading.Thread, "run", simulated_run)
    patch.setattr(torch.autograd, "_engine_run_backward", simulated_backward)


def _launch(card, kernel, args, kwargs):
    """One launch, with no temporaries. Triton launches on the current card, and reads no memory of the host's."""
    card.require(card.current, "a Triton kernel is launched")
    if not all(isinstance(each, GpuTensor) for each in tensors_in((*args, *kwargs.values()))):
        raise GpuMistake("a Triton kernel is given a tensor of the host")
    card.queue(each.inner for each in tensors_in((*args, *kwargs.values())))
    card.launches += 1
    card.triton_launches += 1
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return kernel(*unwrapped(args), **unwrapped(kwargs))


def _interpret_kernels(patch, card):
    interpret_triton(patch)
    jitted = pytest.importorskip("triton").JITFunction
    on_grid = jitted.__getitem__
    patch.setattr(jitted, "__getitem__", lambda self, grid: lambda *a, **k: _launch(card, on_grid(self, grid), a, k))


def _stand_in_for_kernels(patch, card):
    def triton(twin, *args, **kwargs):
        kernel = SHAPES_ALONE.get(twin.name, twin.plain) if card.invent else twin.plain
        with torch.cuda.device_of(args[0]):
            return GpuTensor(_launch(card, kernel, args, kwargs), card)

    patch.setattr(Twin, "triton", triton)
