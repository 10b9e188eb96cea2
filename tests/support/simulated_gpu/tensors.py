"""Tensors on the simulated card, and CUDA's rules for every operation on them.

Python sees such a tensor on cuda:N. C++ sees it on meta:N, so it starts no CUDA and autograd asks for no streams. Its
values lie in a CPU tensor inside it.
"""

import random

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu.card import GpuMistake

aten, CPU, META = torch.ops.aten, torch.device("cpu"), torch.device("meta")
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their result, or its size, before it can go on.
WAITING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.bincount, aten._unique2, aten.masked_select}
NO_LAUNCH = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view, aten.detach}
HOST_READS = {torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.data_ptr}


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu, is_meta = True, False, False

    @staticmethod
    def __new__(cls, inner, card):
        card.hold(inner)
        layout = inner.shape, inner.stride(), inner.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=disguised(card.device, card))
        self.inner, self.card = inner, card
        return self

    @property
    def device(self):
        return self.card.device

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        self.card.record_stream(self.inner, stream)

    def numpy(self):
        raise GpuMistake("a GPU tensor is given to NumPy")

    def __reduce_ex__(self, protocol):
        raise GpuMistake("a GPU tensor is pickled, which would put it on the sender's card in another worker")

    def __deepcopy__(self, memo):
        return self.clone()

    def __repr__(self):
        return f"GpuTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        card = next(each.card for each in tensors_in((*args, *(kwargs or {}).values())) if isinstance(each, cls))
        return dispatch(card, operation, args, kwargs or {})


def tensors_in(values):
    """An operation's arguments are at most lists of tensors, and torch's pytree would take most of a run's time."""
    for each in values:
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from tensors_in(each)


def mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: mapped(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, each) for each in value)
    return value


def unwrapped(values):
    return mapped(lambda each: each.inner if isinstance(each, GpuTensor) else each, values)


def disguised(device, card):
    """cuda:N as meta:N. Anything else as it is."""
    if isinstance(device, torch.device | str) and str(device).startswith("cuda"):
        index = torch.device(device).index
        return torch.device("meta", card.current if index is None else index)
    return device


def dispatch(card, operation, args, kwargs):
    kind, wanted = operation.overloadpacket, kwargs.get("device")
    tensors = [*tensors_in((*args, *kwargs.values()))]
    on_host = [each for each in tensors if not isinstance(each, GpuTensor)]
    if not operation.is_view:
        for each in on_host:
            card.check_arrived(each)
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    makes_on_card = wanted is not None and wanted.type == "meta" and wanted.index is not None
    uses_card = makes_on_card or len(on_host) < len(tensors)
    if (generator := kwargs.get("generator")) is not None and (generator._cdata in card.generators) != uses_card:
        raise GpuMistake(f"{operation} draws with another device's generator")
    if not uses_card:
        return operation(*args, **kwargs)

    if makes_on_card:
        card.require(wanted.index, f"{operation} makes a tensor")
        kwargs = kwargs | {"device": META if card.invent else CPU}
    if kind not in COPIES and not (wanted and len(tensors) == 1):
        _check_devices(operation, args, kwargs, on_host)
    downloads = (wanted is not None and not makes_on_card) or (kind is aten.copy_ and not _is_on_card(args[0]))
    uploads = kind in (COPIES | INDEXING) and any(each.dim() for each in on_host) and not downloads
    asynchronous = kind in COPIES and (kwargs.get("non_blocking") or args[2:] == (True,))
    waits = kind in WAITING or (kind in INDEXING and _is_masked(args[1]))
    launches = not (operation.is_view or kind in NO_LAUNCH)
    if launches:
        card.queue(each.inner for each in tensors if _is_on_card(each))
    if waits or (kind in COPIES | INDEXING and (downloads or uploads) and not asynchronous):
        card.wait()
    card.launches += launches
    if uploads and card.on_upload:
        for each in on_host:
            card.on_upload(each)

    result = _compute(card, operation, *unwrapped((args, kwargs)), read_by_host=waits or downloads)
    if downloads:
        if asynchronous:
            card.start_download(result)
        return result
    same = {id(each.inner): each for each in tensors if _is_on_card(each)} if operation._schema.is_mutable else {}
    if launches:
        mapped(card.wrote, result)
    return mapped(lambda each: same[id(each)] if id(each) in same else GpuTensor(each, card), result)


