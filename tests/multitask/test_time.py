"""Rows with a time or in groups, judged on later times and on new groups."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchmtl as tm

NOISE = 0.3


def dated(effect, days, seed=0):
    """Three tasks with a row a day, in order. `effect` is a function of the day."""
    rng, day = np.random.default_rng(seed), np.repeat(np.arange(days), 3)
    X = pd.DataFrame({"date": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"), "x": rng.normal(size=3 * days)})
    return X, X["x"].to_numpy() + effect(day) + NOISE * rng.normal(size=3 * days), np.tile(list("abc"), days)


def drift(day):
    return 0.1 * day


def rmse(predicted, y):
    return np.sqrt(np.mean((predicted.numpy() - y) ** 2))


def covered(model, X, y, task):
    lower, upper = (end.numpy() for end in model.predict_interval(X, task))
    return np.mean((lower <= y) & (y <= upper))


@pytest.mark.parametrize(("time", "taken"), [(None, "date"), ("date", "date"), (0, "date"), ("x", "x"), (False, None)])
def test_the_time_is_found_given_or_turned_off(time, taken):
    assert tm.MultiTaskRegressor().fit(*dated(drift, 8), time=time).time_ == taken


@pytest.mark.parametrize(
    "effect", [drift, lambda day: 0 * day, lambda day: 3.0 * (day % 7 > 4)], ids=["drift", "nothing", "weekends"]
)
def test_the_next_fortnight_is_predicted_nearly_to_the_noise(effect):
    X, y, task = dated(effect, 70)
    model = tm.MultiTaskRegressor().fit(X[:168], y[:168], task[:168])
    assert rmse(model.predict(X[168:], task[168:]), y[168:]) < 2 * NOISE
    assert covered(model, X[168:], y[168:], task[168:]) > 0.7


def test_a_random_walk_is_less_certain_further_ahead():
    X, y, task = dated(lambda day: np.random.default_rng(1).normal(size=70).cumsum()[day] - 20, 70)
    model = tm.MultiTaskRegressor().fit(X[:150], y[:150], task[:150])
    known, tomorrow, later = model.predict_std(X.iloc[[120, 150, 207]], "a")
    assert known < tomorrow < later
    assert 1 / 3 < later / 20**0.5 < 3


def test_rows_without_a_time_do_not_spoil_the_others():
    X, y, task = dated(drift, 40)
    X.loc[:100:9, "date"] = pd.NaT
    model = tm.MultiTaskRegressor().fit(X[:105], y[:105], task[:105])
    assert model.time_ == "date"
    assert rmse(model.predict(X[105:], task[105:]), y[105:]) < 3 * NOISE


def test_two_times_are_enough():
    X, y, task = dated(lambda day: 2.0 * (day >= 10), 20)
    X["date"] = 2020 + np.arange(60) // 30
    model = tm.MultiTaskRegressor().fit(X, y, task, time="date")
    before, after = model.predict(pd.DataFrame({"date": [2020, 2021], "x": 0.0}), "a")
    assert after - before == pytest.approx(2, abs=0.5)


@pytest.mark.parametrize("options", [{}, {"kernel": "rbf"}, {"relation": tm.FixedRelation(torch.eye(3) + 1)}])
def test_a_loaded_model_keeps_its_time(options, tmp_path):
    X, y, task = dated(drift, 15)
    model = tm.MultiTaskRegressor(**options).fit(X[:36], y[:36], task[:36])
    tm.save(model, tmp_path / "model.pt")
    loaded = tm.load(tmp_path / "model.pt")
    assert loaded.time_ == "date"
    torch.testing.assert_close(loaded.predict_quantiles(X, task), model.predict_quantiles(X, task))


def test_intervals_hold_for_new_groups():
    def draw(rng):
        group, task = np.arange(1000) // 5, np.arange(1000) % 2
        X = rng.normal(size=(200, 2))[group] + 0.05 * rng.normal(size=(1000, 2))
        y = X[:, 0] + rng.normal(size=200)[group] + 0.1 * rng.normal(size=1000)
        model = tm.MultiTaskRegressor().fit(X[:150], y[:150], task[:150], groups=group[:150])
        return covered(model, X[150:], y[150:], task[150:])

    assert 0.8 < np.mean([draw(np.random.default_rng(seed)) for seed in range(4)]) < 0.98
