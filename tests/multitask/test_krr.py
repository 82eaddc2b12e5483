import copy
from functools import partial

import numpy as np
import pytest
import torch
from gpytorch import kernels
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge

import torchmtl as tm
from tests import reference

RBF = partial(reference.rbf, lengthscale=0.8)
RELATIONS = {
    "independent": lambda: tm.Independent(3, 0.01),
    "central": lambda: tm.CentralOffset(3, 0.01, 0.1),
    "pairwise": lambda: tm.Pairwise(3, 0.01, 0.1),
    "temporal": lambda: tm.Temporal(3, 0.01, 0.1),
    "graph": lambda: tm.Graph([[0, 2, 1], [2, 0, 0], [1, 0, 0]], 0.01, 0.1),
    "fixed": lambda: tm.FixedRelation([[40, -20, 0], [-20, 40, 10], [0, 10, 9]]),
    "learned": lambda: tm.LearnedRelation(3, 2),
}
X, Y, TASK = reference.related_tasks(10, 3)
NEW, _, NEW_TASK = reference.related_tasks(4, 3, seed=1)


def make(relation="central", base=None, **options):
    relation = RELATIONS[relation]() if isinstance(relation, str) else relation
    model = tm.MultiTaskKRR(tm.MultiTaskKernel(base or tm.base_kernel("rbf", 0.8), relation), **options)
    return model, relation.task_matrix.detach().numpy()


def close(actual, wanted, tolerance=1e-8):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("relation", RELATIONS)
@pytest.mark.parametrize("loss", ["pooled", "per_task"])
def test_equals_the_reference(relation, loss):
    model, M = make(relation, loss=loss)
    weight = np.random.default_rng(0).uniform(0.5, 2, len(Y))
    noise = (weight.sum() if loss == "pooled" else np.bincount(TASK, weight)[TASK]) / weight
    model.fit(X, Y, TASK, sample_weight=weight)
    close(model.predict(NEW, NEW_TASK), reference.krr(RBF, M, X, Y, TASK, noise, NEW, NEW_TASK))
    close(model.posterior_.variance(NEW, NEW_TASK), reference.variance(RBF, M, X, TASK, noise, NEW, NEW_TASK))
    close(model.posterior_.log_evidence(), reference.log_evidence(RBF, M, X, Y, TASK, noise))


def test_independent_equals_scikit_learn_per_task():
    model = make("independent")[0].fit(X, Y, TASK)
    for t in range(3):
        peer = KernelRidge(alpha=len(Y) * 0.01, kernel="rbf", gamma=0.5 / 0.8**2).fit(X[t == TASK], Y[t == TASK])
        close(model.predict(NEW, t), peer.predict(NEW))


def test_sum_of_kernels_and_a_ridge_per_task():
    first, second = make()[0].kernel, tm.MultiTaskKernel(tm.base_kernel("linear"), tm.Independent(3, 2.0))
    ridge = np.array([0.1, 1.0, 5.0])
    M = first.relation.task_matrix.detach().numpy()

    def gram(a, s):
        return reference.gram(RBF, M, a, s, X, TASK) + reference.gram(reference.linear, np.eye(3) / 2, a, s, X, TASK)

    wanted = gram(NEW, NEW_TASK) @ np.linalg.solve(gram(X, TASK) + np.diag(ridge[TASK]), Y)
    close(tm.MultiTaskKRR(first + second, ridge).fit(X, Y, TASK).predict(NEW, NEW_TASK), wanted)


@pytest.mark.parametrize("rows", [800, 801])
def test_no_change_at_gpytorchs_iterative_threshold(rows):
    X, y, task = (part[:rows] for part in reference.related_tasks(300, 3))
    model, M = make(ridge=0.1)
    close(model.fit(X, y, task).predict(NEW, NEW_TASK), reference.krr(RBF, M, X, y, task, 0.1, NEW, NEW_TASK))


def test_leave_one_out_equals_refits():
    X, y, task = reference.related_tasks(4, 3)
    weight = np.linspace(0.5, 3, 12)
    model, M = make()
    wanted = reference.refit_residuals(RBF, M, X, y + 100, task, weight.sum() / weight)
    close(model.fit(X, y + 100, task, sample_weight=weight).leave_one_out(), wanted)


