"""Labels and row weights as vectors, from a long or a wide y, and the rows that a fit can use."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.data.arrays import as_float64, comes_from, first_true, is_frame, is_sparse
from torchmtl.data.labels import Labels


class Observed(NamedTuple):
    """The rows with a label and a positive weight.

    Attributes:
        index: Their positions among all rows.
        y: Their labels.
        weight: Their weights.
        missing: How many rows had no label.
    """

    index: Tensor  # type: ignore[assignment]
    y: Tensor
    weight: Tensor
    missing: int


class Weighing(NamedTuple):
    """How a fit scaled its weights, so that later rows can be weighed alike.

    Attributes:
        factor: From the user's weights to the fit's; None if an earlier format did not keep it.
        given: Whether the fit had weights. A later row without one then has the typical weight.
    """

    factor: float | None
    given: bool

    def of(self, weight: Tensor, *, given: bool) -> Tensor:
        if self.given and not given:
            return weight
        if self.factor is None:
            raise ValueError("This model was saved without the scale of its weights. Give none, or fit it again.")
        return weight * self.factor


def as_vector(values: Any, rows: int, name: str) -> Tensor:
    """One float64 number per row, NaN where missing. A tensor keeps its device and graph.

    Args:
        values: An array, tensor, series or list of shape (rows,) or (rows, 1).
        rows: The number of rows of X.
        name: What to call the values in an error.
    """
    if values is None:
        raise ValueError(f"{name} is None. Give one number per row.")
    vector = _numbers(values, name)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise ValueError(f"{name} must hold one number per row, in shape ({rows},), but has {tuple(vector.shape)}.")
    if len(vector) != rows:
        raise ValueError(f"{name} has {len(vector)} values but X has {rows} rows. Give one value per row.")
    if vector.isinf().any():
        raise ValueError(f"{name} is infinite at row {first_true(vector.isinf())[0]}. Correct or remove that row.")
    return vector


def observed(y: Any, sample_weight: Any, rows: int) -> Observed:
    """The rows that have a label and a positive weight. Without weights, each row weighs 1."""
    y = as_vector(y, rows, "y")
    weight = torch.ones_like(y) if sample_weight is None else as_vector(sample_weight, rows, "sample_weight")
    weight = weight.to(y.device)
    labelled = ~y.isnan()
    invalid = (weight < 0) | (weight.isnan() & labelled)
    if invalid.any():
        (row,) = first_true(invalid)
        raise ValueError(f"sample_weight is {weight[row].item()} at row {row}. Weights must be zero or positive.")
    if not labelled.any():
        raise ValueError("No row has a label: y is empty or all missing. At least one labelled row is needed.")
    index = (labelled & (weight > 0)).nonzero()[:, 0]
    if not len(index):
        raise ValueError("sample_weight is zero on every labelled row. At least one must have a positive weight.")
    return Observed(index, y[index], weight[index], rows - int(labelled.sum()))


def count_rows(X: Any) -> int:
    """The number of rows of any accepted X."""
    shape = getattr(X, "shape", None)
    if shape:
        return int(shape[0])
    if shape is None and hasattr(X, "__len__") and not isinstance(X, str | bytes | dict | set):
        return len(X)
    raise ValueError(f"X must be an array, tensor, sparse matrix or frame with a row per example, not {X!r:.60}.")


def take(X: Any, index: Any) -> Any:
    """The rows of any accepted X (or vector) at integer positions `index`, in a container of the same kind."""
    index = torch.as_tensor(index, dtype=torch.long)
    if isinstance(X, Tensor):
        return (X.to_sparse_coo() if is_sparse(X) else X).index_select(0, index.to(X.device))
    positions = index.cpu().numpy()
    if is_sparse(X):
        return X.tocsr()[positions]
    if comes_from(X, "pandas", "pyarrow"):
        return X.take(positions)
    if isinstance(X, list | tuple | range):
        return [X[position] for position in positions.tolist()]
    return X[positions]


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


def is_wide(y: Any) -> bool:
    """Whether y has several columns."""
    shape = getattr(y, "shape", None)
    if shape is None:
        return isinstance(y, list | tuple) and len(y) > 0 and hasattr(y[0], "__len__") and not isinstance(y[0], str)
    return len(shape) == 2 and shape[1] > 1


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
    labels = Labels(
        (Y.column_names if comes_from(Y, "pyarrow") else Y.columns) if is_frame(Y) else range(table.shape[1])
    )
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
