"""Every exact solver against the NumPy reference."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from scipy import sparse

import torchmtl as tm
from tests import reference
from torchmtl.kernels.covariance import Covariance, Points, TaskMatrix, Term
from torchmtl.kernels.module import ModuleKernel
from torchmtl.solvers import blocks, kronecker
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.primal import PrimalPosterior

RBF = partial(reference.rbf, lengthscale=0.8)
CASES = ["blocks", "primal", "kronecker", "kronecker-spectral", "conjugate", "conjugate-grid"]


class Case:
    """A solver, with a kernel and data that it applies to."""

    def __init__(self, name):
        self.solver = name.partition("-")[0]
        self.shared_inputs = self.solver == "kronecker" or name == "conjugate-grid"
        self.kernel = reference.linear if name == "primal" else RBF
        self.tolerance = 1e-7 if self.solver == "conjugate" else 1e-8

    def data(self, rows=8, tasks=3):
        X, y, task = reference.related_tasks(rows, tasks)
        if self.shared_inputs:
            X[np.argsort(task)] = np.tile(X[:rows], (tasks, 1))
        return X, y, task

    def model(self, tasks=3, relation=None, base=None, **options):
        if self.solver == "blocks":
            relation = tm.FixedRelation(np.diag(np.arange(1.0, tasks + 1)))
        relation = relation or tm.Temporal(tasks, 0.5, 2.0)
        base = base or (tm.base_kernel("linear") if self.solver == "primal" else tm.base_kernel("rbf", 0.8))
        self.M = relation.task_matrix.detach().numpy()
        return tm.MultiTaskKRR(tm.MultiTaskKernel(base, relation), solver=self.solver, **options)

    def check(self, model, X, y, task, noise):
        new, _, at = reference.related_tasks(3, len(self.M), seed=1)
        new[1] = new[0]
        noise, posterior, given = np.broadcast_to(noise, len(y)), model.posterior_, (self.kernel, self.M, X)
        inverse = np.linalg.inv(reference.gram(*given, task, X, task) + np.diag(noise))
        assert model.solver_ == self.solver
        close(model.predict(new, at), reference.krr(*given, y, task, noise, new, at), self.tolerance)
        close(posterior.variance(new, at), reference.variance(*given, task, noise, new, at))
        close(posterior.log_evidence(), reference.log_evidence(*given, y, task, noise), self.tolerance)
        close(posterior.leave_one_out().residual, inverse @ y / np.diag(inverse), self.tolerance)
        close(posterior.leave_one_out().variance, 1 / np.diag(inverse))


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    monkeypatch.setattr(blocks, "_PACK", 10)
    if request.param == "kronecker-spectral":
        monkeypatch.setattr(kronecker, "_MOST_FACTORS", 0)
        monkeypatch.setattr(kronecker, "_EIGH_MATRICES", 0)
    return Case(request.param)


def close(actual, wanted, tolerance=1e-8):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("rows", "tasks"), [(5, 8), (8, 5), (5, 5), (1, 4), (7, 1), (1, 1), (400, 2), (267, 3)])
def test_every_shape(case, rows, tasks):
    data, ridge = case.data(rows, tasks), np.linspace(0.1, 0.5, tasks)
    case.check(case.model(tasks, ridge=ridge).fit(*data), *data, ridge[data[2]])


@pytest.mark.parametrize(
    "relation",
    [
        tm.Independent(3, 0.5),
        tm.CentralOffset(3, 0.5, 2.0),
        tm.LearnedRelation(3, 2),
        tm.FixedRelation(np.ones((3, 3))),
        tm.FixedRelation(np.zeros((3, 3))),
        tm.FixedRelation([[4, -2, 0], [-2, 4, 0], [0, 0, 0]]),
    ],
)
def test_every_relation(case, relation):
    data = case.data()
    case.check(case.model(relation=relation, ridge=0.2).fit(*data), *data, 0.2)


@pytest.mark.parametrize("unseen", [0, 1, 2])
def test_task_without_rows(case, unseen):
    data = case.data()
    data = [part[data[2] != unseen] for part in data]
    case.check(case.model().fit(*data), *data, 16)


def test_weights_and_repeated_rows(case):
    X, y, task = (np.concatenate([part] * 3) for part in case.data())
    y, weight = y + np.random.default_rng(0).normal(size=len(y)), np.exp(X[:, 0]) * (1 + task)
    case.check(case.model(ridge=0.3).fit(X, y, task, sample_weight=weight), X, y, task, 0.3 / weight)


def test_leave_one_out_equals_refits(case):
    X, y, task = case.data(4)
    model = case.model(ridge=0.3).fit(X, y + 100, task, sample_weight=1 + task)
    wanted = reference.refit_residuals(case.kernel, case.M, X, y + 100, task, 0.3 / (1 + task))
    close(model.leave_one_out(), wanted, case.tolerance * 10)


def test_labels_of_zero(case):
    X, y, task = case.data()
    case.check(case.model().fit(X, 0 * y, task), X, 0 * y, task, 24)


def test_tiny_ridge_interpolates(case):
    X, _, task = case.data()
    y = X[:, 0] * (1 + task)
    model = case.model(ridge=1e-8).fit(X, y, task)
    close(model.predict(X, task), y, 1e-5)
    close(model.predict(X + 0.1, task), reference.krr(case.kernel, case.M, X, y, task, 1e-8, X + 0.1, task), 1e-5)
    assert model.posterior_.posterior.jitter == 0


def test_a_prediction_ignores_its_batch_and_the_origin(case):
    X, y, task = case.data()
    model = case.model(ridge=0.1).fit(X, y, task)
    close(model.predict([[0.5, 0], [1e6, 0]], 0)[0], model.predict([[0.5, 0]], 0)[0], 1e-10)
    if case.solver != "primal":
        close(model.predict(X, task), model.fit(X + 1.7e9, y, task).predict(X + 1.7e9, task), 1e-5)


def test_many_queries(case):
    X, y, task = case.data(40)
    new, _, at = reference.related_tasks(10_000, 3, seed=1)
    model = case.model(ridge=0.1).fit(X, y, task)
    close(model.predict(new, at), reference.krr(case.kernel, case.M, X, y, task, 0.1, new, at), case.tolerance)
    wanted = reference.variance(case.kernel, case.M, X, task, 0.1, new[::100], at[::100])
    close(model.posterior_.variance(new, at)[::100], wanted)


def test_wrapped_kernels_ignore_other_columns(case):
    X, y, task = case.data()
    other = kernels.LinearKernel if case.solver == "primal" else kernels.RBFKernel
    base = kernels.ScaleKernel(other(active_dims=[1])) + kernels.ScaleKernel(kernels.LinearKernel(active_dims=[1]))
    model = case.model(base=base.double()).fit(X, y, task)
    close(model.predict(X * [5, 1], task), tm.MultiTaskKRR(model.kernel).fit(X, y, task).predict(X, task))


def test_sparse_input(case):
    X, y, task = case.data()
    if case.solver == "primal":
        with pytest.raises(ValueError, match="dense X"):
            case.model().fit(sparse.csr_array(X), y, task)
    else:
        case.check(case.model().fit(sparse.csr_array(X), y, task), X, y, task, 24)


def test_float32(case):
    X, y, task = case.data()
    prediction = case.model(ridge=0.5, dtype="float32").fit(X, y, task).predict(X, task)
    assert prediction.dtype == torch.float32
    close(prediction, reference.krr(case.kernel, case.M, X, y, task, 0.5, X, task), 1e-4)


def test_gradient_at_equal_queries(case):
    model = case.model().fit(*case.data())
    new = torch.tensor([[0.1, 0.2], [0.1, 0.2], [1.0, 0.0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: (model(x, [2, 0, 1]), model.posterior_.variance(x, [2, 0, 1])), (new,))


def test_a_restored_model_gives_the_same_bits(case, tmp_path):
    X, y, task = case.data(30)
    model = case.model(ridge=0.1).fit(X, y, task)
    tm.save(model, tmp_path / "model.pt")
    for twin in (tm.load(tmp_path / "model.pt"), copy.deepcopy(model)):
        assert twin.solver_ == case.solver
        assert torch.equal(twin.predict(X / 2), model.predict(X / 2))
        assert torch.equal(twin.posterior_.variance(X / 2), model.posterior_.variance(X / 2))
        assert torch.equal(twin.leave_one_out(), model.leave_one_out())


@pytest.mark.parametrize("solver", ["primal", "conjugate"])
def test_sum_of_kernels_on_shared_inputs(solver):
    X, y, task = Case("kronecker").data(20, 4)
    shared = tm.MultiTaskKernel(tm.base_kernel("linear", [1.0, 3.0]), tm.LearnedRelation(4, 2))
    kernel = shared + tm.MultiTaskKernel(tm.base_kernel("linear", 0.5), tm.Independent(4, 2.0))
    gram = kernel(torch.tensor(np.c_[X, task])).to_dense().detach().numpy()
    model = tm.MultiTaskKRR(kernel, 0.1, solver=solver).fit(X, y, task)
    assert model.solver_ == solver
    close(model.predict(X, task), gram @ np.linalg.solve(gram + 0.1 * np.eye(80), y), 1e-7)


def test_primal_with_mixed_features_and_unsorted_rows():
    X, y, task = reference.related_tasks(200, 4)

    class Nystrom:
        mixing = torch.tensor(np.linalg.inv(np.linalg.cholesky(RBF(X[:12], X[:12]))).T)

        def basis(self, x):
            return torch.tensor(RBF(x.numpy(), X[:12]))

        def features(self, x):
            return self.basis(x) @ self.mixing

    factor, own = np.random.default_rng(0).normal(size=(4, 2)), np.array([0, 0.5, 1, 2])
    mixed = Term(Nystrom(), TaskMatrix(factor=torch.tensor(factor), own=torch.tensor(own)))
    linear = Term(ModuleKernel(tm.base_kernel("linear").requires_grad_(False)), TaskMatrix(own=torch.tensor(own)))
    points, noise = Points(torch.tensor(X), torch.tensor(task)), torch.full((800,), 0.1, dtype=torch.float64)
    posterior = PrimalPosterior(Problem(Covariance((mixed, linear)), points, torch.tensor(y), noise))
    nystrom = RBF(X, X[:12]) @ np.linalg.solve(RBF(X[:12], X[:12]), RBF(X[:12], X))
    gram = nystrom * (factor @ factor.T + np.diag(own))[task][:, task] + X @ X.T * np.diag(own)[task][:, task]
    inverse = np.linalg.inv(gram + 0.1 * np.eye(800))
    close(posterior.fitted, gram @ inverse @ y)
    close(posterior.leave_one_out().residual, inverse @ y / np.diag(inverse))


@pytest.mark.parametrize("container", [np.asarray, torch.tensor, partial(pd.DataFrame, columns=["z", "a", "m"])])
@pytest.mark.parametrize("weight", [None, np.linspace(1, 2, 8), np.linspace(1, 2, 24).reshape(8, 3)])
def test_wide_labels_with_holes(container, weight):
    case, rng = Case("auto"), np.random.default_rng(0)
    X, Y = rng.normal(size=(8, 2)), rng.normal(size=(8, 3))
    Y[0], Y[3, 1] = np.nan, np.nan
    row, task = np.nonzero(~np.isnan(Y))
    model = case.model(ridge=0.2).fit(X, container(Y), sample_weight=weight)
    noise = 0.2 if weight is None else 0.2 / np.broadcast_to(weight.reshape(8, -1), Y.shape)[row, task]
    wanted = [reference.krr(RBF, case.M, X[row], Y[row, task], task, noise, X / 2, np.full(8, t)) for t in range(3)]
    close(model.predict(X / 2), np.column_stack(wanted))
    assert model.missing_labels_ == 4


@pytest.mark.parametrize(
    ("Y", "message"),
    [
        (np.ones(4), "Give task"),
        (np.ones((3, 4)), "3 rows but X has 4"),
        (np.ones((4, 2)), "2 columns but the kernel has 3"),
        (np.full((4, 3), np.inf), "infinite at row 0, column 0"),
        (np.full((4, 3), "a"), "real numbers"),
        (pd.DataFrame(np.ones((4, 3)), columns=[2, 0, 1]), "out of order"),
    ],
)
def test_bad_wide_labels(Y, message):
    with pytest.raises(ValueError, match=message):
        Case("auto").model().fit(np.eye(4), Y)
