"""Task and source labels, numbered from zero."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchmtl.data.arrays import as_array, is_missing
from torchmtl.data.names import suggestion


class Labels:
    """The distinct labels of tasks, each with its position in `names` as its id.

    Example:
        >>> Labels.infer(["b", "a", "b"]).encode(["a", "b"], 2).tolist()
        [0, 1]
    """

    def __init__(self, names: Iterable[str | int]) -> None:
        self.names: list[str | int] = [_plain(name) for name in names]
        self._ids = {name: position for position, name in enumerate(self.names)}
        if len(self._ids) < len(self.names):
            raise ValueError("The task names must be distinct.")
        # Labels read from a file are text, so "7" finds 7 and the reverse, unless both are tasks.
        self._ids_by_text = {str(name): position for name, position in self._ids.items()}

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def infer(cls, task: Any) -> Labels:
        """The labels in `task`: integers by value, then text in natural order ("site 2" before "site 10")."""
        names, _ = _distinct(_as_labels(task).ravel())
        if not names:
            raise ValueError("There are no task labels. Give one per row.")
        return cls(sorted(set(names), key=_natural_order))

    def encode(self, task: Any, rows: int, *, unknown: Literal["error", "shared"] = "error") -> Tensor:
        """The id of each row's label, on the device of `task` if that is a tensor.

        Args:
            task: A label per row, or a single label for all rows.
            rows: The number of rows of X.
            unknown: Whether a label outside `names` is an error, or gets the id `len(names)`.
        """
        if unknown not in ("error", "shared"):
            raise ValueError(f"unknown must be 'error' or 'shared', not {unknown!r}.")
        labels = _as_labels(task)
        if labels.ndim and len(labels) != rows:
            raise ValueError(f"There are {len(labels)} task labels but X has {rows} rows. Give one label per row.")
        names, positions = _distinct(labels.ravel())
        ids = np.array([self._find(name, unknown) for name in names], dtype=np.int64)[positions]
        encoded = torch.from_numpy(ids if labels.ndim else ids.repeat(rows))
        return encoded.to(task.device) if isinstance(task, Tensor) else encoded

    def _find(self, name: str | int, unknown: str) -> int:
        position = self._ids.get(name, self._ids_by_text.get(str(name), len(self)))
        if position == len(self) and unknown == "error":
            raise ValueError(f"The label {name!r} was not seen in fitting. {suggestion(name, self.names)}")
        return position


def _as_labels(task: Any) -> np.ndarray:
    labels = as_array(task, "the task labels")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim > 1:
        raise ValueError(f"Task labels must be one per row, in shape (rows,), but have shape {labels.shape}.")
    return labels


def _distinct(labels: np.ndarray) -> tuple[list[str | int], np.ndarray]:
    """The distinct labels as plain values, and each row's position among them."""
    values: Any
    if labels.dtype.kind in "OU":
        cells = labels.tolist()
        values = {value: position for position, value in enumerate(dict.fromkeys(cells))}
        positions = np.fromiter(map(values.__getitem__, cells), np.int64, len(cells))
    else:
        values, positions = np.unique(labels, return_inverse=True)
    for position, value in enumerate(values):
        if is_missing(value) or (isinstance(value, str) and not value.strip()):
            row = int(np.argmax(positions == position))
            raise ValueError(f"The task label is missing at row {row}. Give it a label or remove that row.")
    return [_plain(value) for value in values], positions


def _plain(label: Any) -> str | int:
    if isinstance(label, bytes):
        return label.decode()
    if not isinstance(label, numbers.Real | np.bool_):
        return str(label)
    if not float(label).is_integer():
        raise ValueError(f"Task labels are strings or integers, not {label}. Convert them to text, if it is one.")
    return int(float(label) if isinstance(label, np.bool_) else label)  # type: ignore[arg-type]


def _natural_order(name: str | int) -> tuple[bool, list[Any], str]:
    if isinstance(name, int):
        return False, [name], ""
    return True, [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", name))], name
