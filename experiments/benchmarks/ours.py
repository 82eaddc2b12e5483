"""The product through each of its interfaces. Each function takes training and test rows and returns predictions."""

from __future__ import annotations

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import torchmtl as tm
from experiments.benchmarks.rows import Rows
from experiments.benchmarks.scores import COVERAGE

LAMBDA_S, LAMBDA_P = 1e-4, 1e-3  # of the exact comparisons, with an RBF length-scale of √features


def regressor(train: Rows, test: Rows, device: str = "cpu") -> Any:
    return tm.MultiTaskRegressor().to(device).fit(*train).predict(test.X, test.task)


def with_intervals(train: Rows, test: Rows) -> Any:
    """The regressor's predictions, then the lower and upper ends of its intervals: shape (3, n)."""
    model = tm.MultiTaskRegressor().fit(*train)
    return np.stack([model.predict(test.X, test.task), *model.predict_interval(test.X, test.task, COVERAGE)])


def adapter(train: Rows, test: Rows) -> Any:
    from torchmtl.sklearn import MultiTaskRegressor

    return MultiTaskRegressor(-1).fit(np.c_[train.X, train.task], train.y).predict(np.c_[test.X, test.task])


def command(train: Rows, test: Rows) -> Any:
    """`fit` also writes the report, the plots and the events, and `predict` the intervals."""
    import pandas as pd

    from torchmtl.cli import main

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        fit, ask, run, out = (str(Path(folder) / name) for name in ("fit.csv", "ask.csv", "run", "out.csv"))
        for rows, path in ((train, fit), (test, ask)):
            pd.DataFrame(rows.X).add_prefix("x").assign(y=rows.y, task=rows.task).to_csv(path, index=False)
        main(["fit", fit, "--target", "y", "--task", "task", "--out", run])
        main(["predict", run, ask, "--out", out])
        return pd.read_csv(out)["prediction"]


def krr(train: Rows, test: Rows, device: str = "cpu") -> Any:
    relation = tm.CentralOffset(int(train.task.max()) + 1, LAMBDA_S, LAMBDA_P)
    kernel = tm.MultiTaskKernel(tm.base_kernel("rbf", train.X.shape[1] ** 0.5), relation)
    return tm.MultiTaskKRR(kernel).to(device).fit(*train).predict(test.X, test.task)


def transfer(train: Rows, test: Rows, estimator: str = "TransferRegressor", device: str = "cpu") -> Any:
    """The last task is the target, and any others are the sources."""
    target = train.task == train.task.max()
    model = getattr(tm, estimator)().to(device)
    source = train.task[~target] if estimator in ("TransferRegressor", "MultiSourceTransfer") else None
    return model.fit(train.X[~target], train.y[~target], train.X[target], train.y[target], source).predict(test.X)
