"""Data on which a plain Gaussian process breaks, all with the same defaults."""

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

import torchmtl as tm
from experiments.benchmarks.hard_data import KINDS, hard_case
from tests import reference


def rmse(prediction, y):
    return np.sqrt(np.mean((np.asarray(prediction) - y) ** 2))


def best_peer(X, y, task, new, new_y, new_task):
    """The least test error of linear ridge and a few kernel ridges, pooled and per task."""
    scale, one_hot = StandardScaler().fit(X).transform, np.eye(task.max() + 1)
    X, new, errors = scale(X), scale(new), []
    peers = [KernelRidge(kernel="rbf", alpha=0.1, gamma=gamma / X.shape[1]) for gamma in (0.1, 1)]
    for peer in [RidgeCV(np.logspace(-3, 4, 15)), *peers]:
        errors.append(rmse(peer.fit(np.c_[X, one_hot[task]], y).predict(np.c_[new, one_hot[new_task]]), new_y))
        if np.bincount(task).min() > 2:
            parts = [peer.fit(X[task == t], y[task == t]).predict(new[new_task == t]) for t in np.unique(task)]
            errors.append(rmse(np.concatenate(parts), new_y))
    return min(errors)


@pytest.mark.parametrize("kind", KINDS)
def test_no_worse_than_the_best_peer(kind):
    train, (new, new_y, new_task) = hard_case(kind, seed=0)
    prediction = tm.MultiTaskRegressor().fit(*train).predict(new, new_task)
    assert rmse(prediction, new_y) < 1.05 * best_peer(*train, new, new_y, new_task)


def test_reversed_task_is_learned():
    rng = np.random.default_rng(0)
    x, task = rng.uniform(-2, 2, 120), np.arange(120) % 3
    y = np.sin(2 * x) * np.where(task == 2, -1, 1) + rng.normal(0, 0.1, 120)
    correlation = tm.MultiTaskRegressor().fit(x, y, task).task_correlation_
    assert correlation[0, 1] > 0.9 and correlation[0, 2] < -0.9 and correlation[1, 2] < -0.9


def test_many_small_tasks_are_not_split_into_clusters():
    X, y, task = reference.related_tasks(6, 60, noise=0.3)
    assert tm.MultiTaskRegressor().fit(X, y, task)._fitted.solution.tuned.model.values["loadings"].shape[1] == 1


def test_sentinels_are_reported_and_do_no_harm():
    X, y, task = reference.related_tasks(40, 3)
    clean = tm.MultiTaskRegressor().fit(X, y, task)
    dirty = tm.MultiTaskRegressor().fit(X, np.where(np.isin(np.arange(120), [5, 77]), -9999, y), task)
    assert clean.outliers_.tolist() == [] and dirty.outliers_.tolist() == [5, 77]
    assert rmse(dirty.predict(X, task), clean.predict(X, task).numpy()) < 0.05


def test_a_tall_peak_is_not_taken_for_outliers():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 300)
    model = tm.MultiTaskRegressor().fit(x, 50 * np.exp(-((x / 0.1) ** 2)) + rng.normal(0, 0.2, 300))
    assert model.predict([0.0]).item() == pytest.approx(50, rel=0.1)


def test_a_fast_oscillation_is_not_taken_for_noise():
    rng = np.random.default_rng(0)
    x, new = rng.uniform(size=200), np.linspace(0.05, 0.95, 100)
    model = tm.MultiTaskRegressor().fit(x, np.sin(120 * x) + rng.normal(0, 0.1, 200), np.arange(200) % 2)
    assert rmse(model.predict(new, 0), np.sin(120 * new)) < 0.2


def test_a_fast_oscillation_in_two_features_is_not_taken_for_noise():
    errors = []
    for rng in map(np.random.default_rng, range(6)):
        X = rng.uniform(size=(600, 2))
        y = np.sin(20 * X).prod(1)
        errors.append(
            rmse(tm.MultiTaskRegressor().fit(X[:300], y[:300] + rng.normal(0, 0.1, 300)).predict(X[300:]), y[300:])
        )
    assert max(errors) < 0.25  # half the function's own size


def test_fine_structure_along_one_of_many_features_is_found():
    rng = np.random.default_rng(0)
    X, task = rng.uniform(size=(600, 6)), rng.integers(3, size=600)
    y = np.sin(3 * X[:, 1]) + 2 * X[:, 2] + 0.5 * np.sin(120 * X[:, 0])
    model = tm.MultiTaskRegressor().fit(X[:450], y[:450] + rng.normal(0, 0.1, 450), task[:450])
    assert rmse(model.predict(X[450:], task[450:]), y[450:]) < 0.15


def test_fifty_thousand_rows_of_binary_features_and_labels():
    rng = np.random.default_rng(0)
    X, task = rng.integers(2, size=(50_000, 4)), rng.integers(3, size=50_000)
    chance = 0.1 + 0.3 * X[:, 0] * X[:, 1] + 0.2 * task * X[:, 2]
    model = tm.MultiTaskRegressor().fit(X, (rng.random(50_000) < chance).astype(float), task)
    assert model.solver_ == "dense" and rmse(model.predict(X[:500], task[:500]), chance[:500]) < 0.02
