"""scikit-learn peers beyond those of the reference folder. Each takes training and test rows and predicts."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.benchmarks.ours import LAMBDA_P, LAMBDA_S
from experiments.benchmarks.worker import Rows

ALPHAS = np.logspace(-6, 4, 21)


def _pooled(train: Rows, test: Rows) -> list[Any]:
    """Features, standardised if dense, with the task as one-hot columns."""
    one_hot = np.eye(train.task.max() + 1)
    if sparse.issparse(train.X):
        return [sparse.hstack([rows.X, one_hot[rows.task]], format="csr") for rows in (train, test)]
    scale = StandardScaler().fit(train.X).transform
    return [np.c_[scale(rows.X), one_hot[rows.task]] for rows in (train, test)]


def pooled_linear(train: Rows, test: Rows) -> Any:
    X, new = _pooled(train, test)
    return RidgeCV(ALPHAS).fit(X, train.y).predict(new)


def per_task_linear(train: Rows, test: Rows) -> Any:
    (X, new), prediction = _pooled(train, test), np.empty(len(test.y))
    for task in np.unique(test.task):
        fit, ask = train.task == task, test.task == task
        prediction[ask] = RidgeCV(ALPHAS).fit(X[fit], train.y[fit]).predict(new[ask])
    return prediction


def one_kernel_ridge(train: Rows, test: Rows) -> Any:
    """One untuned dense fit."""
    X, new = _pooled(train, test)
    return KernelRidge(kernel="rbf").fit(X, train.y - train.y.mean()).predict(new) + train.y.mean()


def nystroem(train: Rows, test: Rows) -> Any:
    X, new = _pooled(train, test)
    return make_pipeline(Nystroem(n_components=2000, random_state=0), Ridge()).fit(X, train.y).predict(new)


def exact_kernel_ridge(train: Rows, test: Rows) -> Any:
    """The same model as `ours.krr`, from a precomputed Gram matrix."""
    tasks = train.task.max() + 1
    M = np.linalg.inv(LAMBDA_S * np.eye(tasks) + LAMBDA_P * (np.eye(tasks) - 1 / tasks))

    def gram(rows: Rows) -> Any:
        values = rbf_kernel(rows.X, train.X, gamma=0.5 / train.X.shape[1])
        return np.multiply(values, M[rows.task][:, train.task], out=values)

    return KernelRidge(alpha=len(train.y), kernel="precomputed").fit(gram(train), train.y).predict(gram(test))


def one_eigendecomposition(train: Rows, test: Rows) -> Any:
    """Of the Gram matrix of one task's inputs. It predicts nothing."""
    linalg.eigh(rbf_kernel(train.X[train.task == 0], gamma=0.5 / train.X.shape[1]), driver="evd")
    return np.full(len(test.y), np.nan)
