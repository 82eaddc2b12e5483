"""The large-data path, run small by lowering its thresholds."""

import numpy as np
import pytest
import torch
from scipy import sparse

import torchmtl as tm
from tests import reference
from tests.solvers.large import small_cells
from torchmtl.kernels import covariance
from torchmtl.solvers import local
from torchmtl.solvers.partition import Partition
from torchmtl.solvers.posterior import Problem


@pytest.fixture(scope="module", autouse=True)
def small():
    with small_cells():
        yield


def rows(count, seed=0, noise=0.2, tasks=3):
    X, y, task = reference.related_tasks(count // tasks, tasks, seed=seed, noise=noise)
    return X, y + 0.4 * np.sin(5 * X[:, 0] + 4 * X[:, 1]), task


NEW, TRUTH, NEW_TASK = rows(600, seed=1, noise=0)


def error(model):
    return np.sqrt(np.mean((model.predict(NEW, NEW_TASK).numpy() - TRUTH) ** 2))


@pytest.fixture(scope="module")
def model(small):
    return tm.MultiTaskRegressor().fit(*rows(2400))


def test_error_falls_across_the_change_of_solver(model):
    fewer = [tm.MultiTaskRegressor().fit(*rows(count)) for count in (300, 600, 1200)]
    assert [m.solver_ for m in [*fewer, model]] == ["dense", "dense", "cells", "cells"]
    errors = [error(m) for m in [*fewer, model]]
    assert errors == sorted(errors, reverse=True) and errors[-1] < 0.1  # half the noise


def test_continuous_across_borders_and_differentiable(model):
    line = np.c_[np.linspace(-2, 2, 8001), np.linspace(-1, 1.5, 8001)]
    assert model.predict(line, 0).diff().abs().max() < 0.005
    assert torch.autograd.gradcheck(lambda x: model(x, 1), (torch.tensor(NEW[:3], requires_grad=True),))


def test_a_prediction_ignores_its_batch(model, monkeypatch):
    whole = model.predict(NEW, NEW_TASK)
    monkeypatch.setattr(local, "_QUERIES", 470)
    monkeypatch.setattr(covariance, "BLOCK_ENTRIES", 1)
    np.testing.assert_allclose(model.predict(NEW, NEW_TASK), whole, atol=1e-10)
    np.testing.assert_allclose(model.predict(np.r_[NEW[:1], [[1e6, 1e6]]], NEW_TASK[:2])[0], whole[0], atol=1e-10)


def test_batched_cells_equal_single_ones(model, monkeypatch):
    wanted = model.predict_interval(NEW, NEW_TASK)
    monkeypatch.setitem(local.BATCH_ENTRIES, "cpu", 0)
    single = tm.MultiTaskRegressor().fit(*rows(2400))
    np.testing.assert_allclose(torch.stack(single.predict_interval(NEW, NEW_TASK)), torch.stack(wanted), atol=1e-8)


def test_intervals_report_and_saving(model, tmp_path):
    X, y, task = rows(1500, seed=2)
    lower, upper = model.predict_interval(X, task)
    assert 0.87 < np.mean((lower.numpy() <= y) & (y <= upper.numpy())) < 0.93
    report = model.report()
    assert "approximate" in str(report)
    assert report.to_frame().filter(like="estimated").iloc[:, 0].between(0.18, 0.25).all()
    tm.save(model, tmp_path / "model.pt")
    loaded = tm.load(tmp_path / "model.pt")
    assert torch.equal(loaded.predict(X, task), model.predict(X, task))
    np.testing.assert_allclose(loaded.predict_interval(X, task)[0], lower, atol=1e-10)


def test_noise_free_labels_of_a_very_smooth_function():
    def exact(count, seed):
        X, task = np.random.default_rng(seed).normal(size=(count, 3)), np.arange(count) % 3
        return X, np.sin(X[:, 0]) + 0.35 * X[:, 1] ** 2 + 0.5 * X[:, 0] * X[:, 2] + task * (1 + 0.1 * X[:, 1]), task

    model, (X, y, task) = tm.MultiTaskRegressor().fit(*exact(3000, 0)), exact(600, 1)
    lower, upper = model.predict_interval(X, task)
    assert np.median(np.abs(model.predict(X, task).numpy() - y)) < 1e-3
    assert 0.8 < np.mean((lower.numpy() <= y) & (y <= upper.numpy())) < 0.97


def test_sentinels_are_found():
    X, y, task = rows(1200)
    model = tm.MultiTaskRegressor().fit(X, np.where(np.isin(np.arange(1200), [3, 900]), -9999, y), task)
    assert model.outliers_.tolist() == [3, 900] and error(model) < 0.12


def test_tasks_outside_the_tuning_sample_may_be_reversed():
    X, y, task = reference.related_tasks(20, 120, noise=0.2)
    new, truth, new_task = reference.related_tasks(10, 120, seed=1, noise=0)
    sign = np.where(np.arange(120) % 2, 1, -1)
    prediction = tm.MultiTaskRegressor().fit(X, y * sign[task], task).predict(new, new_task).numpy()
    assert np.sqrt(np.mean((prediction - truth * sign[new_task]) ** 2)) < 0.15


@pytest.mark.parametrize("count", [3, 9, 90, 120])
def test_asked_for_on_few_rows(count):
    X, y, task = rows(count)
    model, exact = (tm.MultiTaskRegressor(solver=solver).fit(X, y, task) for solver in ("cells", "dense"))
    assert error(model) < 1.25 * error(exact) and model.predict_std(NEW, NEW_TASK).isfinite().all()


def test_sparse_rows():
    X, y, task = rows(900)
    model = tm.MultiTaskRegressor(solver="cells").fit(sparse.csr_array(X), y, task)
    lower, upper = model.predict_interval(sparse.csr_array(NEW), NEW_TASK)
    assert ((lower + upper) / 2 - torch.tensor(TRUTH)).square().mean().sqrt() < 0.2


def test_krr_is_exact_unless_asked():
    X, y, task = rows(1200)
    kernel = tm.MultiTaskKernel(tm.base_kernel("rbf", 0.5), tm.CentralOffset(3, 0.3, 10.0))
    exact, approximate = (tm.MultiTaskKRR(kernel, 0.04, solver=solver).fit(X, y, task) for solver in ("auto", "cells"))
    assert exact.solver_ != "cells" and approximate.solver_ == "cells"
    assert error(approximate) < 1.25 * error(exact)
    assert approximate.posterior_.log_evidence().item() == pytest.approx(
        exact.posterior_.log_evidence().item(), abs=300
    )


def test_cells_that_do_not_factorise_get_jitter():
    X, _, task = map(torch.tensor, rows(900))
    kernel = tm.MultiTaskKernel(tm.base_kernel("rbf", 3.0), tm.CentralOffset(3, 0.3, 10.0)).double()
    points, y = covariance.Points(X, task), X[:, 0].sin()
    fits = local.LocalFits(Problem(covariance.Covariance.of(kernel), points, y, 1e-20 + 0 * y), Partition.of(X, 150))
    with pytest.warns(UserWarning, match="ridge is too small"), torch.no_grad():
        np.testing.assert_allclose(fits.mean(points, fits.solve()[0], None), y, atol=0.01)
        assert fits.jitter > 0 and fits.variance(points, None).max() < 1e-3


def test_partition_cuts_at_the_median_of_the_leading_direction():
    z = np.random.default_rng(0).normal(size=(241, 3)) @ [[3, 2, 0], [0, 1, 0], [0, 0, 0.5]]
    position = z @ np.linalg.svd(z - z.mean(0))[2][0]
    partition = Partition.of(torch.tensor(z), 61)
    halves = set(position.argsort()[:120]), set((-position).argsort()[:120])
    assert set(partition.order[:120].tolist()) in halves
    assert partition.band[-1].item() == pytest.approx(0.25 * position.std(ddof=1))


@pytest.mark.parametrize("z", [torch.randn(1001, 3, generator=torch.Generator().manual_seed(0)), torch.ones(1001, 3)])
def test_partition_is_balanced_even_for_tied_rows_and_its_weights_sum_to_one(z):
    partition = Partition.of(z, 100)
    assert sorted(partition.order.tolist()) == list(range(1001))
    assert len(partition.sizes) == 11 and max(partition.sizes) - min(partition.sizes) <= 2
    cell, query, weight = partition.shares(z)
    np.testing.assert_allclose(torch.zeros(1001).index_add(0, query, weight), 1, atol=1e-6)
    own = torch.arange(11).repeat_interleave(torch.tensor(partition.sizes))[partition.order.argsort()]
    assert (cell == own[query]).sum() == 1001
