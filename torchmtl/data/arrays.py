"""Recognise the containers that users pass, without importing the libraries that define them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor


def comes_from(value: Any, *packages: str) -> bool:
    """Whether the class of `value`, or one of its bases, is defined in one of the packages or modules."""
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{base.__module__}.".startswith(prefixes) for base in type(value).__mro__)


def is_frame(X: Any) -> bool:
    """Whether `X` is a frame or series, or rows that were read from one."""
    return comes_from(X, "pandas", "polars", "pyarrow", "narwhals", "torchmtl.data.tables")


def is_trained(X: Any) -> bool:
    """Whether `X` is the output of something that is being trained."""
    return isinstance(X, Tensor) and X.grad_fn is not None


def is_sparse(X: Any) -> bool:
    """Whether `X` is a SciPy or torch sparse matrix."""
    return X.layout != torch.strided if isinstance(X, Tensor) else comes_from(X, "scipy.sparse")


def as_array(values: Any, name: str) -> np.ndarray:
    """A NumPy array of `values`, in which numbers that stand beside text stay numbers and masked cells are NaN."""
    if isinstance(values, Tensor):
        return values.detach().cpu().numpy()
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.float64), np.nan)
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"The rows of {name} have different lengths. Give every row the same number.") from None
    return np.asarray(values, dtype=object) if array.dtype.kind in "US" and array is not values else array


def is_missing(value: Any) -> bool:
    """Whether one value is None, NaN, NaT or pandas' NA."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def as_float64(values: Any, name: str) -> Tensor:
    """A float64 tensor of `values`. It may share their memory; a tensor keeps its device and graph.

    Raises:
        TypeError: Some value is not a real number.
    """
    if isinstance(values, Tensor) and not values.is_complex():
        return values.to(torch.float64)
    array = as_array(values, name)
    if array.dtype.kind == "O":
        cells = [_number(value) for value in array.ravel().tolist()]
        array = np.array(cells, dtype=np.float64).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"it holds {array.ravel()[:1].tolist()}, of type {array.dtype}")
    return torch.from_numpy(np.require(array, np.float64, ["C", "W", "E"]))


def _number(value: Any) -> float:
    if isinstance(value, str | bytes) or not (hasattr(value, "__float__") or is_missing(value)):
        raise TypeError(f"it holds {value!r}")
    return np.nan if is_missing(value) else float(value)


def first_true(mask: Tensor) -> list[int]:
    """The position of the first true entry of a mask that has one."""
    return mask.nonzero()[0].tolist()
