"""The average over members against plain formulas, and the intervals and verdicts built on it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import multivariate_t

import torchmtl as tm
from tests.transfer.problems import draw, problem, stretched
from torchmtl.transfer import evidence as weighing
from torchmtl.transfer.average import Average

Xs, ys, Xt, yt, X, y = problem(source=80, labels=10, features=2)


@pytest.fixture(scope="module")
def source():
    return tm.MultiTaskRegressor().fit(Xs, ys)


def test_the_average_weighs_gaussian_processes_by_their_student_density(source, monkeypatch):
    monkeypatch.setattr(weighing, "MEMBERS", ((99, 32),))
    monkeypatch.setattr(weighing, "REFINEMENTS", 0)
    model = tm.TransferRegressor(source).fit_target(Xt, yt, sample_weight=np.linspace(1, 2, 10))
    evidence, new = model.contents().adapted.target.evidence, model.contents().sources.view(X)
    (batch,), rows = evidence.batches, evidence.rows
    grams, crosses = (evidence.components(evidence.view, side)([0]).numpy() for side in (evidence.view, new))
    seen, asked = (evidence.profile.standardised(side)[:, 0].numpy() for side in (evidence.view, new))
    means, densities = [], []
    for weights, slope, level in zip(batch.covariances.numpy(), batch.slope.numpy(), batch.level.numpy(), strict=True):
        K = np.tensordot(weights[:-1], grams, 1) + np.diag(weights[-1] / rows.weight.numpy())
        gap = rows.y.numpy() - level - slope * seen
        means.append(level + slope * asked + np.linalg.solve(K, gap) @ np.tensordot(weights[:-1], crosses, 1))
        densities.append(multivariate_t(shape=K, df=weighing.CLOSE_FREEDOM, allow_singular=True).logpdf(gap))
    proper = (batch.freedom == 10 + weighing.CLOSE_FREEDOM).numpy()
    assert proper.sum() > 8
    assert_allclose((batch.log_weight - batch.log_prior)[proper], np.array(densities)[proper], atol=1e-6)
    assert_allclose(model.predict(X), softmax(batch.log_weight.numpy()) @ means, atol=1e-8)


def test_leave_one_out_equals_refits(source, monkeypatch):
    monkeypatch.setattr(weighing, "REFINEMENTS", 0)
    evidence = tm.TransferRegressor(source).fit_target(Xt, yt).contents().adapted.target.evidence
    components, refits = evidence.components, []
    # The folds keep the scalings of the whole sample: the features' centre and the labels' deviation.
    monkeypatch.setattr(type(evidence), "_own_unit", evidence._own_unit)
    monkeypatch.setattr(type(evidence), "components", lambda _, a, b: components(a, b))
    for keep in ~torch.eye(10, dtype=torch.bool):
        part = evidence[keep]
        refits.append(evidence.rows.y[~keep] - Average.fit(part).mean(part, evidence.view[~keep]).total)
    assert_allclose(evidence.held_out(), torch.cat(refits), atol=1e-3)


@pytest.mark.parametrize("labels", [5, 10, 30])
def test_intervals_cover(source, labels):
    def noisy(rows, rng):
        return draw(stretched, rows, rng, 2, noise=0.4)

    model, rng, covered = tm.TransferRegressor(source), np.random.default_rng(0), []
    for _ in range(25):
        X, y = noisy(60, rng)
        lower, upper = model.fit_target(*noisy(labels, rng)).predict_interval(X)
        covered.append(np.mean((lower.numpy() <= y) & (y <= upper.numpy())))
    assert 0.85 <= np.mean(covered) <= 0.96


def test_intervals_widen_with_distance_and_coverage(source):
    model = tm.TransferRegressor(source).fit_target(Xt, yt)
    assert model.predict_std([[12.0, 2.0]]) > 3 * model.predict_std(Xt).max()
    assert (model.predict_interval(X, 0.99)[0] < model.predict_interval(X, 0.5)[0]).all()
    with pytest.raises(ValueError, match="coverage"):
        model.predict_interval(X, 90)


def verdicts(source, draws):
    rng, model = np.random.default_rng(1), tm.TransferRegressor(source)
    return [model.fit_target(*draw(stretched, 10, rng, 2)).report().verdict for _ in range(draws)]


def test_verdicts(source):
    assert verdicts(source, 10).count("helped") >= 8
    noise = [tm.MultiTaskRegressor().fit(Xs, np.random.default_rng(seed).standard_normal(80)) for seed in range(2)]
    assert sum(verdicts(model, 15).count("helped") for model in noise) <= 3


def test_groups_undo_the_flattery_of_near_copies(source):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(6), 4)
    near = Xt[groups] + 1e-3 * rng.standard_normal((24, 2))
    model = tm.TransferRegressor(source).fit_target(near, stretched(near) + rng.standard_normal(6)[groups])
    report = model.report(groups, name="site")
    assert report.overall.estimated_rmse > 10 * model.report().overall.estimated_rmse
    assert (report.overall.task, report.overall.rows, list(report.source_weights)) == ("site", 24, ["source"])
    with pytest.raises(ValueError, match="two groups"):
        model.report(np.zeros(24))