def test_repeated_rows_match_the_unmerged_reference():
    rng = np.random.default_rng(0)
    index = rng.permutation(np.r_[np.repeat(np.arange(10), 5), 10, 11])
    x, y, task, weight = X[index], Y[index] + rng.normal(size=52), TASK[index], rng.uniform(0.5, 2, 52)
    model, M = make(tm.FixedRelation(np.ones((3, 3))), ridge=0.3)
    posterior = model.fit(x, y, task, sample_weight=weight).posterior_
    close(model.predict(NEW, NEW_TASK), reference.krr(RBF, M, x, y, task, 0.3 / weight, NEW, NEW_TASK))
    close(posterior.log_evidence(), reference.log_evidence(RBF, M, x, y, task, 0.3 / weight))
    close(model.leave_one_out(), reference.refit_residuals(RBF, M, x, y, task, 0.3 / weight))
    system = reference.gram(RBF, M, x, task, x, task) + np.diag(0.3 / weight)
    close(posterior.leave_one_out().variance, 1 / np.diag(np.linalg.inv(system)))


def test_fifty_thousand_rows_of_binary_features():
    rng = np.random.default_rng(0)
    x, task = rng.integers(2, size=(50_000, 4)), rng.integers(3, size=50_000)
    model = make(ridge=1.0)[0].fit(x, x.sum(1) + task + rng.normal(size=50_000), task)
    close(model.predict(x[:50], task[:50]), x[:50].sum(1) + task[:50], 0.15)


def test_tiny_ridge_interpolates_without_jitter():
    x = np.linspace(0, 6, 10)[:, None]
    model = make(tm.Independent(1, 1.0), ridge=1e-8)[0].fit(x, np.sin(x[:, 0]), 0)
    close(model.predict(x, 0), np.sin(x[:, 0]), 1e-6)
    close(
        model.predict(x + 0.3, 0), (RBF(x + 0.3, x) @ np.linalg.solve(RBF(x, x) + 1e-8 * np.eye(10), np.sin(x)))[:, 0]
    )
    assert model.posterior_.posterior.jitter == 0


def test_jitter_is_reported():
    x = np.linspace(0, 1, 60)
    with pytest.warns(UserWarning, match="was added"):
        model = make(tm.Independent(1, 1.0), ridge=1e-30)[0].fit(x, x, 0)
    assert model.posterior_.posterior.jitter > 0
    close(model.predict(x, 0), x, 1e-4)


@pytest.mark.parametrize("name", ["rbf", "matern32"])
def test_a_prediction_ignores_its_batch_and_the_origin(name):
    x = np.random.default_rng(0).uniform(size=len(Y))
    model = make(base=tm.base_kernel(name, 0.3))[0].fit(x, Y, TASK)
    alone, wanted = model.predict([0.5], 0), model.predict(x, TASK)
    close(model.predict([0.5, 1e6], 0)[0], alone[0], 1e-10)
    close(model.fit(x + 1.7e9, Y, TASK).predict(x + 1.7e9, TASK), wanted, 1e-5)
    close(model.fit(torch.tensor(x).float(), Y, TASK).predict(torch.tensor(x).float(), TASK), wanted, 1e-5)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: kernels.ScaleKernel(kernels.RBFKernel(active_dims=[0])),
        lambda: kernels.ScaleKernel(kernels.LinearKernel(active_dims=[0])),
        lambda: kernels.RBFKernel(active_dims=[0]) + kernels.LinearKernel(active_dims=[0]),
        lambda: kernels.MaternKernel(active_dims=[0]) * kernels.LinearKernel(active_dims=[0]),
    ],
)
def test_active_dims_of_wrapped_kernels(wrap):
    model = make(base=wrap())[0]
    wanted = model.fit(X[:, :1], Y, TASK).predict(NEW[:, :1], NEW_TASK)
    close(model.fit(X, Y, TASK).predict(NEW, NEW_TASK), wanted)


def test_task_without_rows():
    model, M = make()
    seen = TASK < 2
    wanted = reference.krr(RBF, M, X[seen], Y[seen], TASK[seen], seen.sum(), NEW, np.full(len(NEW), 2))
    close(model.fit(X[seen], Y[seen], TASK[seen]).predict(NEW, 2), wanted)


