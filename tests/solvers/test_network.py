"""The learned prior mean of the large-data trend."""

import numpy as np
import pytest
import torch

import torchmtl as tm
from tests.solvers.large import oblique, rmse, small_cells, solver_of
from torchmtl.gp import network
from torchmtl.kernels.blend import ConstantKernel
from torchmtl.kernels.covariance import Covariance, Points, TaskMatrix, Term
from torchmtl.solvers import trend
from torchmtl.solvers.posterior import Problem

NEW = oblique(3000, seed=1)


@pytest.fixture(scope="module", autouse=True)
def small():
    with small_cells() as patch:
        patch.setattr(trend, "WHOLE_ROWS", 3000)
        yield


@pytest.fixture(scope="module")
def model(small):
    return tm.MultiTaskRegressor().fit(*oblique(3000))


def test_it_finds_oblique_directions_that_the_kernel_misses(model, monkeypatch):
    monkeypatch.setattr(network.Training, "of", lambda *_: None)
    assert rmse(model, *NEW) < 0.85 * rmse(tm.MultiTaskRegressor().fit(*oblique(3000)), *NEW)


def test_its_own_rows_do_not_flatter_the_error_bars(model):
    X, y, task = NEW
    lower, upper = model.predict_interval(X, task)
    assert 0.88 < np.mean((lower.numpy() <= y) & (y <= upper.numpy())) < 0.94
    solution = model.contents().solution
    estimated = (solution.left_out.residual.square().mean().sqrt() * solution.tuned.warp.scale[0]).item()
    assert 0.97 < estimated / rmse(model, *NEW) < 1.08


def test_it_is_dropped_where_it_adds_nothing_or_the_kernel_is_given():
    X, y, task = oblique(3000)
    plane = X.sum(1) + np.random.default_rng(2).normal(size=3000)
    assert solver_of(tm.MultiTaskRegressor().fit(X, plane, task)).prior is None
    assert solver_of(tm.MultiTaskRegressor("rbf").fit(X, y, task)).prior is None


def test_beyond_the_data_it_follows_its_plane():
    x = torch.rand(2000, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    y = 2 * x[:, 0] + 0.3 * (4 * torch.pi * x[:, 0]).cos()  # whole waves, which add no slope
    learned = _trained(_problem(4 * x - 2, y, torch.zeros(2000, dtype=torch.long), factor=torch.ones(1, 1)), 1)
    far = learned(Points(torch.tensor([[10.0], [30.0]], dtype=torch.float64), torch.zeros(2, dtype=torch.long)))
    assert far.diff().item() / 20 == pytest.approx(0.5, abs=0.05)


def test_tasks_that_share_nothing_learn_apart():
    x = torch.randn(4100, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    task = torch.tensor([0, 1, 2]).repeat_interleave(torch.tensor([2000, 100, 2000]))
    y, points = x[:, 0].sin(), Points(x, task)
    one, other = (
        _trained(_problem(x, labels, task, own=torch.ones(3)), 2)(points) for labels in (y, y.where(task < 2, -y))
    )
    assert torch.equal(one[task == 0], other[task == 0]) and not one[task == 1].any()
    assert (one - y)[task == 2].std() < 0.1 and (other + y)[task == 2].std() < 0.1


def test_a_small_task_with_its_own_level_gains_from_it(monkeypatch):
    X, y, task = oblique(3000, tasks=2)
    task[:15], y[:15] = 2, y[:15] - task[:15] + 2
    new = [column[NEW[2] == 2] for column in NEW]
    error = rmse(tm.MultiTaskRegressor().fit(X, y, task), *new)
    monkeypatch.setattr(network.Training, "of", lambda *_: None)
    assert error < 0.95 * rmse(tm.MultiTaskRegressor().fit(X, y, task), *new)


def test_gradients_saving_and_the_global_generator(model, tmp_path):
    X, _, task = NEW
    assert torch.autograd.gradcheck(lambda x: model(x, 1), (torch.tensor(X[:2] * [[1], [9]], requires_grad=True),))
    tm.save(model, tmp_path / "model.pt")
    assert torch.equal(tm.load(tmp_path / "model.pt").predict(X, task), model.predict(X, task))
    before, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.inference_mode(), torch.autocast("cpu"):  # as in a Trainer's validation step
        again = tm.MultiTaskRegressor().fit(*oblique(3000))
    assert torch.equal(again.predict(X, task), model.predict(X, task))
    assert torch.equal(torch.get_rng_state(), before) and torch.get_num_threads() == threads


def _problem(x, y, task, **matrix):
    covariance = Covariance((Term(ConstantKernel(), TaskMatrix(**matrix)),))
    return Problem(covariance, Points(x, task), y, torch.full_like(y, 0.01))


def _trained(problem, columns):
    return network.Training.of(problem, columns).until(1.0)


def test_its_gradient_by_hand_equals_autograd():
    X, y, task = map(torch.tensor, oblique(900, features=3))
    order = task.argsort(stable=True)
    training = network.Training.of(_problem(X[order], y[order], task[order], factor=torch.ones(3, 1)), 3)
    parts = [part.clone().requires_grad_() for part in training.parts]
    rows, hidden = training.draws[0], training.data[training.draws[0], :3]
    for depth, layer in enumerate(parts[:3]):
        hidden = (torch.nn.functional.silu(hidden) if depth else hidden) @ layer[:, :-1] + layer[:, -1:]
    table = (training.start + parts[3] * training.reach)[task[order][rows] + training.shift]
    fitted, (y, weight) = (hidden * table[..., :-1]).sum(-1) + table[..., -1], training.data[rows, -2:].unbind(-1)
    values = torch.cat([part.flatten() for part in parts])
    ((training.share * weight * (fitted - y) ** 2).sum() / 2 + training.decay @ values**2 / 2).backward()
    training.until(1 / network.STEPS)
    wanted = torch.cat([part.grad.flatten() for part in parts])
    np.testing.assert_allclose(training.first / (1 - 0.9), wanted, atol=1e-5 * wanted.abs().max())
