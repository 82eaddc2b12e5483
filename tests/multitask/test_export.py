"""The tuned model, taken out of the regressor."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels

import torchmtl as tm
from examples import tuned_kernel
from tests import reference

X, Y, TASK = reference.related_tasks(20, 3)
NEW = X[::4] + 0.1, TASK[::4]
GAPPY = pd.DataFrame({"x": X[:, 0], "skewed": np.exp(3 * X[:, 1]), "kind": list("abcd") * 15}).mask(np.eye(60, 3) > 0)


def latent_mean(model, X, y, task, new, new_task):
    """In NumPy, from the exported parts alone."""
    x, query, kernel = model.transform(X, task), model.transform(new, new_task), model.kernel_
    gram, cross = (kernel(rows, x).to_dense().detach().numpy() for rows in (x, query))
    mean, noise, ids = model.prior_mean_.numpy(), model.noise_at(X, task).numpy(), x[:, -1].long()
    gaps = model.warp_labels(y, task).numpy() - mean[ids]
    return mean[query[:, -1].long()] + cross @ np.linalg.solve(gram + np.diag(noise), gaps)


@pytest.mark.parametrize(
    ("options", "features", "y", "task"),
    [
        ({}, X, Y, TASK),
        ({}, X, Y * 100.0**TASK, TASK),
        ({}, X, Y * (1 - 2 * (TASK == 1)), TASK),
        ({}, X, Y, 0 * TASK),
        ({}, GAPPY, Y, TASK),
        ({}, np.ones_like(X), Y + TASK, TASK),
        ({"kernel": kernels.RQKernel(ard_num_dims=2)}, X, Y, TASK),
        ({"relation": tm.Temporal(3)}, X, Y, TASK),
    ],
)
def test_the_parts_give_the_models_own_mean(options, features, y, task):
    model = tm.MultiTaskRegressor(**options).fit(features, y, task)
    new = features[::4] if features is GAPPY else features[::4] + 0.1
    found = latent_mean(model, features, y, task, new, task[::4])
    np.testing.assert_allclose(found, model.predict(new, task[::4]), rtol=1e-8, atol=1e-6)
    assert all(isinstance(term, tm.MultiTaskKernel) for term in model.kernel_.kernels)


def test_warped_labels_and_the_terms_in_time(tmp_path):
    frame, y = pd.DataFrame({"x": X[:, 0], "day": pd.date_range("2024-01-01", periods=60, freq="9D")}), np.exp(2 * Y)
    model, new = tm.MultiTaskRegressor().fit(frame, y, TASK), frame.assign(day=frame.day - pd.Timedelta(days=100))
    assert model.time_ == "day" and model.warp_ < 0.3
    fitted = model.contents()
    wanted = fitted.solution.tuned.warp.inverse(
        fitted.predictive(fitted.read(new), fitted.rows.task).centre, fitted.rows.task
    )
    np.testing.assert_allclose(
        model.unwarp_labels(latent_mean(model, frame, y, TASK, new, TASK), TASK), wanted, rtol=1e-6
    )
    x = model.transform(frame, TASK)
    torch.testing.assert_close(model.kernel_(x, diag=True), model.kernel_(x).to_dense().diagonal())
    tm.save(krr := tm.MultiTaskKRR(model.kernel_, ridge=0.1).fit(x[:, :-1], Y, TASK), tmp_path / "m.pt")
    assert torch.equal(tm.load(tmp_path / "m.pt").predict(x[:, :-1]), krr.predict(x[:, :-1]))


def test_a_stock_gpytorch_model_agrees():
    assert tuned_kernel.largest_difference() < 1e-6


def test_an_unknown_task_has_the_last_id():
    model = tm.MultiTaskRegressor(unknown_task="shared").fit(X, Y, TASK)
    assert model.transform(X[:1], "new")[0, -1] == 3
    np.testing.assert_allclose(latent_mean(model, X, Y, TASK, NEW[0], "new"), model.predict(NEW[0], "new"), atol=1e-6)


def test_the_kernel_is_a_copy_that_trains_and_saves(tmp_path):
    model = tm.MultiTaskRegressor().fit(X, Y, TASK)
    before, kernel, x = model.predict(*NEW), model.kernel_, model.transform(X, TASK)
    kernel(x).to_dense().sum().backward()
    assert all(parameter.grad is not None for parameter in kernel.parameters())
    torch.optim.SGD(kernel.parameters(), 1e-3).step()
    assert torch.equal(model.predict(*NEW), before)
    tm.save(krr := tm.MultiTaskKRR(kernel, ridge=0.1).fit(x[:, :-1], Y, TASK), tmp_path / "m.pt")
    assert torch.equal(tm.load(tmp_path / "m.pt").predict(x[:, :-1]), krr.predict(x[:, :-1]))


def test_the_tuned_relation_is_the_one_that_was_used(tmp_path):
    model = tm.MultiTaskRegressor(relation=tm.CentralOffset(3)).fit(X, Y, TASK)
    assert model.relation.lambda_p.item() == pytest.approx(1e-3) and tm.MultiTaskRegressor().fit(X, Y).relation_ is None
    matrix = model.relation_.task_matrix.detach()
    torch.testing.assert_close(matrix / matrix[0, 0], model.task_correlation_)
    tm.save(model, tmp_path / "m.pt")
    assert tm.load(tmp_path / "m.pt").relation_.lambda_p == model.relation_.lambda_p != model.relation.lambda_p


def test_sparse_features_are_refused():
    model = tm.MultiTaskRegressor().fit(torch.tensor(X).to_sparse(), Y, TASK)
    for ask in (lambda: model.kernel_, lambda: model.transform(X, TASK)):
        with pytest.raises(ValueError, match="Fit it on dense columns"):
            ask()
