"""Skewed labels, counts and quantiles, against SciPy and the distributions that the labels were drawn from."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import torchmtl as tm

MEANS = {
    "lognormal": lambda x: np.exp(0.8 * x + 0.5**2 / 2),
    "counts": lambda x: np.exp(0.7 * x + 0.5),
    "zero-heavy": lambda x: 20 * np.exp(0.3 * x),
    "binary": lambda x: special.expit(2 * x),
}
LABELS = {
    "lognormal": lambda rng, mean: mean * rng.lognormal(-(0.5**2) / 2, 0.5, len(mean)),
    "counts": lambda rng, mean: rng.poisson(mean),
    "zero-heavy": lambda rng, mean: (rng.random(len(mean)) < 0.4) * rng.gamma(4, mean / 1.6),
    "binary": lambda rng, mean: rng.binomial(1, mean),
}


def draw(kind, seed=0, rows=240):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, rows)
    return x, LABELS[kind](rng, MEANS[kind](x)).astype(float), np.arange(rows) % 3


@pytest.fixture(scope="module")
def lognormal():
    return tm.MultiTaskRegressor().fit(*draw("lognormal", rows=300))


@pytest.mark.parametrize("power", [0, 0.5, 2])
def test_a_fixed_warp_is_box_cox_but_for_its_units(power):
    x, y, task = draw("lognormal", rows=60)
    model, labels = tm.MultiTaskRegressor(warp=power).fit(x, y, task), y[task == 0]
    warped = model.warp_labels(labels, 0).numpy()
    assert model.warp_ == pytest.approx(power, abs=1e-5)
    np.testing.assert_allclose(stats.zscore(warped), stats.zscore(special.boxcox(labels, power)), atol=1e-4)
    np.testing.assert_allclose(model.unwarp_labels(warped, 0), labels, rtol=1e-6)


@pytest.mark.parametrize("power", [0, 0.5])
def test_the_learned_power_is_the_one_that_made_the_labels(power):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 4, 240)
    y = special.inv_boxcox(x + 0.3 * rng.normal(size=240), power)
    assert tm.MultiTaskRegressor().fit(x, y, np.arange(240) % 3).warp_ == pytest.approx(power, abs=0.2)


@pytest.mark.parametrize("kind", LABELS)
def test_totals_are_unbiased_and_nothing_is_negative(kind):
    (x, y, task), grid = draw(kind), np.linspace(-20, 20, 81)
    model = tm.MultiTaskRegressor().fit(x, y, task)
    assert model.predict(x, task).sum() / y.sum() == pytest.approx(1, abs=0.1)
    assert model.predict(x, task).sum() / MEANS[kind](x).sum() == pytest.approx(1, abs=0.35)
    assert model.predict(grid).min() >= 0
    assert model.predict_interval(grid, coverage=0.999)[0].min() >= 0
    assert len(model.outliers_) == 0


def test_the_logarithm_takes_zeros():
    x, y, task = draw("counts")
    model = tm.MultiTaskRegressor(warp=0).fit(x, y, task)
    assert (y == 0).sum() > 20
    np.testing.assert_allclose(model.predict([0.0, 1.0], 0), MEANS["counts"](np.array([0, 1])), rtol=0.4)


def test_a_fixed_warp_refuses_negative_labels():
    with pytest.raises(ValueError, match="no negative labels"):
        tm.MultiTaskRegressor(warp=0).fit([0.0, 1.0, 2.0], [1.0, -1.0, 2.0])


def test_without_a_warp_a_shift_of_the_labels_is_a_shift_of_the_predictions():
    x, y, task = draw("lognormal", rows=60)
    model, shifted = (tm.MultiTaskRegressor(warp=False).fit(x, y + by, task) for by in (0, -100))
    assert model.warp_ is None
    np.testing.assert_allclose(model.predict_quantiles(x, task), shifted.predict_quantiles(x, task) + 100, atol=0.05)


def test_an_exponential_trend_goes_on_as_a_line(lognormal):
    near, far = lognormal.predict([100.0, 1000.0], 0)
    assert far < 20 * near
    assert lognormal.predict_quantiles([1000.0], 0).max() < 1e7  # the trend itself overflows


def test_quantiles_are_those_of_the_generator(lognormal):
    x, levels = np.linspace(-1.8, 1.8, 30), [0.05, 0.25, 0.5, 0.75, 0.95]
    shares = stats.lognorm.cdf(lognormal.predict_quantiles(x, 0, levels), 0.5, scale=np.exp(0.8 * x)[:, None])
    np.testing.assert_allclose(shares.mean(0), levels, atol=0.1)
    assert shares[:, -1].mean() - shares[:, 0].mean() == pytest.approx(0.9, abs=0.07)


def test_quantiles_rise_with_the_level_and_give_the_interval(lognormal):
    x = np.linspace(-4, 4, 17)
    quantiles = lognormal.predict_quantiles(x, levels=np.arange(1, 100) / 100)
    assert quantiles.shape == (17, 3, 99)
    assert (quantiles.diff() >= 0).all()
    torch.testing.assert_close(quantiles[..., [9, 89]], torch.stack(lognormal.predict_interval(x, coverage=0.8), -1))


def test_quantiles_of_a_wide_y_follow_its_columns():
    x, y, _ = draw("lognormal", rows=40)
    model = tm.MultiTaskRegressor().fit(x, np.c_[y, 10 * draw("counts", rows=40)[1]])
    by_task = [model.predict_quantiles(x[:5], task) for task in model.tasks_]
    torch.testing.assert_close(model.predict_quantiles(x[:5]), torch.stack(by_task, 1))


@pytest.mark.parametrize("levels", [[], [0, 0.5], [0.5, 1], [5, 95], [np.nan]])
def test_levels_must_be_shares(lognormal, levels):
    with pytest.raises(ValueError, match="levels"):
        lognormal.predict_quantiles([0.0], 0, levels)


@pytest.mark.parametrize("method", ["predict", "predict_std", "predict_quantiles"])
def test_gradients_match_finite_differences(lognormal, method):
    x = torch.tensor([[-1.3], [0.4], [5.0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: getattr(lognormal, method)(x, 1), x, eps=1e-5, atol=1e-4)
