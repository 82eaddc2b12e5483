import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement
from botorch.optim import optimize_acqf
from numpy.testing import assert_allclose

import torchmtl as tm
from tests.questions.sites import posterior, table
from torchmtl.botorch import as_model
from torchmtl.questions import design

OLD, POOL = table(40), table(40, 1).eval("z = 2 * z")


@pytest.fixture(scope="module")
def model():
    return tm.MultiTaskRegressor(unknown_task="shared").fit(OLD, "y", "site")


def test_each_row_is_the_best_given_the_ones_before(model):
    joint = model.asked(POOL).joint(torch.arange(40))
    covariance, noise = (
        joint.covariance().numpy(),
        (joint.distribution.std() ** 2 * (1 - joint.correlation.diag())).numpy(),
    )

    def left(rows):
        cross = covariance[rows]
        return np.trace(covariance - cross.T @ np.linalg.solve(cross[:, rows] + np.diag(noise[rows]), cross))

    wanted = []
    for _ in range(6):
        wanted.append(min(set(range(40)) - set(wanted), key=lambda row: left([*wanted, row])))
    assert model.suggest(POOL, count=6).tolist() == wanted
    assert sorted(model.suggest(POOL, count=40).tolist()) == list(range(40))


def test_a_batch_leaves_less_doubt_than_any_random_one(model):
    def doubt(rows):
        return np.trace(posterior(model, pd.concat([OLD, POOL.iloc[rows]]), POOL)[1])

    rng = np.random.default_rng(0)
    assert doubt(model.suggest(POOL, count=4).numpy()) < min(doubt(rng.choice(40, 4, False)) for _ in range(10))


def test_a_batch_goes_to_each_new_site_even_in_a_sampled_pool(model, monkeypatch):
    monkeypatch.setattr(design, "CONSIDERED", 60)
    pool = pd.concat([table(200, 1, "a"), table(100, 2, "ef")], ignore_index=True)
    assert set(pool["site"][model.suggest(pool, count=2).numpy()]) == {"e", "f"}


def test_bad_counts(model):
    for count, message in ((0, "at least 1"), (1.5, "whole number"), (41, "only 40")):
        with pytest.raises(ValueError, match=message):
            model.suggest(POOL, count=count)


@pytest.fixture(scope="module", params=["multitask", "skewed", "transfer", "cells"])
def surrogate(request):
    rng = np.random.default_rng(0)
    X, task = rng.uniform(0, 4, (46, 2)), np.repeat(["cheap", "costly"], [40, 6])
    y = np.sin(X[:, 0]) * np.cos(X[:, 1] - 2) + 0.2 * X[:, 0] * (task == "costly") + rng.normal(0, 0.05, 46)
    if request.param == "transfer":
        model = tm.TransferRegressor().fit(X[:40], y[:40], X[40:], y[40:])
        return model, as_model(model), (), y[40:].max()
    y = np.exp(y) if request.param == "skewed" else y
    model = tm.MultiTaskRegressor(solver="cells" if request.param == "cells" else "auto").fit(X, y, task)
    return model, as_model(model, "costly"), ("costly",), y[40:].max()


def test_botorch_sees_the_prediction_and_its_doubt(surrogate):
    model, seen, task, _ = surrogate
    X = 4 * torch.rand(100, 3, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    function, labels = seen.posterior(X), seen.posterior(X, observation_noise=True)
    assert_allclose(function.mean.flatten(), model.predict(X.flatten(0, 1), *task), atol=1e-8)
    assert_allclose(labels.variance.flatten().sqrt(), model.predict_std(X.flatten(0, 1), *task), rtol=1e-6)
    assert (function.variance < labels.variance).all()
    assert_allclose(function.covariance_matrix[97], seen.posterior(X[97]).covariance_matrix, atol=1e-8)
    assert torch.autograd.gradcheck(lambda x: seen.posterior(x).covariance_matrix, X[0].requires_grad_(), atol=1e-4)


def test_botorch_proposes_three_distinct_points(surrogate):
    _, seen, _, best = surrogate
    bounds, options = torch.tensor([[0.0, 0], [4, 4]], dtype=torch.float64), {"num_restarts": 2, "raw_samples": 32}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        points, _ = optimize_acqf(qLogExpectedImprovement(seen, best), bounds, q=3, options={"maxiter": 15}, **options)
        point, _ = optimize_acqf(LogExpectedImprovement(seen, best), bounds, q=1, options={"maxiter": 15}, **options)
    assert torch.pdist(points).min() > 0.01 and seen.posterior(point).mean > best - 0.1


def test_botorch_takes_the_numeric_features_of_a_frame(model):
    numbers = tm.MultiTaskRegressor().fit(
        OLD.drop(columns="kind").assign(id=range(40))[["id", "x", "z", "site", "y"]], "y", "site"
    )
    found = as_model(numbers, "b").posterior(torch.tensor(POOL[["x", "z"]].to_numpy())).mean[:, 0]
    assert_allclose(found, numbers.predict(POOL, "b"))
    for arguments, message in (((model, "a"), "numbers alone"), ((numbers,), "task"), ((numbers, "zz"), "not seen")):
        with pytest.raises(ValueError, match=message):
            as_model(*arguments)
