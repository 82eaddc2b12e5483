"""From whatever the user passes as X to a dense and a sparse block of numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmtl.data.arrays import as_float64, first_true, is_frame, is_sparse
from torchmtl.data.names import find_columns
from torchmtl.data.targets import count_rows

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Columns(NamedTuple):
    """Encoded rows. Both blocks may share memory with the input, so do not change them in place.

    Attributes:
        dense: Shape (n, d), float64, in the user's units, NaN where missing. d may be 0.
        sparse: Sparse input, text and categories with many levels; None if there are none.
    """

    dense: Tensor
    sparse: csr_array | None


class Schema:
    """What the columns of X mean, learned once and then applied to any rows.

    Arrays, tensors and sparse matrices are numbers, matched by position. The columns of a frame are matched by name,
    and may also hold booleans, categories, dates and free text.

    Attributes:
        names: The name of each dense column.
        groups: For each dense column, the position in X of the column that it came from.
        ignored: The frame columns that are not used, each with the reason.
        fields: For each frame column that is used, its `name`, its `kind` and what that kind needs. Empty for arrays.
    """

    def __init__(self, layout: str, width: int, fields: list[dict[str, Any]], ignored: dict[str, str]) -> None:
        self._layout, self._width = layout, width
        self.fields, self.ignored = fields, ignored
        self.names = [name for field in fields for name in field["outputs"]]
        self.groups = [field["position"] for field in fields for _ in field["outputs"]]
        if layout == "dense":
            self.names, self.groups = [f"x{position}" for position in range(width)], list(range(width))

    @classmethod
    def infer(cls, X: Any, *, keep_all: bool = False) -> Schema:
        """The schema of X.

        Args:
            X: A tensor, array, list, sparse matrix, or pandas or polars frame. One dimension means one feature.
            keep_all: Use even the columns that look like row numbers or identifiers.
        """
        _require_rows(X)
        if is_sparse(X):
            return cls("sparse", _as_csr(X).shape[1], [], {})
        if not is_frame(X) and (matrix := _as_matrix(X)) is not None:
            return cls("dense", matrix.shape[1], [], {})
        from torchmtl.data.frames import as_frame, infer_field

        found = {name: infer_field(column, keep_all=keep_all) for name, column in as_frame(X).items()}
        fields = [field | {"position": at} for at, field in enumerate(found.values()) if isinstance(field, dict)]
        ignored = {name: reason for name, reason in found.items() if isinstance(reason, str)}
        if not fields:
            reasons = "".join(f" Column {name!r} is {reason}." for name, reason in ignored.items())
            raise ValueError(f"No column can serve as a feature.{reasons} Add or rename one.")
        return cls("frame", len(found), fields, ignored)

    def encode(self, X: Any) -> Columns:
        """The rows of X as numbers. A tensor keeps its device and autograd graph."""
        _require_rows(X)
        if self._layout == "sparse":
            block = _as_csr(X if is_sparse(X) else self._numbers(X))
            self._require_width(block.shape[1])
            device = X.device if isinstance(X, Tensor) else "cpu"
            return Columns(torch.empty(block.shape[0], 0, dtype=torch.float64, device=device), block)
        if self._layout == "dense":
            columns = Columns(self._numbers(X), None)
        elif not is_frame(X) and all(field["kind"] == "number" for field in self.fields):
            columns = Columns(self._numbers(X)[:, self.groups], None)
        else:
            columns = self._encode_frame(X)
        if columns.dense.isinf().any():
            row, column = first_true(columns.dense.isinf())
            raise ValueError(
                f"X is infinite at row {row}, column {self.names[column]!r}. Correct it, or use NaN for missing."
            )
        return columns

    def state(self) -> dict[str, Any]:
        """Plain values from which `from_state` rebuilds the schema."""
        return {"layout": self._layout, "width": self._width, "fields": self.fields, "ignored": self.ignored}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Schema:
        """The inverse of `state`."""
        return cls(**state)

    def _require_width(self, width: int) -> None:
        if width != self._width:
            hint = f" A single row has shape (1, {self._width})." if width == 1 else ""
            raise ValueError(f"X has {width} columns, but the model was fitted on {self._width}.{hint}")

    def _numbers(self, X: Any) -> Tensor:
        if is_sparse(X):
            block = _as_csr(X)
            self._require_width(block.shape[1])
            X = X.to_dense() if isinstance(X, Tensor) else block.toarray()
        matrix = _as_matrix(X)
        if matrix is None:
            raise ValueError("X holds values that are not numbers, but the model was fitted on numbers alone.")
        self._require_width(matrix.shape[1])
        return matrix

    def _encode_frame(self, X: Any) -> Columns:
        from scipy import sparse

        from torchmtl.data.frames import as_frame, encode_field

        frame = as_frame(X)
        if is_frame(X):
            names = find_columns([field["name"] for field in self.fields], list(frame.columns), "X")
        else:
            self._require_width(frame.shape[1])
            names = [frame.columns[field["position"]] for field in self.fields]
        dense, blocks, start = np.empty((len(frame), len(self.names))), [], 0
        for name, field in zip(names, self.fields, strict=True):
            block = encode_field(frame[name], field)
            if field["outputs"]:
                dense[:, start : start + block.shape[1]] = block
                start += block.shape[1]
            else:
                blocks.append(block)
        return Columns(torch.from_numpy(dense), sparse.hstack(blocks, format="csr") if blocks else None)


def _require_rows(X: Any) -> None:
    if not count_rows(X):
        raise ValueError("X is empty: it has no rows.")


def _as_matrix(X: Any) -> Tensor | None:
    """X as a float64 matrix, or None if it holds anything but numbers."""
    try:
        matrix = as_float64(X, "X")
    except TypeError:
        return None
    if matrix.ndim > 2 or not matrix.numel():
        raise ValueError(f"X must have shape (rows, features), with a feature or more, but has {tuple(matrix.shape)}.")
    return matrix[:, None] if matrix.ndim == 1 else matrix


def _as_csr(X: Any) -> csr_array:
    from scipy.sparse import csr_array

    if X.ndim != 2 or not X.shape[1]:
        raise ValueError(f"Sparse X must have shape (rows, features), but has {tuple(X.shape)}.")
    if isinstance(X, Tensor):
        entries = X.detach().cpu().to_sparse_coo().coalesce()
        X = csr_array((entries.values().double().numpy(), entries.indices().numpy()), shape=tuple(X.shape))
    block = csr_array(X, dtype=np.float64)
    if not block.has_canonical_format:
        block = block.copy()
        block.sum_duplicates()
    if not np.isfinite(block.data).all():
        row = np.searchsorted(block.indptr, np.argmin(np.isfinite(block.data)), side="right") - 1
        raise ValueError(f"Sparse X is infinite or NaN at row {row}. Replace that value, or remove the row.")
    return block
