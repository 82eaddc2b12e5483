import subprocess
import sys

import numpy as np
import pytest
import torch

import torchmtl as tm
from tests.reference import related_tasks
from torchmtl.validation.calibration import Calibration


def covered(model, X, y, task, coverage=0.9):
    lower, upper = (end.numpy() for end in model.predict_interval(X, task, coverage))
    return (lower <= y) & (y <= upper)


@pytest.fixture(scope="module")
def model():
    return tm.MultiTaskRegressor().fit(*related_tasks(30, 3))


def test_each_task_is_covered_at_its_own_scale_under_heavy_tails():
    def draw(rows, seed):
        X, y, task = related_tasks(rows, 3, seed=seed, noise=0)
        return X, (y + 0.2 * np.random.default_rng(seed).standard_t(4, len(y))) * 30.0**task, task

    fitted, (X, y, task) = tm.MultiTaskRegressor().fit(*draw(150, 0)), draw(1500, 1)
    assert covered(fitted, X, y, task, 0.5).mean() == pytest.approx(0.5, abs=0.06)
    inside = covered(fitted, X, y, task)
    assert inside.mean() == pytest.approx(0.9, abs=0.035)
    assert [inside[task == t].mean() for t in range(3)] == pytest.approx([0.9] * 3, abs=0.06)


@pytest.mark.parametrize(("rows", "tasks", "features"), [(5, 1, 1), (12, 3, 12)])
def test_tuning_on_few_labels_does_not_narrow_the_intervals(rows, tasks, features):
    test = related_tasks(200, tasks, features, seed=99, noise=0.3)
    fits = [tm.MultiTaskRegressor().fit(*related_tasks(rows, tasks, features, seed, 0.3)) for seed in range(12)]
    assert 0.82 < np.mean([covered(fitted, *test) for fitted in fits]) < 0.98


def test_error_bars_match_the_errors_and_grow_away_from_the_data(model):
    X, y, task = related_tasks(500, 3, seed=1)
    scores = (torch.tensor(y) - model.predict(X, task)) / model.predict_std(X, task)
    assert 0.7 < scores.std() < 1.3  # 90 labels tell the scale to about 10%
    lower, upper = model.predict_interval([[0, 0], [9, 9]])
    assert lower.shape == (2, 3) and (upper - lower)[1].min() > 3 * (upper - lower)[0].max()
    assert (((lower + upper) / 2 - model.predict([[0, 0], [9, 9]])).abs() < 0.05 * (upper - lower)).all()


def test_copies_of_rows_count_as_weight_and_do_not_narrow_the_intervals(model):
    X, y, task = related_tasks(30, 3)
    twice = tm.MultiTaskRegressor().fit(np.r_[X, X], np.r_[y, y], np.r_[task, task])
    torch.testing.assert_close(twice.predict_std(X, task), model.predict_std(X, task), rtol=0.1, atol=0)


def test_a_gross_error_does_not_blow_up_the_error_bars(model):
    X, y, task = related_tasks(30, 3)
    spoilt = tm.MultiTaskRegressor().fit(X, np.r_[500, y[1:]], task)
    assert spoilt.predict_std(X, task).mean() < 1.5 * model.predict_std(X, task).mean()
    assert "set aside as gross errors: 1." in str(spoilt.report())


def test_a_refit_is_calibrated_afresh():
    X, y, task = related_tasks(10, 2)
    fitted = tm.MultiTaskRegressor().fit(X, y, task)
    before = fitted.predict_std(X, task)
    torch.testing.assert_close(fitted.fit(X, 100 * y, task).predict_std(X, task), 100 * before, rtol=1e-4, atol=0)


def test_a_users_kernel_and_relation_are_calibrated_under_inference_mode():
    fitted = tm.MultiTaskRegressor("rbf", tm.CentralOffset(3)).fit(*related_tasks(25, 3))
    with torch.inference_mode():
        assert 0.8 < covered(fitted, *related_tasks(300, 3, seed=1)).mean() < 0.98


def test_a_loaded_model_gives_the_same_bits_without_lightning(model, tmp_path):
    tm.save(model, tmp_path / "model.pt")
    script = f"""
import sys, torch, torchmtl
torch.set_num_threads({torch.get_num_threads()})
print([end.tolist() for end in torchmtl.load("model.pt").predict_interval([[0.5, 1]])])
assert not {{"lightning", "matplotlib", "tensorboard"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == str([end.tolist() for end in model.predict_interval([[0.5, 1]])])


def test_stability_is_in_the_labels_units_and_under_its_bound(model):
    table, solution = model.stability(), model.contents().solution
    residual = (solution.left_out.residual * solution.tuned.warp.scale[0]).numpy()
    X, y, task = related_tasks(30, 3)
    own_row = residual**2 - (y - model.predict(X, task).numpy()) ** 2
    assert table.measured.own_task.tolist() == pytest.approx([own_row[task == t].max() for t in range(3)], rel=0.2)
    assert (table.measured.any_task <= table.bound.any_task).all()
    assert len(str(table).splitlines()) == 4 and model.bounds().overall.vacuous


def test_heavy_tails_in_a_few_tasks_do_not_narrow_the_others_intervals():
    generator = torch.Generator().manual_seed(0)
    scores, task = torch.randn(20_000, generator=generator, dtype=torch.float64), torch.arange(20_000) % 10
    scores[:200:10] *= 60
    found = Calibration.of(scores, task, 10, 0.0)
    upper = found.quantiles(torch.tensor([0.95]).double(), torch.arange(1, 10), torch.ones(9).double())[:, 0]
    assert (upper * found.spread[1:]).mean().item() == pytest.approx(1.645, rel=0.07)
