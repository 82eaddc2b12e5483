"""Small inputs on which a plain Gaussian process is wrong or too sure, all with the default settings."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchmtl as tm


def covered(model, X, y, task):
    lower, upper = (end.numpy() for end in model.predict_interval(X, task))
    return np.mean((lower <= y) & (y <= upper))


def mean_over_seeds(draw, seeds):
    return np.mean([draw(np.random.default_rng(seed)) for seed in range(seeds)])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_task_with_three_labels():
    def new(x):
        return 1.5 * np.sin(8 * x) + 6 * (x - 0.5) ** 2 + 2 * x

    def draw(rng):
        x, task, query = rng.random(153), np.r_[np.arange(150) % 3, 9, 9, 9], rng.random(200)
        y = np.where(task == 9, new(x), np.sin(8 * x)) + rng.normal(0, 0.1, 153)
        return covered(tm.MultiTaskRegressor().fit(x, y, task), query, new(query) + rng.normal(0, 0.1, 200), 9)

    assert mean_over_seeds(draw, 16) > 0.8


def test_subjects_with_one_visit():
    def draw(rng):
        who, when = np.repeat(np.arange(90), 6), np.tile(np.arange(6.0), 90)
        y = rng.normal(0, 3, 90)[who] + rng.normal(1, 0.5, 90)[who] * when + rng.normal(0, 0.5, 540)
        known = (who < 60) | (when == 0)
        model = tm.MultiTaskRegressor().fit(when[known], y[known], who[known])
        return covered(model, when[~known], y[~known], who[~known])

    assert 0.85 < mean_over_seeds(draw, 5) < 0.95


def test_one_label_is_not_certainty():
    try:
        lower, upper = tm.MultiTaskRegressor().fit([[1.0]], [5.0], ["a"]).predict_interval([[9.0]], "a")
    except ValueError:  # a refusal is right too
        return
    assert upper - lower > 1


def test_positive_labels(rng):
    X, task = rng.random((2300, 2)), np.arange(2300) % 4
    mean = np.exp(-1 + 5 * X[:, 0] + X[:, 1] + 0.3 * task)
    y, large = mean * rng.gamma(8, 1 / 8, 2300), (mean > np.quantile(mean, 0.8)) & (np.arange(2300) >= 300)
    model = tm.MultiTaskRegressor().fit(X[:300], y[:300], task[:300])
    assert model.predict_interval(X, task)[0].min() >= 0
    assert covered(model, X[large], y[large], task[large]) > 0.84


def test_a_skewed_tail_is_not_an_error():
    def draw(rng):
        X, task = rng.normal(size=(400, 2)), rng.integers(0, 4, 400)
        y = np.exp(0.5 * X[:, 0] + 1.5 * rng.normal(size=400))
        return tm.MultiTaskRegressor().fit(X, y, task).predict(X, task).sum().item() / y.sum()

    assert 0.9 < mean_over_seeds(draw, 12) < 1.1


@pytest.mark.parametrize("share", [0, 0.05])
def test_a_missing_feature_widens_the_interval(rng, share):
    X, task = rng.normal(size=(1300, 2)), np.arange(1300) % 3
    y = X[:, 0] + 5 * X[:, 1] + 0.1 * rng.normal(size=1300)
    X[300:, 1] = X[: int(300 * share), 1] = np.nan
    model = tm.MultiTaskRegressor().fit(X[:300], y[:300], task[:300])
    assert covered(model, X[300:], y[300:], task[300:]) > 0.8
    assert len(model.outliers_) == 0


def test_more_features_than_rows(rng):
    X, task = rng.normal(size=(800, 500)), np.arange(800) % 3
    y = X[:, :5].sum(1) + 0.5 * rng.normal(size=800)
    model = tm.MultiTaskRegressor().fit(X[:200], y[:200], task[:200])
    assert covered(model, X[200:], y[200:], task[200:]) > 0.8


def test_dated_rows_are_judged_on_later_dates(rng):
    day, task, x = np.repeat(np.arange(180), 4), np.tile(list("abcd"), 180), rng.normal(size=720)
    X = pd.DataFrame({"date": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"), "x": x})
    y = x + np.convolve(3 * rng.normal(size=200), 0.6 ** np.arange(21), "valid")[day] + 0.3 * rng.normal(size=720)
    model = tm.MultiTaskRegressor().fit(X[:600], y[:600], task[:600])
    assert model.report().overall.estimated_rmse > 2.5  # about 3.7 is to be expected
    assert covered(model, X[600:], y[600:], task[600:]) > 0.75


def test_a_column_that_is_constant_but_for_rounding(rng):
    x, task = rng.uniform(0, 6, 90), np.arange(90) % 3
    X = np.c_[x, np.where(task == 0, 0.3, float(np.float32(0.3)))]
    model = tm.MultiTaskRegressor().fit(X, np.sin(x) + rng.normal(0, 0.1, 90), task)
    assert abs(model.predict([[1.57, 0.31]], 0) - 1) < 0.3


def test_outputs_in_very_different_units(rng):
    x = rng.uniform(0, 6, 60)
    rate = 0.03 + 0.01 * np.sin(2 * x)
    Y = np.c_[1e12 * (20 + x + 0.1 * rng.normal(size=60)), rate + 0.001 * rng.normal(size=60)]
    errors = tm.MultiTaskRegressor().fit(x, Y).predict(x)[:, 1].numpy() - rate
    assert np.sqrt(np.mean(errors**2)) < 0.001


def test_equal_weights_change_nothing_absurdly(rng):
    x = rng.uniform(0, 6, 40)
    x[:6] = x[6:12]
    y = np.sin(2 * x) + 0.3 * rng.normal(size=40)
    model = tm.MultiTaskRegressor().fit(x, y, np.arange(40) % 2, sample_weight=np.full(40, 1000))
    assert model.predict_std(x, 0).mean() < 0.6


@pytest.mark.parametrize("seed", range(10))
def test_task_correlations(seed):
    rng, task = np.random.default_rng(seed), np.repeat([0, 1, 2], 40)
    x = rng.uniform(0, 6, 120)
    y = np.sin(2 * x) * np.array([1, 1, -1])[task] + rng.normal(0, 0.05, 120)
    matrix = tm.MultiTaskRegressor().fit(x, y, task).task_correlation_
    assert matrix[0, 1] > 0.9 and matrix[0, 2] < -0.9


def test_tracing_is_right_or_fails():
    X, task = torch.rand(60, 2, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 2
    model = tm.MultiTaskRegressor().fit(X, X.sum(1) + 100 * task, task)
    try:
        traced = torch.jit.trace(model, (X[:1], task[:1]))
    except (RuntimeError, TypeError, ValueError):
        return
    assert torch.allclose(traced(X[1:2], task[1:2]), model(X[1:2], task[1:2]))
