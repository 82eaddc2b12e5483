"""One file per model, written atomically and loaded without running code.

The file is a `torch.save` of {"format", "model": blueprint, "state": state_dict, "frozen": parameter names, "digest"}.
A blueprint is {"class": name, "arguments": {...}} for our estimators and for stock kernels and relations, or
{"part": name} for an object of the user's, of which only the state is saved.
"""

from __future__ import annotations

import hashlib
import io
import os
import zipfile
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

import torchmtl
from torchmtl.estimator import Estimator, to_device
from torchmtl.files import replacing

FORMAT = 6


class _MissingPartError(ValueError):
    pass


def save(model: Estimator[Any], path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator, training rows included, to `path`. On failure an earlier file stays whole."""
    if not isinstance(model, Estimator):
        raise TypeError(f"save(model, path) takes a torchmtl estimator first, got {type(model).__name__}.")
    model.contents()  # refuses an unfitted model
    content = {"format": FORMAT, "model": _describe(model, "model"), "state": dict(model.state_dict())}
    content["frozen"] = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    buffer = io.BytesIO()  # torch's own writer reports a full disk as an internal error
    content = to_device(content, "cpu")
    torch.save(content | {"digest": _digest(content)}, buffer)
    with replacing(path) as file:
        file.write(buffer.getbuffer())


def load(path: str | os.PathLike[str], *, parts: Mapping[str, Any] | None = None) -> Any:
    """Read an estimator written by `save`, onto the CPU.

    Args:
        path: The file.
        parts: The user's own kernels, relations or source models, by the name that the error asking for them gives,
            such as `{"kernel.base_kernel": MyKernel()}`. Their saved state is loaded into them.
    """
    content = _read(Path(path))
    if content["format"] > FORMAT:
        raise ValueError(f"{path} has format {content['format']}, but this torchmtl reads up to {FORMAT}. Upgrade it.")
    try:
        model = _rebuild(content["model"], parts or {})
        model.load_state_dict(content["state"], assign=True)
        for name in content["frozen"]:  # reports and intervals tune again, and must leave the same parameters alone
            model.get_parameter(name).requires_grad_(False)
        model.contents()
    except _MissingPartError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        remedy = "Check that `parts` match what was saved." if parts else "Fit and save the model again."
        raise ValueError(f"{path} does not hold a whole torchmtl model ({error!r}). {remedy}") from error
    return model


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file at {path}. Give the path that was passed to torchmtl.save.")
    with path.open("rb") as file:
        try:
            content = torch.load(_checked_copy(file), map_location="cpu", weights_only=True)
            digest = content.pop("digest", None)
            # Earlier formats have no digest, and a later one may compute it in another way.
            if content["format"] <= FORMAT and (digest or content["format"] > 2) and digest != _digest(content):
                raise ValueError("wrong digest")
            return content
        except Exception as error:  # the zip reader and the unpickler raise many kinds
            raise ValueError(
                f"{path} is damaged, or is not a torchmtl model. Restore it from a copy, or fit and save again."
            ) from error


def _checked_copy(file: BinaryIO) -> io.BytesIO:
    """The archive written anew from members whose checksums hold. torch checks none, and trusts damaged attributes."""
    with zipfile.ZipFile(file) as archive, zipfile.ZipFile(buffer := io.BytesIO(), "w") as copy:
        for name in archive.namelist():
            copy.writestr(name, archive.read(name))
    buffer.seek(0)
    return buffer


def _digest(content: Any) -> str:
    """The SHA-256 of nested plain values and tensors, whichever way they are stored."""
    digest, pending = hashlib.sha256(), [content]
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor):
            digest.update(f"{value.dtype}{list(value.shape)}".encode())
            digest.update(_bytes_of(value))
        elif isinstance(value, dict | list | tuple | set):
            digest.update(f"[{len(value)}".encode())
            pending += _members(value)
        else:
            digest.update(f"{value!a},".encode())
    return digest.hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    """The entries in row-major order, whatever the tensor's layout and strides."""
    plain = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = plain.flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def _members(container: Iterable[Any]) -> Iterable[Any]:
    """What a container holds, in an order that is the same in every process."""
    if isinstance(container, set):
        return sorted(map(ascii, container))
    return container.items() if isinstance(container, dict) else container


def _estimator_class(name: str) -> type | None:
    found = getattr(torchmtl if name in torchmtl.__all__ else import_module("torchmtl.transfer.baselines"), name, None)
    return found if isinstance(found, type) and issubclass(found, Estimator) else None


def _describe(value: Any, name: str) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if value is None or isinstance(value, str | int | float | Tensor):
        return value
    if isinstance(value, list | tuple):
        return [_describe(item, f"{name}.{index}") for index, item in enumerate(value)]
    kind = type(value).__name__
    ours = isinstance(value, Estimator) and _estimator_class(kind) is type(value)
    arguments = value.settings() if ours else _blueprint().arguments(value)
    if arguments is None:
        return {"part": name.removeprefix("model."), "class": kind}
    return {"class": kind, "arguments": {key: _describe(item, f"{name}.{key}") for key, item in arguments.items()}}


def _rebuild(plan: Any, parts: Mapping[str, Any]) -> Any:
    if isinstance(plan, list):
        return [_rebuild(item, parts) for item in plan]
    if not isinstance(plan, dict):
        return plan
    if "part" in plan:
        if plan["part"] not in parts:
            raise _MissingPartError(
                f"This model uses your own {plan['class']}, whose code is not in the file. "
                f"Pass one back: load(path, parts={{{plan['part']!r}: ...}})."
            )
        return parts[plan["part"]]
    arguments = {key: _rebuild(item, parts) for key, item in plan["arguments"].items()}
    kind: type[nn.Module] | None = _estimator_class(plan["class"])
    return _blueprint().build(plan["class"], arguments) if kind is None else kind(**arguments)


def _blueprint() -> Any:
    """It imports GPyTorch, which a model with the default kernels does not need."""
    return import_module("torchmtl.kernels.blueprint")
