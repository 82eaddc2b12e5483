"""The rows that the suites pass to every method."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Rows(NamedTuple):
    """`X` is a float64 array, a CSR matrix for text, or a frame for dates. The tasks are numbered from 0."""

    X: Any
    y: np.ndarray
    task: np.ndarray

    def take(self, index: np.ndarray) -> Rows:
        """The rows at these positions or under this mask. A frame takes only a mask."""
        return Rows(self.X[index], self.y[index], self.task[index])


def stacked(*parts: Rows) -> Rows:
    """The rows of each part, one after another."""
    from scipy import sparse

    X, y, task = zip(*parts, strict=True)
    return Rows((sparse.vstack if sparse.issparse(X[0]) else np.vstack)(X), np.concatenate(y), np.concatenate(task))