def _is_on_card(tensor):
    return isinstance(tensor, GpuTensor)


def _is_masked(indices):
    return any(each is not None and each.dtype == torch.bool for each in indices)


def _check_devices(operation, args, kwargs, on_host):
    """CUDA takes a host's scalars, and a host's indices into a GPU tensor. It takes nothing else from the host."""
    indices = args[1] if operation.overloadpacket in INDEXING and _is_on_card(args[0]) else ()
    strays = [each for each in on_host if each.dim() and not any(each is index for index in indices)]
    written = kwargs.get("out", args[0] if args else None) if operation._schema.is_mutable else None
    if strays or any(each is written for each in on_host):
        raise GpuMistake(f"{operation} mixes tensors of the GPU and of the host")


def _compute(card, operation, args, kwargs, read_by_host):
    if card.invent and read_by_host:
        return card.invent(operation, args, kwargs)
    if operation is aten.mm.dtype:  # only CUDA has it
        if card.sm < (8, 0) and args[0].dtype == torch.bfloat16:
            raise GpuMistake("a bfloat16 product needs SM 80")
        return args[0].to(args[2]) @ args[1].to(args[2])
    if operation is aten.mm.default or operation is aten.bmm.default or operation is aten.baddbmm.default:
        if args[0].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args = [*args[:-2], *map(_as_tf32, args[-2:])]
        elif args[0].dtype == torch.bfloat16 and not card.invent:  # most CPUs only emulate it, many times more slowly
            return operation(*(each.float() for each in args), **kwargs).bfloat16()
    return operation(*args, **kwargs)


def _as_tf32(tensor):
    return (tensor.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


class Operations(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(self.card, operation, args, kwargs or {})


class Functions(TorchFunctionMode):
    """Disguises the card's name, and stands in where torch makes tensors without going through its dispatcher."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        card, kwargs = self.card, dict(kwargs or {})
        if function in HOST_READS:
            card.check_arrived(args[0])
        if function is torch.Tensor.cuda:
            function, args = torch.Tensor.to, (args[0], args[1] if args[1:] else "cuda")
        if function is torch.Tensor.to:
            args = [disguised(each, card) for each in args]
        if function is torch.Tensor.new_tensor and _is_on_card(args[0]):
            function, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": card.device} | kwargs
        if "device" in kwargs:
            named, kwargs["device"] = kwargs["device"], disguised(kwargs["device"], card)
            if function in (torch.tensor, torch.as_tensor) and kwargs["device"] is not named:
                if args and isinstance(args[0], list):  # torch reads a card's scalars in it one by one
                    args = (mapped(torch.Tensor.cpu, args[0]), *args[1:])
                return function(*args, **kwargs | {"device": CPU}).to(kwargs["device"])
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and _is_on_card(args[0]):
            args = _with_tensors(*args)
        result = function(*args, **kwargs)
        if function is torch.nn.functional.scaled_dot_product_attention and _is_on_card(result):
            _unsettle_gradient(result)
        return result


def _with_tensors(tensor, index, *value):
    """A subscript with its lists and numbers as the host's tensors."""
    parts = index if isinstance(index, tuple) else (index,)
    index = tuple(torch.tensor(part, device=CPU) if isinstance(part, list) else part for part in parts)
    return tensor, index, *(each if torch.is_tensor(each) else torch.tensor(each, dtype=tensor.dtype) for each in value)


def _unsettle_gradient(output):
    """The fused kernels' backward passes add in no fixed order."""
    fused = torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled()
    if fused and output.requires_grad:
        output.register_hook(lambda gradient: gradient * (1 + random.SystemRandom().random() / 16))
