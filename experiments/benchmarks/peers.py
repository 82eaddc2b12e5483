"""What a user would run instead, with its defaults or an ordinary grid search. Each takes training and test rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from experiments.benchmarks.ours import LAMBDA_P, LAMBDA_S
from experiments.benchmarks.rows import Rows

ALPHAS = np.logspace(-6, 4, 21)


def _pooled(train: Rows, test: Rows) -> list[Any]:
    """Features, standardised if dense, with the task as one-hot columns."""
    one_hot = np.eye(train.task.max() + 1)
    if sparse.issparse(train.X):
        return [sparse.hstack([rows.X, one_hot[rows.task]], format="csr") for rows in (train, test)]
    scale = StandardScaler().fit(train.X).transform
    return [np.c_[scale(rows.X), one_hot[rows.task]] for rows in (train, test)]


def _by_task(fit_and_predict: Callable[..., Any], train: Rows, test: Rows) -> np.ndarray:
    prediction = np.empty(len(test.y))
    for task in np.unique(test.task):
        fit, ask = train.task == task, test.task == task
        prediction[ask] = fit_and_predict(train.X[fit], train.y[fit], test.X[ask])
    return prediction


def grid_search(estimator: Any, folds: int = 5, **grid: np.ndarray) -> GridSearchCV:
    splitter = KFold(folds, shuffle=True, random_state=0)
    return GridSearchCV(estimator, grid, cv=splitter, scoring="neg_mean_squared_error")


def ridge_search(columns: int, folds: int = 5) -> GridSearchCV:
    """An RBF `KernelRidge` on a 5 x 5 grid, for standardised features."""
    alpha, gamma = np.logspace(-3, 1, 5), np.logspace(-2, 0.5, 5) / columns
    return grid_search(KernelRidge(kernel="rbf"), folds, alpha=alpha, gamma=gamma)


def on_standard_labels(estimator: Any) -> TransformedTargetRegressor:
    return TransformedTargetRegressor(estimator, transformer=StandardScaler())


def tuned_ridge(X: Any, y: np.ndarray, new: Any) -> np.ndarray:
    return on_standard_labels(ridge_search(X.shape[1], min(5, len(y)))).fit(X, y).predict(new)


def tuned_linear(X: Any, y: np.ndarray, new: Any) -> np.ndarray:
    return RidgeCV(ALPHAS).fit(X, y).predict(new)


def pooled_ridge(train: Rows, test: Rows) -> Any:
    X, new = _pooled(train, test)
    return tuned_ridge(X, train.y, new)


def per_task_ridge(train: Rows, test: Rows) -> Any:
    scale = StandardScaler().fit(train.X).transform
    return _by_task(tuned_ridge, train._replace(X=scale(train.X)), test._replace(X=scale(test.X)))


def pooled_linear(train: Rows, test: Rows) -> Any:
    X, new = _pooled(train, test)
    return tuned_linear(X, train.y, new)


def per_task_linear(train: Rows, test: Rows) -> Any:
    X, new = _pooled(train, test)
    return _by_task(tuned_linear, train._replace(X=X), test._replace(X=new))


def boosted_trees(train: Rows, test: Rows) -> Any:
    model = HistGradientBoostingRegressor(categorical_features=[0], early_stopping=True, max_iter=1000, random_state=0)
    return model.fit(np.c_[train.task, train.X], train.y).predict(np.c_[test.task, test.X])


def botorch_multitask(train: Rows, test: Rows) -> Any:
    """Importing BoTorch changes GPyTorch's global settings, so do not measure the product later in the same process."""
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import MultiTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(0)
    scale = MinMaxScaler().fit(train.X).transform
    X, new = (torch.tensor(np.c_[scale(rows.X), rows.task]) for rows in (train, test))
    model = MultiTaskGP(X, torch.tensor(train.y)[:, None], task_feature=-1)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        return torch.cat([model.posterior(part).mean[:, 0] for part in new.split(500)]).numpy()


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
