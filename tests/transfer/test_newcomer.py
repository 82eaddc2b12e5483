"""A target with few labels, against the truth and against the joint model of the sources and the target."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchmtl as tm

SOURCES, ROWS, NOISE = 8, 120, 0.2


def site(rng, rows):
    """Positive labels, whose level and slope are the site's own."""
    x = rng.uniform(-2, 2, rows)
    return x, np.exp(rng.normal(1, 0.5) + rng.normal(0.7, 0.05) * x + NOISE * rng.normal(size=rows))


def rmse(predicted, y):
    return np.sqrt(np.mean((predicted.numpy() - y) ** 2))


def covered(model, X, y):
    lower, upper = (end.numpy() for end in model.predict_interval(X))
    return np.mean((lower <= y) & (y <= upper))


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x, y = np.concatenate([site(rng, ROWS // SOURCES) for _ in range(SOURCES)], axis=1)
    return x, y, np.repeat(np.arange(SOURCES), ROWS // SOURCES)


@pytest.fixture(scope="module")
def sources(table):
    return tm.MultiTaskRegressor().fit(*table)


@pytest.mark.parametrize("labels", [1, 2, 10])
def test_a_newcomer_does_as_well_as_in_the_joint_model(table, sources, rng, labels):
    def draw():
        x, y = site(rng, 200)
        new = x[:labels], y[:labels], np.full(labels, SOURCES)
        model = tm.TransferRegressor(sources).fit_target(*new[:2])
        joint = tm.MultiTaskRegressor().fit(*map(np.concatenate, zip(table, new, strict=True)))
        x, y = x[labels:], y[labels:]
        assert model.predict_interval(x, 0.99)[0].min() >= 0
        return rmse(model.predict(x), y) / rmse(joint.predict(x, SOURCES), y), covered(model, x, y)

    ratios, coverage = zip(*(draw() for _ in range(9)), strict=True)
    assert np.median(ratios) < 1.25
    assert np.mean(coverage) > 0.75


@pytest.mark.parametrize(("factor", "shift"), [(-1, 0), (1, -4), (1e9, 0), (1e-9, 0)])
def test_a_target_in_other_units_or_below_zero(sources, rng, factor, shift):
    x = rng.uniform(-2, 2, 220)
    mean = factor * np.exp(1 + 0.7 * x) + shift
    y = mean + 0.3 * abs(factor) * rng.normal(size=220)
    model = tm.TransferRegressor(sources).fit_target(x[:20], y[:20])
    assert rmse(model.predict(x), mean) < 0.25 * mean.std()


def test_zeros_in_the_target_of_positive_sources(sources, rng):
    x = rng.uniform(-2, 2, 40)
    y = rng.poisson(np.exp(0.7 * x))
    model = tm.TransferRegressor(sources).fit_target(x, y)
    assert (y == 0).any()
    assert model.predict(x).sum() / y.sum() == pytest.approx(1, abs=0.25)
    assert model.predict_quantiles(np.linspace(-20, 20, 41), [0.001, 0.5]).min() >= 0


def test_quantiles_rise_and_have_the_gradients_of_finite_differences(sources, rng):
    model = tm.TransferRegressor(sources).fit_target(*site(rng, 6))
    x = torch.tensor([[-1.1], [0.3], [1.7]], dtype=torch.float64, requires_grad=True)
    quantiles = model.predict_quantiles(x, np.arange(1, 20) / 20)
    assert quantiles.shape == (3, 19)
    assert (quantiles.diff() > 0).all()
    torch.testing.assert_close(quantiles[:, [0, -1]], torch.stack(model.predict_interval(x), 1))
    assert torch.autograd.gradcheck(model.predict_quantiles, x, eps=1e-4, atol=1e-3, rtol=1e-2)


def test_weights_are_repeats(sources, rng):
    (x, y), weight = site(rng, 9), np.arange(9) % 3
    weighted = tm.TransferRegressor(sources).fit_target(x, y, sample_weight=weight)
    repeated = tm.TransferRegressor(sources).fit_target(x.repeat(weight), y.repeat(weight))
    np.testing.assert_allclose(weighted.predict_quantiles(x), repeated.predict_quantiles(x), rtol=0.01)


def test_sources_with_labels_for_the_same_days_tell_the_target_of_them(rng):
    weather, day = rng.normal(0, 3, 40), np.tile(np.arange(40), 3)
    X = pd.DataFrame({"date": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")})
    y = weather[day] + NOISE * rng.normal(size=120)
    model = tm.TransferRegressor().fit(X, y, X[:8], weather[:8] + 1 + NOISE * rng.normal(size=8), np.arange(120) // 40)
    assert model.time_ == "date"
    assert rmse(model.predict(X[8:40]), weather[8:] + 1) < weather.std() / 2


@pytest.mark.parametrize("labels", [1, 12])
def test_round_trips(sources, rng, labels, tmp_path):
    model, grid = tm.TransferRegressor(sources).fit_target(*site(rng, labels)), np.linspace(-3, 3, 7)
    tm.save(model, tmp_path / "model.pt")
    twin = tm.TransferRegressor(sources)
    twin.load_state_dict(model.state_dict())
    for other in (twin, tm.load(tmp_path / "model.pt")):
        assert other.warp_ == model.warp_
        torch.testing.assert_close(other.predict(grid), model.predict(grid))
        torch.testing.assert_close(other.predict_quantiles(grid), model.predict_quantiles(grid))


def test_a_few_equal_counts_are_not_a_constant():
    rng = np.random.default_rng(0)
    x = rng.normal(size=160)
    source = tm.MultiTaskRegressor().fit(x, rng.poisson(np.exp(0.7 * x + 0.5)), np.arange(160) % 4)
    lower, upper = tm.TransferRegressor(source).fit_target([-0.5, 0, -1], [1, 1, 1]).predict_interval([2.0])
    assert lower < np.exp(1.9) < upper


def test_a_missing_feature_widens_the_interval_under_a_foreign_source():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 3, (230, 2))
    y, X[30:, 0] = 5 * X[:, 0] + 0.1 * rng.normal(size=230), np.nan
    model = tm.TransferRegressor(lambda X: 5 * np.nan_to_num(X[:, 0], nan=1.5)).fit_target(X[:30], y[:30])
    lower, upper = (end.numpy() for end in model.predict_interval(X[30:]))
    assert np.mean((lower <= y[30:]) & (y[30:] <= upper)) > 0.8


def test_a_report_where_only_the_source_has_zeros():
    rng = np.random.default_rng(0)
    x = rng.normal(size=92)
    y = np.exp(x + rng.normal(0, 0.3, 92)) * (np.arange(92) > 3)
    line = tm.TransferRegressor().fit(x[:80], y[:80], x[80:], y[80:]).report().overall
    assert 0 < line.estimated_rmse < 2 * line.alone_rmse < 10 * y.std()
