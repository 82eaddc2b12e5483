import json

import numpy as np
import pandas as pd
import pytest
import torch

import torchmtl as tm
from tests.reference import related_tasks

pytestmark = pytest.mark.filterwarnings("error")


def fit(*data, **options):
    return tm.MultiTaskRegressor().fit(*data, **options)


def test_curves_follow_the_strongest_or_the_named_feature():
    X, y, task = related_tasks(20, 2)
    model = fit(pd.DataFrame(X[:, ::-1], columns=["weak", "strong"]), y, task)
    assert model.report().curves.feature == "strong" and model.report().forecasts is None
    assert model.report(feature=0).curves.feature == "weak"
    lone = fit(X[:, 0], y, task)
    curves = lone.report().curves
    curve, drawn = curves.curves[1], curves.curves[1].mean.isfinite()
    torch.testing.assert_close(curve.lower[drawn], lone.predict_interval(curves.grid[drawn], 1)[0])
    assert curve.y.tolist() == y[task == 1].tolist() and not curves.remark


def test_each_task_has_its_own_range_typical_row_and_adjusted_labels():
    rng, task = np.random.default_rng(0), np.repeat([0, 1], 60)
    x, other = rng.uniform(0, 1, 120) * (1 + 9 * task) + 20 * task, rng.normal(10 * task, 1)
    curves = fit(np.c_[x, other], 0.5 * x - 2 * other + rng.normal(0, 0.05, 120), task).report(feature=0).curves
    assert "adjusted" in curves.remark
    for t, curve in enumerate(curves.curves):
        grid, own = curves.grid[curve.mean.isfinite()].numpy(), x[task == t]
        assert len(grid) > 50 and grid[0] <= own.min() and own.max() <= grid[-1] and np.ptp(grid) < 1.1 * np.ptp(own)
        level = curve.y.numpy() - 0.5 * own  # the labels themselves scatter by 2 about the line
        assert level.std() < 0.1 and level.mean() == pytest.approx(-20 * t, abs=1)


def truth(dates):
    return 10 + 3 * np.sin(2 * np.pi * dates.day_of_year.to_numpy() / 365.25)


def monthly(shops, seed=0):
    dates = pd.DatetimeIndex(np.tile(pd.date_range("2015-01-01", periods=60, freq="MS"), len(shops)))
    sales = truth(dates) + np.random.default_rng(seed).normal(0, 0.1, len(dates))
    return pd.DataFrame({"date": dates, "shop": np.repeat(shops, 60), "sales": sales})


@pytest.mark.parametrize("transfer", [False, True])
def test_a_forecast_goes_on_through_the_seasons_and_is_drawn_with_dates(transfer):
    model = fit(monthly(["a", "b"]), "sales", "shop")
    if transfer:
        target = monthly(["c"], 1)
        model = tm.TransferRegressor(model).fit_target(target[["date"]], target["sales"])
    report = model.report()
    forecast = report.forecasts.forecasts[0]
    dates = pd.to_datetime(forecast.ahead.numpy(), unit="D")
    assert abs(dates - pd.date_range("2020-01-01", periods=12, freq="MS")).max().days <= 2
    np.testing.assert_allclose(forecast.mean, truth(dates), atol=0.4)
    asked = [pd.DataFrame({"date": dates}), *["a"] * (not transfer)]
    torch.testing.assert_close(forecast.upper, model.predict_interval(*asked)[1])
    assert "2018" in [label.get_text() for label in report.figures()["forecasts"].axes[0].get_xticklabels()]
    assert json.loads(report.to_json())["forecasts"]["forecasts"][0]["mean"] == forecast.mean.tolist()


def test_ahead_a_drifting_feature_keeps_its_last_value_and_a_seasonal_one_its_seasons():
    frame, rng = monthly(["a", "b"]), np.random.default_rng(2)
    frame["heat"], frame["size"] = frame["sales"] + rng.normal(0, 1, 120), np.tile(np.arange(60) // 10 * 2.0, 2)
    frame["sales"] = frame["heat"] + frame["size"] + rng.normal(0, 0.05, 120)
    forecasts = fit(frame, "sales", "shop").report().forecasts
    ahead = forecasts.forecasts[0]
    assert "assumes" in forecasts.remark
    np.testing.assert_allclose(ahead.mean, truth(pd.to_datetime(ahead.ahead.numpy(), unit="D")) + 10, atol=0.8)


def test_gaps_text_and_tasks_of_one_row_are_drawn():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"t": np.r_[np.arange(30.0), 4, np.nan], "x": np.r_[rng.normal(size=30), np.nan, 1]})
    frame["kind"] = [f"k{n % 3}" for n in range(32)]
    report = fit(frame, rng.lognormal(size=32), ["long"] * 30 + ["one", "undated"], time="t").report(feature="x")
    assert [curve.task for curve in report.curves.curves] == ["long", "undated"]
    assert [each.ahead.tolist() for each in report.forecasts.forecasts] == [[*range(30, 36)], [*range(5, 11)]]
    assert {"response_curves", "forecasts"} < set(report.pictures())
