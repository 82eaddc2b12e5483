"""The error and coverage that a report gives for each use, against rows that really were held out."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchmtl as tm
from torchmtl.rows import Rows
from torchmtl.validation.holdout import Split


def rows_of(task):
    count = len(task)
    values = torch.arange(count, dtype=torch.float64)
    return Rows(values[:, None], values, torch.ones_like(values), torch.as_tensor(task))


def uses(model):
    return {line.use: line for line in model.report().uses}


def assert_near(line, model, X, y, *task):
    """Within the sampling error of a hundred rows or a few dozen groups, with room to spare."""
    lower, upper = (end.numpy() for end in model.predict_interval(X, *task))
    assert 1 / 1.6 < line.estimated_rmse / np.sqrt(np.mean((model.predict(X, *task).numpy() - y) ** 2)) < 1.6
    assert line.coverage == pytest.approx(np.mean((lower <= y) & (y <= upper)), abs=0.2)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("distinct", [2, 7, 1000])
def test_a_split_by_time_never_trains_on_later_rows(rng, distinct):
    rows, time = rows_of(rng.integers(0, 4, 90)), torch.tensor(rng.integers(0, distinct, 90), dtype=torch.float64)
    time[::11] = torch.nan
    folds = list(Split.by_time(rows, time).folds(rows.task))
    for train, test in folds:
        assert time[train & ~time.isnan()].max() < time[test].min()
    tried = sum(test.long() for _, test in folds)
    assert tried.max() == 1
    assert tried[time.nan_to_num(-1).argmax()] == 1


def test_one_time_has_no_future():
    assert Split.by_time(rows_of(np.arange(12) % 2), torch.ones(12, dtype=torch.float64)) is None


@pytest.mark.parametrize("timed", [True, False])
def test_a_newcomer_keeps_its_first_two_labels(rng, timed):
    rows, time = rows_of(rng.permutation(60) % 6), torch.tensor(rng.random(60))
    newcomers = []
    for train, test in Split.by_newcomer(rows, time if timed else None).folds(rows.task):
        assert torch.equal(train, ~test)
        for task in rows.task[test].unique().tolist():
            own = rows.task == task
            assert (own & train).sum() == 2
            assert not timed or time[own & train].max() < time[own & test].min()
            newcomers.append(task)
    assert sorted(newcomers) == list(range(6))


def test_rows_and_newcomers(rng):
    x, task = rng.uniform(-1, 1, 1200), np.r_[np.arange(600) % 24, 24 + np.arange(600) % 30]
    y = rng.normal(0, 2, 54)[task] + rng.choice([0, 1], 54)[task] * np.sin(3 * x) + 0.2 * rng.normal(size=1200)
    model = tm.MultiTaskRegressor().fit(x[:240], y[:240], task[:240])
    lines, known = uses(model), np.r_[:240, 600:660]
    assert list(lines) == ["rows", "newcomer"]
    assert lines["newcomer"].estimated_rmse > 1.3 * lines["rows"].estimated_rmse
    assert_near(lines["rows"], model, x[240:600], y[240:600], task[240:600])
    joined = tm.MultiTaskRegressor().fit(x[known], y[known], task[known])
    assert_near(lines["newcomer"], joined, x[660:], y[660:], task[660:])


def test_later_dates_are_the_headline(rng):
    day, task, x = np.repeat(np.arange(200), 2), np.arange(400) % 2, rng.normal(size=400)
    X = pd.DataFrame({"date": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"), "x": x})
    y = x + 2 * rng.normal(size=200)[day] + 0.2 * rng.normal(size=400)
    model = tm.MultiTaskRegressor().fit(X[:200], y[:200], task[:200])
    report = model.report()
    future, rows = report.uses
    assert (future.use, rows.use) == ("future", "rows")
    assert report.overall.estimated_rmse == pytest.approx(future.estimated_rmse)
    assert future.estimated_rmse > 2 * rows.estimated_rmse
    assert_near(future, model, X[200:], y[200:], task[200:])


@pytest.mark.parametrize("transfer", [False, True])
def test_new_groups_are_the_headline(rng, transfer):
    group, task = np.arange(900) // 3, np.arange(900) % 2
    X = rng.normal(size=(300, 2))[group] + 0.02 * rng.normal(size=(900, 2))
    y = X[:, 0] + rng.normal(size=300)[group] + 0.1 * rng.normal(size=900)
    if transfer:
        model = tm.TransferRegressor(lambda X: X[:, 0]).fit_target(X[:90], y[:90], groups=group[:90])
    else:
        model = tm.MultiTaskRegressor().fit(X[:120], y[:120], task[:120], groups=group[:120])
    line = model.report().uses[0]
    assert line.use == "groups"
    assert_near(line, model, X[120:], y[120:], *([] if transfer else [task[120:]]))


def test_a_task_that_has_just_begun_gets_an_estimate_for_later_times():
    rng, year = np.random.default_rng(0), np.r_[np.tile(np.arange(1960, 2020), 2), np.arange(2016, 2020)]
    task = np.repeat(["a", "b", "new"], [60, 60, 4])
    model = tm.MultiTaskRegressor().fit(pd.DataFrame({"year": year}), year / 20 + rng.normal(size=124), task)
    assert 0 < model.report().tasks[-1].estimated_rmse < 4
