"""What a user would run instead of `TransferRegressor`: scikit-learn, ADAPT and BoTorch, as their manuals suggest."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import StandardScaler

from experiments.benchmarks import peers
from experiments.benchmarks.rows import Rows, stacked


class Source:
    """The source's rows, standardised, and the models of them that the peers share."""

    def __init__(self, rows: Rows) -> None:
        self.centre, self.unit = rows.y.mean(), rows.y.std()
        self.scaler = None if sparse.issparse(rows.X) else StandardScaler().fit(rows.X)
        self.rows = self.standardised(rows, task=0)

    def standardised(self, rows: Rows, task: int) -> Rows:
        """By the source's statistics. Rows of text are stretched to the length that the grid of gammas assumes."""
        X = rows.X * rows.X.shape[1] ** 0.5 if self.scaler is None else self.scaler.transform(rows.X)
        return Rows(X, (rows.y - self.centre) / self.unit, np.full(len(rows.y), task))

    @cached_property
    def ridge(self) -> KernelRidge:
        return peers.ridge_search(self.rows.X.shape[1]).fit(self.rows.X, self.rows.y).best_estimator_

    @cached_property
    def process(self) -> GaussianProcessRegressor:
        # Not normalize_y=True: RegularTransferGP ignores it and silently predicts on the wrong scale.
        return GaussianProcessRegressor(ConstantKernel() * Matern() + WhiteKernel()).fit(self.rows.X, self.rows.y)


class Peer(NamedTuple):
    """`method` takes the source, and the target's labelled and test rows in the source's units."""

    method: Callable[[Source, Rows, Rows], np.ndarray]
    libraries: tuple[str, ...] = ()  # beyond scikit-learn
    takes_text: bool = True

    def predict(self, source: Source, target: Rows, test: Rows) -> np.ndarray:
        """From rows in the data's units, and in those units."""
        prediction = self.method(source, source.standardised(target, task=1), source.standardised(test, task=1))
        return prediction * source.unit + source.centre


def target_only(source: Source, target: Rows, test: Rows) -> np.ndarray:
    return peers.tuned_ridge(target.X, target.y, test.X)


def target_mean(source: Source, target: Rows, test: Rows) -> np.ndarray:
    return np.full(len(test.y), target.y.mean())


def source_only(source: Source, target: Rows, test: Rows) -> np.ndarray:
    return source.ridge.predict(test.X)


def source_plus_offset(source: Source, target: Rows, test: Rows) -> np.ndarray:
    return source.ridge.predict(test.X) + np.mean(target.y - source.ridge.predict(target.X))


def source_plus_line(source: Source, target: Rows, test: Rows) -> np.ndarray:
    """Regress the target's labels on the source model's prediction."""
    seen, asked = (source.ridge.predict(rows.X)[:, None] for rows in (target, test))
    return LinearRegression().fit(seen, target.y).predict(asked)


def pooled_one_hot(source: Source, target: Rows, test: Rows) -> np.ndarray:
    return peers.pooled_ridge(stacked(source.rows, target), test)


def botorch_multitask(source: Source, target: Rows, test: Rows) -> np.ndarray:
    return peers.botorch_multitask(stacked(source.rows, target), test)


def adapt_regular_gp(source: Source, target: Rows, test: Rows) -> np.ndarray:
    model = import_module("adapt.parameter_based").RegularTransferGP(source.process, verbose=0)
    return peers.grid_search(model, lambda_=np.logspace(-2, 4, 7)).fit(target.X, target.y).predict(test.X)


def _adapted(path: str, base: Callable[[Source], Any], source: Source, target: Rows, test: Rows) -> np.ndarray:
    """An ADAPT method with its default settings, around the estimator that `base` builds."""
    module, name = path.split(".")
    method = getattr(import_module(f"adapt.{module}"), name)
    model = method(base(source), Xt=target.X, yt=target.y, verbose=0, random_state=0)
    return model.fit(source.rows.X, source.rows.y).predict(test.X).ravel()  # TrAdaBoostR2 returns a column


def _augmented_search(source: Source) -> Any:
    """A fresh search, because FA repeats every feature and so doubles squared distances."""
    return peers.ridge_search(2 * source.rows.X.shape[1])


def _source_ridge(source: Source) -> Any:
    return clone(source.ridge)


def _centred_source_ridge(source: Source) -> Any:
    """With an intercept, for fits to the target alone."""
    return peers.on_standard_labels(_source_ridge(source))


SCIKIT_LEARN = {
    method.__name__: Peer(method)
    for method in (target_only, target_mean, source_only, source_plus_offset, source_plus_line, pooled_one_hot)
}
_adapt = partial(Peer, libraries=("adapt",), takes_text=False)
PEERS = SCIKIT_LEARN | {
    "adapt_fa": _adapt(partial(_adapted, "feature_based.FA", _augmented_search)),
    "adapt_pred": _adapt(partial(_adapted, "feature_based.PRED", _centred_source_ridge)),
    "adapt_linint": _adapt(partial(_adapted, "parameter_based.LinInt", _centred_source_ridge)),
    "adapt_tradaboost_r2": _adapt(partial(_adapted, "instance_based.TrAdaBoostR2", _source_ridge), takes_text=True),
    "adapt_regular_gp": _adapt(adapt_regular_gp),
    "botorch_multitask": Peer(botorch_multitask, ("botorch", "gpytorch", "torch"), takes_text=False),
}
