"""Tasks that several columns give: nested, as pupils are in schools, or crossed, as products are with shops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from torchmtl.data.arguments import column_values, plain_frame
from torchmtl.data.labels import Labels


class TaskColumns(NamedTuple):
    """The task is the columns' combination, and each column is a category among the features too.

    If crossed columns hardly repeat a combination, its effect could not be told from noise. The task is then the
    column with most values. A column that says no more than the task does is no feature.

    Attributes:
        names, values: Each column's name, and its labels.
        joined: The positions of the columns that make up a task's label.
    """

    names: list[str]
    values: list[list[str | int]]
    joined: list[int]

    @classmethod
    def infer(cls, X: Any, names: Sequence[str]) -> tuple[TaskColumns, Any, np.ndarray]:
        """With X's features, and each row's task."""
        from torchmtl.data.features.frames import as_frame

        if len(set(names)) < len(names):
            raise ValueError("task names a column twice. Name each once.")
        found = cls(list(column_values(X, list(names))), [[] for _ in names], list(range(len(names))))
        found, ids = found._read(X, "shared")
        sizes, combinations = list(map(len, found.values)), _numbered(ids)[1].max() + 1
        if max(sizes) < combinations > len(ids) / 2:
            found, combinations = found._replace(joined=[int(np.argmax(sizes))]), max(sizes)
        idle = [name for at, name in enumerate(found.names) if at in found.joined and sizes[at] == combinations]
        if (frame := plain_frame(X)) is X:
            frame = as_frame(X).astype(dict.fromkeys(found.names, "category"))
            X = frame.drop(columns=idle)
        else:
            X = replace(X, frame=frame.drop(columns=idle)).only([name for name in X.record if name not in idle])
        return found, X, found._labels(ids)

    def tasks(self, X: Any, unknown: Literal["error", "shared"]) -> tuple[TaskColumns, np.ndarray]:
        """These columns with any new values of X added, and each row's task. "error" refuses a new value."""
        found, ids = self._read(X, unknown)
        return found, found._labels(ids)

    def _read(self, X: Any, unknown: Literal["error", "shared"]) -> tuple[TaskColumns, np.ndarray]:
        values, ids = [], []
        for name, known in zip(self.names, self.values, strict=True):
            column = column_values(X, name)
            if isinstance(column, str):
                raise ValueError(
                    f"The tasks are given by the columns {self.names}, so X must be a frame that has them."
                )
            try:
                labels = Labels(known) if unknown == "error" else Labels(known).extended(column)
                ids.append(labels.encode(column, len(column)).numpy())
            except ValueError as error:
                raise ValueError(f"In column {name!r}: {error}") from None
            values.append(labels.names)
        return self._replace(values=values), np.column_stack(ids)

    def _labels(self, ids: np.ndarray) -> np.ndarray:
        """A slash within a value is doubled, so that distinct combinations keep distinct labels."""
        first, place = _numbered(ids[:, self.joined])
        parts = [[self.values[at][value] for value in ids[first, at]] for at in self.joined]
        joined = [" / ".join(str(name).replace("/", "//") for name in names) for names in zip(*parts, strict=True)]
        return np.array(parts[0] if len(parts) == 1 else joined, dtype=object)[place]


def _numbered(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One row of each distinct kind, and each row's kind."""
    first = place = np.zeros(len(ids), np.int64)
    for column in ids.T:
        _, first, place = np.unique(place * (column.max() + 1) + column, return_index=True, return_inverse=True)
    return first, place
