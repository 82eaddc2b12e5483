"""Four ways to learn several tasks: the paper's estimator apart and jointly, and the two default regressors."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import torchmtl as tm
from torchmtl.data.datasets import TaskRows

JOINT_METHODS = ("independent", "joint", "MultiTaskRegressor", "TransferRegressor")
WIDTHS = (0.5, 1.0, 2.0, 4.0)  # in units of the inputs' spread
RIDGES = (0.01, 0.1, 1.0, 10.0)  # m·λs
COUPLINGS = (1.0, 10.0, 100.0)  # λp / λs


class _PaperModel:
    """`MultiTaskKRR` under the central penalty, on labels centred by task, tuned by leave-one-out over a grid."""

    def __init__(self, rows: TaskRows, couplings: tuple[float, ...]) -> None:
        self.means = pd.Series(rows.y).groupby(rows.task).mean()
        ids, y = self.means.index.get_indexer(rows.task), rows.y - self.means[rows.task].to_numpy()
        spread = 1 if sparse.issparse(rows.X) else rows.X.shape[1] ** 0.5
        kernels = [tm.base_kernel("rbf", width * spread) for width in WIDTHS]

        def fit(kernel: Any, ridge: float, coupling: float) -> tm.MultiTaskKRR:
            relation = tm.CentralOffset(len(self.means), ridge / len(y), coupling * ridge / len(y))
            return tm.MultiTaskKRR(tm.MultiTaskKernel(kernel, relation), solver="dense").fit(rows.X, y, ids)

        models = (fit(*settings) for settings in product(kernels, RIDGES, couplings))
        self.model = min(models, key=lambda model: model.leave_one_out().square().sum().item())

    def predict(self, X: Any, task: np.ndarray) -> np.ndarray:
        return self.model.predict(X, self.means.index.get_indexer(task)).numpy() + self.means[task].to_numpy()


def _as_targets(rows: TaskRows) -> Iterator[tuple[str, tm.TransferRegressor]]:
    """Each task in turn as the target, with all others as sources."""
    for task in np.unique(rows.task).tolist():
        sources, target = rows.take(rows.task != task), rows.of(task)
        yield task, tm.TransferRegressor().fit(sources.X, sources.y, target.X, target.y, sources.task)


def predictions(train: TaskRows, test: TaskRows) -> Iterator[Any]:
    """The predictions of each of `JOINT_METHODS`."""
    for couplings in ((0.0,), COUPLINGS):
        yield _PaperModel(train, couplings).predict(test.X, test.task)
    yield tm.MultiTaskRegressor().fit(*train[:3]).predict(test.X, test.task)
    predicted = np.empty(len(test.y))
    for task, model in _as_targets(train):
        predicted[test.task == task] = model.predict(test.of(task).X).numpy()
    yield predicted


def leave_one_out(rows: TaskRows) -> Iterator[dict[Any, float]]:
    """Each task's leave-one-out RMSE under each of `JOINT_METHODS`. The regressors' are those of their reports."""
    for couplings in ((0.0,), COUPLINGS):
        residuals = pd.Series(_PaperModel(rows, couplings).model.leave_one_out().numpy())
        yield residuals.pow(2).groupby(rows.task).mean().pow(0.5).to_dict()
    yield {line.task: line.estimated_rmse for line in tm.MultiTaskRegressor().fit(*rows[:3]).report().tasks}
    yield {task: model.report().overall.estimated_rmse for task, model in _as_targets(rows)}
