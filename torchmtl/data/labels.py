"""The labels of tasks, sources and categories, which match however they are typed."""

from __future__ import annotations

import numbers
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchmtl.data.arrays import as_array, is_missing
from torchmtl.data.names import listing, suggestion, tidy


class AmbiguousLabelError(ValueError):
    """A label, and the several names that it can mean."""

    def __str__(self) -> str:
        return f"The label {self.args[0]!r} {self.problem}."

    @property
    def problem(self) -> str:
        """The message without its subject, for a caller that names the cell instead."""
        return f"could be any of {listing(self.args[1])}. Spell it as in the fit"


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

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def infer(cls, task: Any) -> Labels:
        """The labels in `task`: integers by value, then text in natural order ("site 2" before "site 10")."""
        values, _ = _distinct(_as_labels(task).ravel())
        if not len(values):
            raise ValueError("There are no task labels. Give one per row.")
        if odd := [value for value in values if isinstance(value, numbers.Real) and not float(value).is_integer()]:
            raise ValueError(f"Task labels are strings or integers, not {odd[0]}. Convert them to text, if it is one.")
        names = set(map(_plain, values))
        typed_twice = {spelling for name in names if isinstance(name, int) for spelling in (f"{name}", f"{name}.0")}
        return cls(sorted(names - typed_twice, key=_natural_order))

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
        ids = np.array([self._id(name, unknown) for name in names], dtype=np.int64)[positions]
        encoded = torch.from_numpy(ids if labels.ndim else ids.repeat(rows))
        return encoded.to(task.device) if isinstance(task, Tensor) else encoded

    def extended(self, task: Any) -> Labels:
        """With the labels of `task` that are new, after the others."""
        new = [name for name in Labels.infer(task).names if self.find(name) is None]
        return Labels([*self.names, *new]) if new else self

    def find(self, label: Any) -> int | None:
        """The id of the name that is spelt alike or, failing that, of the only one that `label` can mean."""
        name = _plain(label)
        for spelling in (name, text := tidy(str(name))):
            if spelling in self._ids:
                return self._ids[spelling]
        near = sorted({position for meaning in meanings(text) for position in self._by_meaning.get(meaning, ())})
        near = [position for position in near if str(self.names[position]) == text] or near
        if len(near) > 1:
            raise AmbiguousLabelError(name, [self.names[at] for at in near])
        return near[0] if near else None

    @cached_property
    def _by_meaning(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for name, position in self._ids.items():
            for meaning in meanings(str(name)):
                positions.setdefault(meaning, []).append(position)
        return positions

    def _id(self, label: Any, unknown: str) -> int:
        position = self.find(label)
        if position is None and unknown == "error":
            raise ValueError(f"The label {_plain(label)!r} was not seen in fitting. {suggestion(label, self.names)}")
        return len(self) if position is None else position


def meanings(label: str) -> set[str]:
    """What a label is once letter case and the ways to write a number, a truth or a day are set aside."""
    text = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")
    text = re.sub(r"^(\d{4}-\d\d-\d\d)[ t]([\d:]{8})(\.0+)?$", r"\1 \2", text).removesuffix(" 00:00:00")
    text = {"true": "1", "false": "0"}.get(text, text)
    found = {text}
    if number := re.fullmatch(r"\+?(-?)0*(\d+)(?:[.,](\d*?)0*)?", text):
        found.add(f"{number[1]}{number[2]}.{number[3] or ''}".removesuffix("."))
    if re.fullmatch(r"-?[1-9]\d{0,2}([., ']\d{3})+", text):  # 1,000 may be one or a thousand
        found.add(re.sub(r"[., ']", "", text))
    return found


def spelt(labels: Iterable[Any]) -> list[str]:
    """The text of each of a column's distinct labels. 1.0 is "1", and so is "1.0" beside it."""
    names = [label if isinstance(label, bool | np.bool_) else _plain(label) for label in labels]
    whole = {f"{name}.0": name for name in names if isinstance(name, int)}
    return [tidy(str(whole.get(name, name))) for name in names]  # type: ignore[arg-type]


def _as_labels(task: Any) -> np.ndarray:
    labels = as_array(task, "the task labels")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim > 1:
        raise ValueError(f"Task labels must be one per row, in shape (rows,), but have shape {labels.shape}.")
    return labels


def _distinct(labels: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct labels, and each row's position among them."""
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
    return list(values), positions


def _plain(label: Any) -> str | int:
    if isinstance(label, bytes):
        return label.decode()
    is_whole = isinstance(label, numbers.Real | Decimal | np.bool_) and float(label).is_integer()
    return int(label) if is_whole else str(label)


def _natural_order(name: str | int) -> tuple[bool, list[Any], str]:
    if isinstance(name, int):
        return False, [name], ""
    return True, [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", name))], name
