import numpy as np
import pytest
import torch

import torchmtl as tm
from tests import reference
from tests.questions.sites import table

OLD, TEST = table(60), table(150, 1, "abe")


def root(residual, weight=None):
    return np.sqrt(np.average(np.asarray(residual) ** 2, weights=weight))


def test_errors_and_coverage_are_those_of_the_rows_given():
    model, weight = tm.MultiTaskRegressor(unknown_task="shared").fit(OLD, "y", "site"), 1.0 + np.arange(150) % 4
    report, residual = model.evaluate(TEST, "y", sample_weight=weight), TEST["y"] - model.predict(TEST).numpy()
    assert [(line.task, line.rows) for line in report.tasks] == [("a", 50), ("b", 50), ("e", 50)]
    assert report.overall.estimated_rmse == pytest.approx(root(residual, weight)) and report.overall.rows == 150
    assert report.tasks[1].estimated_rmse == pytest.approx(root(residual[1::3], weight[1::3]))
    assert report.tasks[0].empirical_rmse == pytest.approx(model.report().tasks[0].empirical_rmse)
    assert report.uses[0].coverage == pytest.approx(
        TEST["y"].between(*(e.numpy() for e in model.predict_interval(TEST))).mean()
    )
    assert report.verdict == report.tasks[2].verdict == "helped" and "estimated" not in str(report).lower()
    assert report.pictures() and report.to_json()


def test_an_unknown_task_follows_the_models_setting():
    with pytest.raises(ValueError, match="'e' was not seen"):
        tm.MultiTaskRegressor().fit(OLD, "y", "site").evaluate(TEST, "y")


def test_a_target_is_compared_with_its_labels_alone():
    test = table(100, 2, "e")
    model = tm.TransferRegressor().fit(OLD, "y", table(6, 1, "e"), "y", "site")
    line = model.evaluate(test.assign(y=test["y"].mask(test.index < 10)), "y", name="e").overall
    assert line.estimated_rmse == pytest.approx(root((test["y"] - model.predict(test).numpy())[10:]))
    assert (line.rows, line.verdict) == (90, "helped")


@pytest.mark.parametrize("transfer", [False, True])
def test_it_runs_in_a_trainers_validation_step(transfer):
    model = tm.TransferRegressor().fit(OLD, "y", OLD, "y") if transfer else tm.MultiTaskRegressor().fit(OLD, "y")
    with torch.inference_mode():
        assert model.evaluate(TEST, "y").overall.rows == 150


def head():
    return tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf", 1.0), tm.CentralOffset(3, 1.0, 1.0)), ridge=0.1)


def test_krr_against_its_formula():
    (X, y, task), (new, labels, at), model = (
        reference.related_tasks(10, 3),
        reference.related_tasks(20, 3, seed=1),
        head(),
    )
    M, line = (
        model.kernel.relation.task_matrix.detach().numpy(),
        model.fit(X, y, task).evaluate(new, labels, at).overall,
    )
    for found, matrix in ((line.estimated_rmse, M), (line.alone_rmse, np.diag(np.diag(M)))):
        assert found == pytest.approx(
            root(labels - reference.krr(reference.rbf, matrix, X, y, task, np.full(30, 0.1), new, at))
        )
    wide = model.evaluate(new, model.predict(new) + 2, groups=np.arange(60) % 5).overall
    assert wide.estimated_rmse == pytest.approx(2) and wide.rows == 180


def test_no_error_is_estimated_from_rows_that_trained_the_features():
    (X, y, task), (new, labels, at) = reference.related_tasks(10, 3), reference.related_tasks(10, 3, seed=1)
    network, model = torch.nn.Linear(2, 2).double(), head()
    features = network(torch.tensor(X))
    assert model.fit(features.detach(), y, task).report().assessed
    model.condition(features[:12], y[:12], task[:12])
    for report in (
        model.fit(features.detach(), y, task).report(),
        tm.MultiTaskRegressor().fit(features, y, task).report(),
        tm.TransferRegressor().fit(X, y, features, y).report(),
    ):
        assert np.isnan(report.overall.estimated_rmse) and report.verdict == "not assessed"
        assert "estimated" not in str(report).lower() and "evaluate" in str(report)
    assert model.evaluate(new, labels, at).assessed and model.fit(new, labels, at).report().assessed
