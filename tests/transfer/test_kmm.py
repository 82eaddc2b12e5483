"""Kernel mean matching against SciPy's solvers and against the conditions for an optimum."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import linprog, nnls
from scipy.spatial.distance import cdist

import torchmtl as tm
from torchmtl.rows import Rows
from torchmtl.transfer.baselines import KMM, OptDA
from torchmtl.transfer.domains import Domains
from torchmtl.transfer.papers import kmm

pytestmark = pytest.mark.filterwarnings("error:The weights may miss")


def draw(rows, features, shift=0.15, target_rows=100):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, features)), rng.normal(size=(target_rows, features)) + shift


def rbf(a, b, width):
    return np.exp(-cdist(a, b, "sqeuclidean") / (2 * width**2))


def matched(source, target, width, weight):
    rows = Rows.of_one_task(torch.tensor(source), torch.tensor(source[:, 0]), torch.tensor(weight))
    data = Domains({}, rows[:0], torch.tensor(target), rows)
    return kmm.mean_matching_weights(tm.base_kernel("rbf", width), rows, data).numpy()


def assert_optimal(beta, source, target, width, weight):
    """The objective is convex, so it lies within what its tangent can gain on the feasible set."""
    share, slack = weight / weight.sum(), max(1 - weight.sum() ** -0.5, 0)
    found, ones = share * beta, np.ones_like(share)
    assert beta.min() >= 0 and beta.max() <= 1000 and abs(found.sum() - 1) <= slack + 1e-9
    slope = rbf(source, source, width) @ found - rbf(source, target, width).mean(1)
    best = linprog(1e6 * slope, [ones, -ones], [1 + slack, slack - 1], bounds=np.c_[0 * share, 1000 * share])
    assert slope @ (found - best.x) < 1e-6


def test_a_small_problem_agrees_with_non_negative_least_squares():
    source, target = draw(60, 5, 0.5)
    root = np.linalg.cholesky(rbf(source, source, 1.0))
    wanted, _ = nnls(root.T, np.linalg.solve(root, 60 * rbf(source, target, 1.0).mean(1)))
    assert wanted.min() == 0 and 0.2 < wanted.mean() < 1.8
    assert_allclose(matched(source, target, 1.0, np.ones(60)), wanted, atol=1e-4)


def test_a_thousand_rows_meet_the_kkt_conditions():
    (source, target), width = draw(1000, 100), 50**0.5
    model = KMM(kernel=tm.base_kernel("rbf", width), ridge=1.0).fit(source, source[:, 0], target)
    beta = model.weights_.numpy()
    slope = rbf(source, source, width) @ beta / 1000 - rbf(source, target, width).mean(1)
    assert beta.min() >= 0 and beta.max() < 999 and abs(beta.mean() - 1) < 0.9  # only β ≥ 0 binds
    assert slope.min() > -1e-7 and np.abs(slope * beta).max() < 1e-6


@pytest.mark.parametrize(
    ("rows", "features", "shift", "width"),
    [(1, 2, 1, 1), (2, 1, 0, 1), (1500, 1, 1, 1), (900, 2, 0.5, 2), (300, 5, 0.5, 0.1), (300, 3, 30, 1)],
)
def test_other_shapes(rows, features, shift, width):
    problem = *draw(rows, features, shift), width, np.ones(rows)
    assert_optimal(matched(*problem), *problem)


@pytest.mark.parametrize("width", [1.0, 30.0])
@pytest.mark.parametrize(
    "weight",
    [np.linspace(0.1, 3, 200), np.logspace(-8, 8, 200), np.full(200, 1e-3), np.r_[1e6, np.ones(199)]],
    ids=["mild", "spread", "below one in all", "one heavy"],
)
def test_weighted_rows(weight, width):
    problem = *draw(200, 3, target_rows=1), width, weight
    assert_optimal(matched(*problem), *problem)


def test_the_largest_weight_binds():
    source, weight = np.array([[0.0], [5.0]]), np.array([1e4, 1.0])
    assert matched(source, source[1:], 1.0, weight)[1] == pytest.approx(1000)


def test_copies_share_the_weight_of_one_row():
    (source, target), copies = draw(40, 3, 0.5), np.arange(40) % 3 + 1
    apart = matched(source.repeat(copies, 0), target, 1.0, np.ones(copies.sum()))
    assert_allclose(apart, matched(source, target, 1.0, copies.astype(float)).repeat(copies), atol=1e-3)


def test_a_source_that_matches_already_keeps_even_weights():
    source, _ = draw(500, 1)
    assert_allclose(matched(source, source, 1.0, np.ones(500)), 1, atol=1e-3)


def test_beyond_the_limit_only_a_low_rank_is_accepted(monkeypatch):
    monkeypatch.setattr(kmm, "LARGEST_GRAM", 200)
    problem = *draw(400, 1), 1.0, np.ones(400)
    assert_optimal(matched(*problem), *problem)
    with pytest.raises(ValueError, match="at most 200 distinct source rows, but there are 400"):
        matched(*draw(400, 10), 1.0, np.ones(400))


@pytest.mark.parametrize("unlabelled", range(2, 12))
def test_optda_mixes_sources_that_are_equally_smooth(unlabelled):
    (source, target), names = draw(30, 1), np.arange(30) % 3
    model = OptDA(ridge=1.0).fit(source, names**2 / 7, target[:5], target[:5, 0], names, target[-unlabelled:])
    weights = list(model.source_weights_.values())
    assert min(weights) >= 0 and sum(weights) == pytest.approx(1)


def test_a_problem_on_which_corrected_steps_alone_cycle():
    source, weight = np.array([[0.9], [-1.3], [-0.7]]), np.array([1.0, 100.0, 100.0])
    assert_optimal(matched(source, source, 1.0, weight), source, source, 1.0, weight)
