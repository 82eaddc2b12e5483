import numpy as np
import pandas as pd
import pytest
import torch

import torchmtl as tm
from tests import reference
from tests.reference import related_tasks
from torchmtl.multitask import held_out
from torchmtl.validation import holdout
from torchmtl.validation.groups import group_ids


def rmse(values):
    return float(np.sqrt(np.mean(np.square(np.asarray(values)))))


def fit(*data):
    return tm.MultiTaskRegressor().fit(*data)


@pytest.mark.parametrize("held", ["rows", "groups", "folds"])
def test_the_krr_report_equals_refits(held, monkeypatch):
    X, y, task = related_tasks(8, 3)
    groups = None if held == "rows" else np.arange(24) % (3 if held == "folds" else 5)
    monkeypatch.setattr(holdout, "DENSE_ROWS", 0 if held == "folds" else 100)
    relation = tm.CentralOffset(3, 0.001, 0.01)
    report = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf"), relation)).fit(X, y, task).report(groups)
    M, ids = relation().detach().numpy(), np.arange(24) if groups is None else groups
    for column, matrix in {"estimated_rmse": M, "alone_rmse": np.diag(M.diagonal())}.items():
        rests = enumerate(ids[:, None] != ids)
        errors = y - [reference.krr(reference.rbf, matrix, X[k], y[k], task[k], 24, X, task)[i] for i, k in rests]
        assert report.to_frame()[column].tolist() == pytest.approx([rmse(errors[task == t]) for t in range(3)])
    np.testing.assert_allclose(report.correlations.matrix, M / M[0, 0])


@pytest.mark.parametrize("retune_rows", [0, 1000])
def test_related_tasks_are_helped_and_their_error_is_foreseen(retune_rows, monkeypatch):
    monkeypatch.setattr(held_out, "RETUNE_ROWS", retune_rows)
    model, (X, y, task) = fit(*related_tasks(20, 10, noise=0.3)), related_tasks(200, 10, seed=1, noise=0.3)
    report = model.report()
    assert report.verdict == "helped" and report.overall.empirical_rmse < report.overall.estimated_rmse
    assert report.overall.estimated_rmse == pytest.approx(rmse(y - model.predict(X, task).numpy()), rel=0.15)


def test_tuning_on_noise_does_not_pass_for_skill():
    rng = np.random.default_rng(0)
    draws = [(rng.normal(size=(45, 40)), rng.normal(size=45), np.arange(45) % 3) for _ in range(4)]
    reports = [fit(*draw).report() for draw in draws]
    assert np.mean([r.overall.estimated_rmse / draw[1].std() for r, draw in zip(reports, draws, strict=True)]) > 0.98
    assert sum(report.verdict == "helped" for report in reports) <= 1


def test_held_out_labels_do_not_reach_their_own_predictions():
    X, y, task = related_tasks(10, 2)
    before, after = (fit(X, labels, task).report().held_out.predicted for labels in (y, np.r_[y[0] + 0.3, y[1:]]))
    assert after[0] == pytest.approx(before[0].item()) and not torch.allclose(after, before)


def test_holding_out_clusters_shows_what_leave_one_out_hides():
    rng, visit = np.random.default_rng(0), np.arange(120) // 4
    X = pd.DataFrame({"dose": rng.normal(size=30)[visit] + 1e-3 * rng.normal(size=120), "batch": visit})
    y = np.r_[np.nan, (rng.normal(size=30)[visit] + 0.05 * rng.normal(size=120))[1:]]
    model = fit(X, y, visit % 2)
    by_visit = model.report([f"visit {number}" for number in visit])
    assert model.report().overall.estimated_rmse < 0.3 and by_visit.overall.estimated_rmse > 0.8
    assert "there are 30" in by_visit.method and "no label: 1." in str(by_visit)
    assert model.report("batch").overall.estimated_rmse > 0.8
    for groups, message in [([1, 2], "120 rows"), ([1] * 120, "two groups"), ("week", "no column 'week'")]:
        with pytest.raises(ValueError, match=message):
            model.report(groups)


def test_a_wide_y_is_held_out_by_whole_rows():
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(40, 2)), rng.normal(size=(40, 1)) + 0.05 * rng.normal(size=(40, 3))
    for model in (fit(X, Y), fit(X.repeat(3, 0), Y.ravel(), np.arange(120) % 3)):
        assert model.report().overall.estimated_rmse > 0.9 * Y.std()


def test_times_are_cut_into_stretches_and_labels_are_not():
    days = pd.date_range("2020-01-01", periods=50).repeat(4)
    for times in (days, days.to_numpy(), list(days.strftime("%Y-%m-%d")), np.arange(200), torch.linspace(0, 1, 200)):
        assert group_ids(times, 200).tolist() == (np.arange(200) // 20).tolist()
    for labels in (np.arange(200) // 4, [f"p{row // 4}" for row in range(200)]):
        assert len(group_ids(labels, 200).unique()) == 50
    with pytest.raises(ValueError, match="missing at row 1"):
        group_ids(["a", None], 2)


@pytest.mark.parametrize(("rows", "tasks", "size"), [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 30, 1), (4, 2, 0)])
def test_tiny_tasks_and_constant_labels_get_a_report(rows, tasks, size):
    X, y, task = related_tasks(rows, tasks)
    model = fit(X, size * y, task)
    assert {line.verdict for line in model.report().tasks} == {"no clear difference"}
    assert all(end.isfinite().all() for end in model.predict_interval(X, task))
