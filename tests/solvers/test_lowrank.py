"""The trend of large data, against dense formulas."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import torchmtl as tm
from torchmtl.kernels.blend import BlendKernel, ConstantKernel
from torchmtl.kernels.covariance import Covariance, Points, TaskMatrix, Term
from torchmtl.kernels.inputs import SparseRows, as_inputs
from torchmtl.solvers import basis, lowrank
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.ragged import spaced
from torchmtl.solvers.trend import Trend

SIZES = [1, 2, 2, 3, 5, 5, 9, 0, 14, 30]  # and one more task without rows


def problem(seed, *, words=False, share=True):
    """Rows in tasks of `SIZES`, and queries of every task."""
    rng, tasks = np.random.default_rng(seed), len(SIZES) + 1

    def drawn(*shape):
        return torch.tensor(rng.uniform(0.5, 1.5, shape))

    def points(task):
        block = sparse.csr_array(sparse.random(len(task), 6, density=0.3, random_state=rng)) if words else None
        return Points(as_inputs(torch.tensor(rng.normal(size=(len(task), 2))), block), task)

    def blend():
        return BlendKernel(drawn(2 + words), drawn(2 + words), drawn(1), drawn(1), drawn(1))

    terms = [Term(blend(), TaskMatrix(factor=drawn(tasks, 2) - 0.7))] * share
    level = TaskMatrix(factor=drawn(tasks, 1) if share else None, own=drawn(tasks))
    covariance = Covariance((*terms, Term(blend(), TaskMatrix(own=drawn(tasks) / 3)), Term(ConstantKernel(), level)))
    rows = points(torch.arange(len(SIZES)).repeat_interleave(torch.tensor(SIZES)))
    queries = points(torch.tensor(rng.integers(tasks, size=90)))
    return Problem(covariance, rows, torch.tensor(rng.normal(size=len(rows))), drawn(len(rows)) / 5), queries


def fitted(given):
    trend = Trend.planned(given, torch.arange(len(given)))
    residual = trend.solve(given.y)
    return trend, residual, trend.left_out()


@pytest.mark.parametrize("kept", [2**25, 0])
@pytest.mark.parametrize("run_rows", [2048, 12])
@pytest.mark.parametrize("options", [{}, {"words": True}, {"share": False}])
def test_with_every_row_as_a_landmark_it_is_exact(monkeypatch, kept, run_rows, options):
    monkeypatch.setattr(lowrank, "KEPT_NUMBERS", kept)
    monkeypatch.setitem(basis._RUN_ROWS, "cpu", run_rows)
    monkeypatch.setattr(basis, "_RESOLVED", 1e-9)
    given, queries = problem(0, **options)
    (trend, residual, (growth, variance, _)), dense = fitted(given), DensePosterior(given)
    np.testing.assert_allclose(residual, dense.residuals(), atol=1e-6)
    np.testing.assert_allclose(residual * growth, dense.leave_one_out().residual, atol=1e-5)
    np.testing.assert_allclose(variance + given.noise, dense.leave_one_out().variance, atol=1e-5)
    if not options.get("words"):  # with them, the features at a query are not those of the rows' span alone
        np.testing.assert_allclose(trend.mean(queries), dense.mean(queries), atol=1e-5)
        np.testing.assert_allclose(trend.variance(queries), dense.variance(queries), atol=1e-5)
    misfit = (residual.square() / given.noise + (2 * np.pi * given.noise).log()).sum() / 2
    assert -misfit - trend.state["charge"] == pytest.approx(dense.log_evidence().item(), abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_at_a_low_rank_it_is_the_process_of_its_features(monkeypatch, seed):
    monkeypatch.setattr(basis, "LANDMARKS", 12)
    monkeypatch.setattr(basis, "ANCHORS", 6)
    given, queries = problem(seed)
    trend, *_ = fitted(given)
    anchors = given.points[trend.state["basis"]["anchors"]]
    own = Covariance(tuple(Term(k, TaskMatrix(own=m.own)) for k, m in given.covariance.terms if m.own is not None))

    def gram(a, b):
        within = own.cross(a, anchors) @ torch.linalg.solve(own.cross(anchors, anchors), own.cross(anchors, b))
        return trend.basis.shared(a) @ trend.basis.shared(b).T + within

    noise = trend.equations.at_rows()[1]
    missed = given.covariance.diagonal(given.points) - gram(given.points, given.points).diagonal()
    assert (noise >= given.noise + missed - 1e-8).all() and missed.min() > -1e-8 and missed.max() > 0.1
    weights = torch.linalg.solve(gram(given.points, given.points) + torch.diag(noise), gram(given.points, queries))
    np.testing.assert_allclose(trend.mean(queries), given.y @ weights, atol=1e-6)
    explained = (weights * gram(given.points, queries)).sum(0)
    found = torch.add(*trend.equations.spread(queries))
    np.testing.assert_allclose(found, given.covariance.diagonal(queries) - explained, atol=1e-6)


def test_batches_of_sparse_rows_meet_only_within_a_member():
    block = sparse.csr_array(sparse.random(20, 7, density=0.3, random_state=0))
    rows, plain = SparseRows(torch.zeros(20, 0).double(), block), torch.tensor(block.toarray())
    a, b = torch.arange(12).view(3, 4), torch.arange(5, 20).flip(0).view(3, 5)
    np.testing.assert_allclose(rows[a].inner(rows[b]), plain[a] @ plain[b].mT, atol=1e-14)
    np.testing.assert_allclose(rows[b].squared_norms(), plain[b].square().sum(-1), atol=1e-14)


def test_spaced_rows_number_the_most_allowed():
    task = torch.arange(len(SIZES)).repeat_interleave(torch.tensor(SIZES))
    assert task[spaced(task, 4)].bincount().tolist() == [min(size, 4) for size in SIZES]


def test_thousands_of_tasks_of_three_rows_are_as_good_as_exact():
    rng = np.random.default_rng(0)
    task, X, level = np.arange(4400) % 1100, rng.normal(size=(4400, 2)), rng.normal(size=1100)
    y = np.sin(X[:, 0]) + level[task] * (1 + X[:, 1] / 3) + rng.normal(0, 0.3, 4400)
    models = [tm.MultiTaskRegressor(solver=s).fit(X[:3300], y[:3300], task[:3300]) for s in ("auto", "dense")]
    found, exact = (np.std(model.predict(X[3300:], task[3300:]).numpy() - y[3300:]) for model in models)
    lower, upper = (end.numpy() for end in models[0].predict_interval(X[3300:], task[3300:]))
    assert models[0].solver_ == "cells" and found < 1.01 * exact
    assert 0.86 < np.mean((lower < y[3300:]) & (y[3300:] < upper)) < 0.94


def test_a_category_with_more_levels_than_landmarks_is_learned():
    rng = np.random.default_rng(0)
    level, x, effect = rng.integers(600, size=7000), rng.normal(size=7000), rng.normal(size=600)
    frame, y = pd.DataFrame({"x": x, "shop": [f"s{at}" for at in level]}), np.sin(x) + effect[level]
    model = tm.MultiTaskRegressor().fit(frame[:6000], y[:6000] + rng.normal(0, 0.3, 6000), np.arange(6000) % 3)
    assert model.solver_ == "cells"
    assert np.std(model.predict(frame[6000:], 0).numpy() - y[6000:]) < 0.15  # a mean of ten labels is off by 0.1


@pytest.mark.parametrize(("frequency", "solver"), [(1, "cells"), (12, "dense")])
def test_a_middling_size_is_exact_only_where_the_trend_would_miss_much(frequency, solver):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1700, 2))
    y = np.sin(frequency * X).sum(1) + rng.normal(0, 0.2, 1700)
    assert tm.MultiTaskRegressor().fit(X, y, np.arange(1700) % 2).solver_ == solver


def test_a_task_that_tuning_never_saw_gets_its_level_where_loadings_carry_the_levels():
    rng = np.random.default_rng(0)
    size, task = np.linspace(1, 30, 13), np.r_[np.arange(7200) % 12, 12, 12]
    x = rng.uniform(-3, 3, len(task))
    y = size[task] * (5 + np.sin(x)) + rng.normal(0, 0.1, len(task))
    model = tm.MultiTaskRegressor(warp=False).fit(x, y, task)
    np.testing.assert_allclose(model.predict(x[-2:], 12), y[-2:], rtol=0.05)
