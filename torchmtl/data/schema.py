"""From whatever the user passes as X to a dense and a sparse block of numbers."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmtl.data.arrays import as_float64, first_true, is_frame, is_sparse
from torchmtl.data.names import find_columns, listing
from torchmtl.data.rows import count_rows
from torchmtl.data.tables.record import NUMERIC, Conventions, Reading

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from torchmtl.data.tables.parse import Parsed


class Columns(NamedTuple):
    """Encoded rows. Both blocks may share memory with the input, so do not change them in place.

    Attributes:
        dense: Shape (n, d), float64, in the user's units, NaN where missing. d may be 0.
        sparse: Sparse input, text and categories with many levels; None if there are none.
    """

    dense: Tensor
    sparse: csr_array | None

    @classmethod
    def of(cls, x: Any) -> Columns:
        """From a tensor, or from rows that have both blocks."""
        return cls(x, None) if isinstance(x, Tensor) else cls(x.dense, x.sparse)


class Schema:
    """What the columns of X mean, learned once and then applied to any rows.

    Arrays, tensors and sparse matrices are numbers, matched by position. The columns of a frame are matched by name,
    and may also hold booleans, categories, dates and free text.

    Attributes:
        names: The name of each dense column.
        groups: For each dense column, the position in X of the column that it came from.
        ignored: The frame columns that are not used, each with the reason.
        record: For each frame column that is used, how it is read. Empty for arrays.
        fields: For each of those, its `name`, its `position` in X, its `reading` and how it becomes features.
        numeric: Whether each dense column is the value of a number, and not part of a date or a category.
    """

    def __init__(self, layout: str, width: int, fields: list[dict[str, Any]], ignored: dict[str, str]) -> None:
        self._layout, self._width = layout, width
        self.fields, self.ignored = fields, ignored
        self.names = [name for field in fields for name in field["outputs"]]
        self.groups = [field["position"] for field in fields for _ in field["outputs"]]
        self.record = {field["name"]: Reading(**field["reading"]) for field in fields}
        self.numeric = [field["reading"]["kind"] in NUMERIC for field in fields for _ in field["outputs"]]
        if layout == "dense":
            self.names, self.groups = [f"x{position}" for position in range(width)], list(range(width))
            self.numeric = [True] * width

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
        from torchmtl.data.features.frames import infer_field, parse_frame

        parsed = parse_frame(X, keep_all=keep_all)
        found = parsed.record
        ignored = {name: reason for name, reason in found.items() if isinstance(reason, str)}
        fields = [infer_field(parsed, name) | {"position": at} for at, name in enumerate(found) if name not in ignored]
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
        elif not is_frame(X) and all(reading.kind in NUMERIC for reading in self.record.values()):
            columns = Columns(self._numbers(X)[:, self.groups], None)
        else:
            columns = self._encode_parsed(self.read(X))
        if columns.dense.isinf().any():
            raise ValueError(
                f"X is infinite at {self._place(columns.dense.isinf())}. Correct it, or use NaN for missing."
            )
        return columns

    def encode_complete(self, X: Any, alternative: str) -> Columns:
        """`encode`, for an estimator that takes no missing values. The `alternative` is one that does."""
        columns = self.encode(X)
        if columns.dense.isnan().any():
            place = self._place(columns.dense.isnan())
            raise ValueError(f"X has missing values, first at {place}. Fill them in, or use {alternative}, which does.")
        return columns

    def spread_out(self, x: Tensor) -> Tensor:
        """From the numeric features that are used to an X that `encode` takes, with zeros in any ignored columns."""
        if x.shape[1] != len(self.names):
            raise ValueError(f"X has {x.shape[1]} columns, but the model's features are {listing(self.names)}.")
        return x.new_zeros(len(x), self._width).index_copy(1, x.new_tensor(self.groups, dtype=torch.long), x)

    def _place(self, marked: Tensor) -> str:
        row, column = first_true(marked)
        names = {field["position"]: field["name"] for field in self.fields}
        return f"row {row}, column {names.get(self.groups[column], column)!r}"

    def read(self, X: Any) -> Parsed:
        """The columns of a frame, matched by name and read by the `record`; those of an array, by position."""
        from torchmtl.data.features.frames import as_frame
        from torchmtl.data.tables import parse

        if isinstance(X, parse.Parsed):
            return X
        frame = as_frame(X)
        if not is_frame(X):
            self._require_width(frame.shape[1])
            frame = frame.iloc[:, [field["position"] for field in self.fields]].set_axis(list(self.record), axis=1)
        names = dict(zip(find_columns(self.record, list(frame), "X"), self.record, strict=True))
        frame = frame.set_axis([names.get(name, name) for name in frame], axis=1)
        return parse.read([parse.Table("X", frame)], self.record, Conventions())

    @cached_property
    def widths(self) -> list[tuple[int, int]]:
        """How many dense columns each of the `fields` has, and how many sparse ones."""
        return [
            (len(f["outputs"]), 0)
            if f["outputs"]
            else (0, len(f["bag"]["idf"] if "bag" in f else f["reading"]["levels"]))
            for f in self.fields
        ]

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

    def _encode_parsed(self, parsed: Parsed) -> Columns:
        from scipy import sparse

        dense, blocks, start = np.empty((len(parsed.frame), len(self.names))), [], 0
        for name, encode in self._encoders.items():
            if sparse.issparse(block := encode(parsed.frame[name])):
                blocks.append(block)
            else:
                dense[:, start : (start := start + block.shape[1])] = block
        return Columns(torch.from_numpy(dense), sparse.hstack(blocks, format="csr") if blocks else None)

    @cached_property
    def _encoders(self) -> dict[str, Any]:
        from torchmtl.data.features.frames import encoder

        return {field["name"]: encoder(field) for field in self.fields}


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
