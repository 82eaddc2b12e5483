"""A wide Y, with a column per task, as one entry per (row, task)."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.data.arrays import as_float64, first_true, is_frame
from torchmtl.data.labels import Labels
from torchmtl.data.targets import as_vector


class Long(NamedTuple):
    """The cells of a wide Y, row by row, so that `y.reshape(rows, tasks)` is Y again.

    Attributes:
        row: The row of X of each cell. Encode X first, then index it with this.
        task: The column of each cell, which is its id in `labels`.
        y: The cells, NaN in the holes.
        weight: Their weights, if there are any.
        labels: The names of a frame's columns, or else 0 to T-1, in the order of the columns.
    """

    row: Tensor
    task: Tensor
    y: Tensor
    weight: Tensor | None
    labels: Labels


def every_task(rows: int, tasks: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """The row and the task of each cell of a (rows, tasks) table, row by row."""
    cell = torch.arange(rows * tasks, device=device)
    return cell // tasks, cell % tasks


def long_form(Y: Any, rows: int, sample_weight: Any = None) -> Long:
    """Unstack `Y`. A tensor keeps its device and graph.

    Args:
        Y: An array, tensor or frame of shape (rows, tasks), with NaN where a task has no label.
        rows: The number of rows of X.
        sample_weight: One weight per row, or one per cell.
    """
    table = _numbers(Y, "y")
    if table.ndim != 2 or not table.shape[1]:
        raise ValueError(
            f"Without task, y must have a column per task, in shape ({rows}, tasks), but has {tuple(table.shape)}. "
            "Give task, with a label per row or one for all rows."
        )
    if len(table) != rows:
        raise ValueError(f"y has {len(table)} rows but X has {rows}. Give y a row per row of X and a column per task.")
    if table.isinf().any():
        at, column = first_true(table.isinf())
        raise ValueError(f"y is infinite at row {at}, column {column}. Correct it, or use NaN for missing.")
    row, task = every_task(rows, table.shape[1], table.device)
    labels = Labels(Y.columns if is_frame(Y) else range(table.shape[1]))
    return Long(row, task, table.flatten(), _weights(sample_weight, table), labels)


def _weights(sample_weight: Any, table: Tensor) -> Tensor | None:
    if sample_weight is None:
        return None
    weight = _numbers(sample_weight, "sample_weight")
    if weight.shape != table.shape:
        weight = as_vector(weight, len(table), "sample_weight")[:, None].expand(table.shape)
    return weight.flatten().to(table.device)


def _numbers(values: Any, name: str) -> Tensor:
    try:
        return as_float64(values, name)
    except TypeError as error:
        raise ValueError(f"{name} must hold real numbers, but {error}. Convert it, with NaN for missing.") from None