def test_weights_and_missing_labels():
    model = make()[0]

    def predict(index=slice(None), y=Y, **options):
        return model.fit(X[index], y[index], TASK[index], **options).predict(NEW, NEW_TASK)

    close(predict(sample_weight=np.r_[2, np.ones(29)]), predict(np.r_[0, :30]))
    close(predict(sample_weight=np.r_[0, np.ones(29)]), predict(np.r_[1:30]))
    close(predict(np.r_[2:30]), predict(y=np.r_[np.nan, np.nan, Y[2:]]))
    assert model.missing_labels_ == 2


@pytest.mark.parametrize(
    "base",
    [
        lambda: tm.base_kernel("linear"),
        lambda: tm.base_kernel("matern52", 3.0) * kernels.PolynomialKernel(2),
        lambda: kernels.ScaleKernel(tm.base_kernel("rbf", 2.0)) + tm.base_kernel("matern32", 2.0),
    ],
)
def test_sparse_equals_dense(base):
    x = sparse.random(30, 40, density=0.2, format="csr", random_state=0)
    model = make(base=base())[0]
    wanted = model.fit(x.toarray(), Y, TASK).predict(x.toarray()[:5] / 2, 1)
    close(model.fit(x, Y, TASK).predict(x[:5] / 2, 1), wanted)


def test_gradcheck_in_data_parameters_and_queries():
    model = make("temporal")[0]
    x, y, new = (torch.tensor(part, requires_grad=True) for part in (X[:6], Y[:6], NEW[:3]))

    def outputs(x, y, new, *_):  # gradcheck perturbs the parameters in place
        posterior = model.condition(x, y, TASK[:6])
        at_new = posterior.mean(new, NEW_TASK[:3]), posterior.variance(new, NEW_TASK[:3])
        return *at_new, posterior.log_evidence(), posterior.leave_one_out().residual

    assert torch.autograd.gradcheck(outputs, (x, y, new, *model.parameters()))
    assert not model.is_fitted
    model.fit(x, y, TASK[:6])
    assert torch.autograd.gradcheck(lambda new: model(new, 0), (new,))


def test_state_is_never_stale():
    small, large = make()[0].fit(X[:9], Y[:9], TASK[:9]), make()[0].fit(X, Y, TASK)
    wanted = large.predict(NEW, NEW_TASK)
    outer = torch.nn.Sequential(small)
    outer.load_state_dict(torch.nn.Sequential(large).state_dict())
    assert torch.equal(small.predict(NEW, NEW_TASK), wanted)
    assert torch.equal(copy.deepcopy(large).float().predict(NEW, NEW_TASK), wanted)
    large.kernel.base_kernel.lengthscale = 5.0
    assert torch.equal(large.predict(NEW, NEW_TASK), wanted)
    with pytest.raises(ValueError, match="infinite"):
        large.fit(X, Y * np.inf, TASK)
    assert torch.equal(large.predict(NEW, NEW_TASK), wanted)
    assert not torch.equal(large.fit(X, Y, TASK).predict(NEW, NEW_TASK), wanted)


def test_later_edits_of_the_callers_data_do_not_reach_the_fit():
    x, y = torch.tensor(X), torch.tensor(Y)
    model = make()[0].fit(x, y, TASK)
    wanted = model.predict(NEW, 0), model.leave_one_out()
    x.zero_(), y.zero_()
    assert torch.equal(model.predict(NEW, 0), wanted[0])
    assert torch.equal(model.leave_one_out(), wanted[1])


def test_float32_on_request():
    prediction = make(dtype=torch.float32)[0].fit(X, Y, TASK).predict(NEW, NEW_TASK)
    assert prediction.dtype == torch.float32
    close(prediction, make()[0].fit(X, Y, TASK).predict(NEW, NEW_TASK), 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict(X, TASK), "not fitted"),
        (lambda m: m.fit(X, Y, np.where(TASK == 1, 1.9, TASK)), "whole numbers"),
        (lambda m: m.fit(X, Y, TASK + 1), "from 0 to 2"),
        (lambda m: m.fit(X, Y[:-1], TASK), "29"),
        (lambda m: m.fit(X * np.nan, Y, TASK), "missing"),
        (lambda m: m.fit(X, Y, TASK).predict(X[:, :1], TASK), "column|feature"),
        (lambda m: make(ridge=[1, 2]), "ridge"),
        (lambda m: make(ridge=1, loss="per_task"), "either"),
        (lambda m: make(solver="fast"), "Unknown solver"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(make()[0])
