"""Error bars where a feature, a level or a task is unknown, against the spread that the generator gives it."""

import numpy as np
import pandas as pd
import pytest

import torchmtl as tm


def covered(model, X, y, task):
    lower, upper = (end.numpy() for end in model.predict_interval(X, task))
    return np.mean((lower <= y) & (y <= upper))


def test_a_missing_feature_costs_as_much_as_it_explains():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 3))
    model = tm.MultiTaskRegressor().fit(X, X @ [1, 4, 0] + 0.2 * rng.normal(size=150), np.arange(150) % 3)
    query = np.where(np.eye(3), np.nan, 0)
    np.testing.assert_allclose(model.predict_std(query, 0), np.hypot([1, 4, 0], 0.2), rtol=0.4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("levels", [8, 60])
def test_an_unseen_level_is_as_uncertain_as_levels_differ(levels):
    rng, level = np.random.default_rng(0), np.arange(240) % levels
    effect, x = rng.normal(0, 2, levels), rng.normal(size=240)
    X = pd.DataFrame({"x": x, "shop": [f"shop{at}" for at in level]})
    model = tm.MultiTaskRegressor().fit(X, x + effect[level] + 0.2 * rng.normal(size=240), rng.integers(0, 2, 240))
    seen, unseen = model.predict_std(pd.DataFrame({"x": 0.0, "shop": ["shop1", "another"]}), 0)
    assert seen < 0.5
    assert 0.6 < unseen / effect.std() < 2


@pytest.mark.parametrize(("labels", "most"), [(0, 4), (1, 1.2), (2, 1), (10, 0.6)])
def test_a_new_task_learns_its_level_and_admits_the_rest(labels, most):
    def draw(rng):
        x, task, known = rng.normal(size=300), np.r_[np.arange(100) % 10, np.full(200, 10)], 100 + labels
        y = rng.normal(0, 2, 11)[task] + rng.normal(2, 0.2, 11)[task] * x + 0.3 * rng.normal(size=300)
        model = tm.MultiTaskRegressor(unknown_task="shared").fit(x[:known], y[:known], task[:known])
        return covered(model, x[110:], y[110:], 10), model.predict(x[110:], 10).numpy() - y[110:]

    coverage, errors = zip(*(draw(np.random.default_rng(seed)) for seed in range(6)), strict=True)
    assert np.mean(coverage) > (0.75 if labels else 0.6)
    assert np.sqrt(np.mean(np.square(errors))) < most


def test_each_task_is_predicted_in_its_own_units():
    rng, task = np.random.default_rng(0), np.arange(120) % 3
    x, unit = rng.uniform(0, 6, 120), np.array([1e-6, 1, 1e6])
    model = tm.MultiTaskRegressor().fit(x, unit[task] * (3 + np.sin(x) + 0.1 * rng.normal(size=120)), task)
    grid = np.linspace(1, 5, 9)
    assert np.abs(model.predict(grid).numpy() / unit - 3 - np.sin(grid)[:, None]).max() < 0.2
    np.testing.assert_allclose(model.predict_std(grid).numpy() / unit, 0.1, rtol=0.6)


def test_weights_are_repeats_of_skewed_labels():
    rng, task = np.random.default_rng(0), np.arange(50) % 2
    x, weight = rng.uniform(0, 6, 50), rng.integers(0, 4, 50)
    y, rows = np.exp(np.sin(x) + 0.3 * rng.normal(size=50)), np.repeat(np.arange(50), weight)
    weighted = tm.MultiTaskRegressor().fit(x, y, task, sample_weight=weight)
    repeated = tm.MultiTaskRegressor().fit(x[rows], y[rows], task[rows])
    np.testing.assert_allclose(weighted.predict(x), repeated.predict(x), rtol=0.01)
    np.testing.assert_allclose(weighted.predict_quantiles(x), repeated.predict_quantiles(x), rtol=0.01)
