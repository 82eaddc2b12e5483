import numpy as np
import pytest
import torch

import torchmtl as tm
from tests import reference
from torchmtl import risk


def refit_changes(kernel, M, X, y, task, noise):
    """Entry (i, j): the change in row j's loss when row i is removed and the ridge is held."""
    loss = (y - reference.krr(kernel, M, X, y, task, noise, X, task)) ** 2
    keeps = ~np.eye(len(y), dtype=bool)
    return np.abs([(y - reference.krr(kernel, M, X[k], y[k], task[k], noise[k], X, task)) ** 2 - loss for k in keeps])


@pytest.mark.parametrize("loss", ["pooled", "per_task"])
@pytest.mark.parametrize("seed", range(25))
def test_measured_stability_equals_refits_and_obeys_the_safe_bound(seed, loss):
    rng = np.random.default_rng(seed)
    tasks = int(rng.integers(1, 5))
    counts = rng.integers(1 + (tasks == 1), 9, tasks)
    task = rng.permutation(np.repeat(np.arange(tasks), counts))
    X, y = rng.uniform(-1, 1, (len(task), 2)).round(seed % 3), rng.uniform(-1, 1, len(task))
    factor = rng.standard_normal((tasks, tasks)) * 10 ** rng.uniform(-1, 1.5, (tasks, 1))
    M = factor @ factor.T
    model = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf"), tm.FixedRelation(M)), loss=loss).fit(X, y, task)
    table = model.stability(label_bound=1)

    noise = counts[task] if loss == "per_task" else np.full(len(y), len(y))
    changes = refit_changes(reference.rbf, M, X, y, task, noise)
    own = [changes[np.ix_(task == t, task == t)].max() for t in range(tasks)]
    np.testing.assert_allclose(table.measured.own_task, own, rtol=1e-7)
    np.testing.assert_allclose(table.measured.any_task, [changes[task == t].max() for t in range(tasks)], rtol=1e-7)

    formula = risk.uniform_stability(M, counts, label_bound=1, loss=loss)
    for measured, bound, expected in zip(table.measured, table.bound, formula, strict=True):
        torch.testing.assert_close(bound, expected)
        assert (measured <= bound).all()


def test_the_printed_constant_fails_where_the_safe_one_holds():
    X, y = np.r_[np.full(1999, 0.1), 1.0], np.r_[np.ones(1999), -1.0]
    model = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("linear"), tm.Independent(1, 0.01))).fit(X, y, 0)
    table = model.stability()
    assert table.measured.overall == pytest.approx(1.73, abs=0.01)
    assert table.bound.overall == pytest.approx(3.6)
    assert model.bounds(safe=False).stability.overall == pytest.approx(0.4)


def test_scales_convert_each_task_to_its_own_units():
    X, y, task = reference.related_tasks(6, 3)
    relation, scale = tm.CentralOffset(3, 0.01, 0.1), np.array([1.0, 30.0, 0.2])
    model = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf"), relation)).fit(X, y, task)
    problem = model.posterior_.posterior.problem
    measured = risk.measured_stability(problem, torch.tensor(scale))
    changes = refit_changes(reference.rbf, relation().detach().numpy(), X, y, task, np.full(18, 18)) * scale[task] ** 2
    np.testing.assert_allclose(measured.any_task, [changes[task == t].max() for t in range(3)])
    assert (measured.any_task <= risk.bounds.problem_bounds(problem, torch.tensor(scale)).stability.any_task).all()


def test_too_many_rows_are_refused_before_solving():
    model = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf"), tm.Independent(1)))
    model.fit(np.arange(13_000) % 2, np.ones(13_000), 0)
    with pytest.raises(ValueError, match="up to 12,000 rows, not 13,000"):
        model.stability()
    assert model.bounds().overall.value > 0
