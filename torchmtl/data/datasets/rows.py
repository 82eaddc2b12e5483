"""What the loaders return."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class TaskRows(NamedTuple):
    """Rows of several tasks. `rows[:3]` are the arguments of `MultiTaskRegressor.fit`.

    Attributes:
        X: A frame, an array or a sparse matrix.
        y: The labels, NaN where there is none.
        task: Each row's task.
        day: Each row's date or day number, if the data has days.
    """

    X: Any
    y: np.ndarray
    task: np.ndarray
    day: np.ndarray | None = None

    def take(self, index: np.ndarray) -> TaskRows:
        """The rows at these positions, or under this mask."""
        X = self.X.iloc[index] if isinstance(self.X, pd.DataFrame) else self.X[index]
        return TaskRows(X, self.y[index], self.task[index], None if self.day is None else self.day[index])

    def of(self, *tasks: str | int) -> TaskRows:
        """The rows of these tasks."""
        return self.take(np.isin(self.task, tasks))
