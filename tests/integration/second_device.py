"""A stand-in for a GPU, so that tensors on the wrong device are caught on any machine.

Inside `SecondDevice()`, tensors sent to `DEVICE` stay in host memory but are marked, as is all that is computed from
them. Mixing them with unmarked tensors fails where CUDA would fail, and code takes its paths for other devices.
"""

import sys

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEVICE = torch.device("cpu", 1)
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_CROSSING = {"copy_", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__"}
_NO_SCALARS = {"stack", "cat", "hstack", "column_stack"}


def on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_second_device", False)


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, tuple | list):
            found += _tensors(value)
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            found.append(value)
    return found


def _destination(name, args, kwargs):
    """Whether the call asks for the device (True), for the host (False) or for neither (None)."""
    named = [kwargs.get("device"), *(args[1:] if name in ("to", "type_as") else ()), "cpu" if name == "cpu" else None]
    for value in named:
        if isinstance(value, Tensor):
            return on_device(value)
        if isinstance(value, str | torch.device):
            return torch.device(value) == DEVICE
    return None


def _called_by_lightning():
    """Lightning takes the stand-in for the CPU, and would move everything to the host."""
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith("torch."):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("lightning")


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        inputs = _tensors((*args, *kwargs.values()))
        marked, wanted = any(map(on_device, inputs)), _destination(name, args, kwargs)
        if name == "__get__" and marked and func.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if func.__self__.__name__ == "device" else False
        if name == "_parse_to" and marked:  # from module.to(tensor)
            return (DEVICE, *func(*args, **kwargs)[1:])
        if wanted is not None and _called_by_lightning():
            wanted = None
        if wanted and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} on the device was given a generator on the host.")
        if marked and wanted is None:
            _check(name, inputs)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor | tuple | list):
            return result
        if wanted is not None and inputs and isinstance(result, Tensor):
            shares = result.layout == torch.strided and result.untyped_storage() is inputs[0].untyped_storage()
            result = result.clone() if shares and on_device(result) != wanted else result
        if name != "copy_" and (marked if wanted is None else wanted):
            for tensor in _tensors([result]):
                tensor.untyped_storage().on_second_device = True
        return result


def _check(name, inputs):
    if name in ("numpy", "__array__"):
        raise TypeError("A tensor on the device cannot become a NumPy array.")
    if name in _CROSSING or (name in _INDEXING and on_device(inputs[0]) and _host_indices_only(name, inputs)):
        return
    if any(not on_device(tensor) and (tensor.ndim or name in _NO_SCALARS) for tensor in inputs):
        raise RuntimeError(f"{name} was given tensors on both the host and the device.")


def _host_indices_only(name, inputs):
    return name == "__getitem__" or on_device(inputs[-1]) or not inputs[-1].ndim or not inputs[-1].is_floating_point()
