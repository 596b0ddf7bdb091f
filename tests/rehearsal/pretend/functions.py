"""What Python sees: tensors that say they are on the card, and functions that take it as a `device`.

Below this layer every tensor is the CPU's. `call` tells the operators where the caller wants a new one.
"""

import threading
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._python_dispatch import _disable_current_modes

from tests.rehearsal.pretend import cards, memory, streams
from tests.rehearsal.pretend.arguments import tensors_in


class _Call(threading.local):
    arguments = ()
    to_device = None  # True or False if the caller has named a device

    def makes_tensors_on_device(self):
        """C++ makes its own tensors where the arguments are."""
        if self.to_device is None:
            return any(map(memory.on_device, tensors_in(self.arguments)))
        return self.to_device


call = _Call()


@contextmanager
def _calling(arguments, to_device=None):
    before = call.arguments, call.to_device
    call.arguments, call.to_device = arguments, to_device
    try:
        yield
    finally:
        call.arguments, call.to_device = before


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in _BACKWARD:  # it runs Python of the caller's, which must see the card too
            with _calling(args), self:
                return redispatch_function(function, types, args, kwargs)
        if function in _ON_THE_DEVICE and memory.on_device(args[0]):
            return _ON_THE_DEVICE[function](*args, **kwargs)
        if function in _ANYWHERE:
            return _ANYWHERE[function](*args, **kwargs)
        if function in _FROM_DATA:
            return _from_data(function, *args, **kwargs)
        if function in _ABOUT_DEVICES:
            return function(*args, **kwargs)
        return _run(function, args, **kwargs)


def _run(function, args, /, pin_memory=False, **kwargs):
    to_device = None if kwargs.get("device") is None else cards.is_the_card(kwargs["device"])
    if to_device:
        kwargs["device"] = "cpu"
    with _calling((args, kwargs), to_device):
        result = function(*args, **kwargs)
    return memory.pin(result) if pin_memory else result


def _from_data(function, *args, device=None, requires_grad=False, **kwargs):
    """Python's numbers become a tensor on the host, which is then copied."""
    if device is not None and not cards.is_the_card(device):
        kwargs["device"], to_device = device, False
    else:
        to_device = device is not None or (isinstance(args[0], Tensor) and memory.on_device(args[0]))
    pin = kwargs.pop("pin_memory", False)
    with _disable_current_modes() if function is Tensor.new_tensor else _calling(()):
        result = function(*args, **kwargs)
    result = memory.pin(result) if pin else _moved(result, to_device)
    return result.requires_grad_() if requires_grad else result


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, to_device, dtype, non_blocking):
        ctx.way_back = not to_device, x.dtype, False
        with torch._C.DisableTorchFunction(), _calling((), to_device):
            target = torch.empty_like(x, dtype=dtype, device="cpu")
            if non_blocking and not to_device:
                memory.pin(target)
            return target.copy_(x, non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return _Transfer.apply(grad, *ctx.way_back), None, None, None


def _moved(x, to_device, dtype=None, non_blocking=False, copy=False):
    if memory.on_device(x) == to_device:
        return x.to(dtype or x.dtype, copy=copy)
    return _Transfer.apply(x, to_device, dtype, non_blocking)


def _to(x, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = cards.current.device if memory.on_device(args[0]) else args[0].device, args[0].dtype, *args[1:]
    if args and isinstance(args[0], int):
        args = torch.device("cuda", args[0]), *args[1:]
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if device is None or device.type == "meta" or x.is_meta:
        return x.to(*args, copy=copy, **kwargs)
    return _moved(x, cards.is_the_card(device), dtype, non_blocking, copy)


def _numpy(x, *_, force=False, **__):
    if not force:
        raise TypeError(f"can't convert {cards.current.device} device type tensor to numpy.")
    return _moved(x.detach(), to_device=False).numpy()


def _list(x):
    streams.wait()
    return x.tolist()


def _deep_copy(x, memo):
    with _disable_current_modes():
        copy = x.__deepcopy__(memo)
    memory.claim(copy)
    return copy


def _one_hot(x, num_classes=-1):
    """The CPU's reads the indices to check them, which would count as waits."""
    classes = int(x.max()) + 1 if num_classes < 0 else num_classes
    return x.new_zeros(*x.shape, classes).scatter_(-1, x[..., None], 1)


_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_ABOUT_DEVICES = {torch.device, torch._C._nn._parse_to}
_ON_THE_DEVICE = {
    Tensor.device.__get__: lambda x: cards.current.device,
    Tensor.is_cuda.__get__: lambda x: True,
    Tensor.is_cpu.__get__: lambda x: False,
    Tensor.get_device: lambda x: cards.current.device.index,
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    Tensor.tolist: _list,
    Tensor.__deepcopy__: _deep_copy,
    torch.nn.functional.one_hot: _one_hot,
}
_ANYWHERE = {
    Tensor.to: _to,
    Tensor.cpu: lambda x: _moved(x, to_device=False),
    Tensor.cuda: lambda x, device=None, non_blocking=False: _moved(x, True, non_blocking=non_blocking),
    Tensor.pin_memory: lambda x, device=None: x if memory.is_pinned(x) else memory.pin(x.clone()),
    Tensor.is_pinned: memory.is_pinned,
}


class _Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu" if device_type == "cuda" else device_type, *args, **kwargs)


STAND_INS = {"torch.autocast": _Autocast, "torch.amp.autocast": _Autocast}
