"""MultiTaskRegressor's interface, and properties that hold on any data."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from scipy import sparse
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchmtl as tm
from tests import reference
from torchmtl.gp.solution import Solution

X, Y, TASK = reference.related_tasks(20, 3)
NEW, NEW_Y, NEW_TASK = reference.related_tasks(30, 3, seed=1, noise=0)


def predict(X=X, y=Y, task=TASK, new=NEW, new_task=NEW_TASK, model=None, **options):
    return (model or tm.MultiTaskRegressor()).fit(X, y, task, **options).predict(new, new_task).numpy()


def close(actual, wanted, tolerance=1e-6):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance)


def error(prediction):
    return np.sqrt(np.mean((prediction - NEW_Y) ** 2))


@pytest.fixture(scope="module")
def model():
    return tm.MultiTaskRegressor().fit(X, Y, TASK)


@pytest.fixture(scope="module")
def wanted(model):
    return model.predict(NEW, NEW_TASK).numpy()


def test_learns_the_function(wanted):
    assert wanted.shape == (90,) and wanted.dtype == np.float64
    assert error(wanted) < 0.12


@pytest.mark.parametrize("seed", range(4))
def test_row_order_task_names_and_units_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    tasks, features = int(rng.integers(1, 6)), int(rng.integers(1, 5))
    x, y, task = reference.related_tasks(int(rng.integers(4, 25)), tasks, features, seed)
    new, new_task = x[:10] + 0.1, task[:10]
    wanted = predict(x, y, task, new, new_task)
    order, names = rng.permutation(len(y)), rng.permutation(["a", "b/c", "北京", "NA", "01"])
    close(predict(x[order], y[order], task[order], new, new_task), wanted)
    close(predict(x, y, names[task], new, names[new_task]), wanted)
    close(predict(x, y, 10 + 7 * task, new, 10 + 7 * new_task), wanted)
    scale, shift = 10 ** rng.uniform(-6, 6, features) * rng.choice([-1, 1], features), rng.normal(size=features)
    close(predict((x + shift) * scale, y, task, (new + shift) * scale, new_task), wanted)
    signed, positive = y - y.mean(), np.exp(y)
    for labels, unit in ((signed, -1e9), (signed, 1e-9), (positive, 1e-9), (positive, 1e9)):
        close(predict(x, labels * unit, task, new, new_task) / unit, predict(x, labels, task, new, new_task))
    close(
        predict(x, y + 5, task, new, new_task, tm.MultiTaskRegressor(warp=False)) - 5,
        predict(x, y - 5, task, new, new_task) + 5,
    )


def test_off_centre_and_float32_inputs(wanted):
    close(predict(X + 1.7e9, new=NEW + 1.7e9), wanted, 1e-5)
    close(predict(torch.tensor(X).float(), new=torch.tensor(NEW).float()), wanted, 1e-5)


def test_constant_and_duplicate_columns(wanted):
    close(predict(np.c_[X, np.full(len(X), 0.1)], new=np.c_[NEW, 1e3 * NEW[:, 0]]), wanted)
    assert error(predict(np.c_[X, X], new=np.c_[NEW, NEW])) < 1.2 * error(wanted)


def test_a_prediction_ignores_its_batch(model):
    close(model.predict([[0.5, 0.5], [1e6, 1e6]], 0)[0], model.predict([[0.5, 0.5]], 0)[0], 1e-10)


def test_weights_equal_dropping_and_repeating():
    ones, twice = np.ones(len(Y)), np.r_[:7, : len(Y)]
    close(predict(sample_weight=np.r_[0, ones[1:]]), predict(X[1:], Y[1:], TASK[1:]))
    close(predict(sample_weight=np.r_[2 * ones[:7], ones[7:]]), predict(X[twice], Y[twice], TASK[twice]))


def test_only_relative_weights_matter_and_copies_are_not_taken_for_no_noise(wanted):
    close(predict(sample_weight=np.full(len(Y), 1e-4)), wanted)
    close(predict(np.r_[X, X, X], np.r_[Y, Y, Y], np.r_[TASK, TASK, TASK]), wanted)


def test_missing_labels_are_left_out_and_counted():
    model = tm.MultiTaskRegressor()
    close(predict(y=np.r_[np.nan, np.nan, Y[2:]], model=model), predict(X[2:], Y[2:], TASK[2:]))
    assert model.missing_labels_ == 2


def test_wide_labels_with_holes():
    wide = pd.DataFrame(np.where(TASK[:, None] == np.arange(3), Y[:, None], np.nan), columns=["c", "a", "b"])
    model = tm.MultiTaskRegressor().fit(X, wide)
    assert model.tasks_ == ["c", "a", "b"] and model.missing_labels_ == 2 * len(Y)
    close(model.predict(NEW)[np.arange(len(NEW)), NEW_TASK], predict())


def test_one_task_needs_no_label():
    close(predict(task=None, new_task=None), predict(task="only", new_task="only"))


@pytest.mark.parametrize("noise", [0, 0.1])
def test_levels_come_back_near_the_data_and_far_from_it(noise):
    levels = np.array([1000.0, -5.0, 3.0])
    model = tm.MultiTaskRegressor().fit(X, levels[TASK] + noise * np.random.default_rng(0).normal(size=60), TASK)
    close(model.predict(X[:5]), np.tile(levels, (5, 1)), noise + 1e-4)
    close(model.predict([[30.0, -30.0]])[0], levels, 10 * noise + 1e-3)


@pytest.mark.parametrize(("rows", "tasks"), [(5, 8), (8, 5), (5, 5), (1, 4), (1, 1), (2, 1)])
def test_any_shape_is_finite_and_within_reach_of_the_labels(rows, tasks):
    x, y, task = reference.related_tasks(rows, tasks)
    assert np.abs(predict(x, y, task, x + 0.05, task) - y).max() <= np.ptp(y) + 1e-6


def test_constant_labels_and_constant_features():
    close(predict(y=np.full(len(Y), 7.0)), 7)
    close(predict(y=np.zeros(len(Y))), 0)
    close(predict(np.ones_like(X), Y + 10 * TASK), np.array([Y[t == TASK].mean() + 10 * t for t in NEW_TASK]), 0.1)


def test_leave_one_out_equals_refits_at_the_same_settings():
    x, y, task = reference.related_tasks(4, 3)
    solution = tm.MultiTaskRegressor().fit(x, y + 100, task, sample_weight=np.linspace(1, 3, 12)).contents().solution
    rows, labels = solution.rows, solution.posterior.problem.y
    for row, residual in enumerate(solution.left_out.residual):
        refit = Solution.of(solution.tuned, rows[torch.arange(12)[torch.arange(12) != row]], "dense")
        close(labels[row] - refit.posterior.mean(rows.points[row : row + 1])[0], residual, 1e-8)


def test_frames_with_categories_dates_and_gaps():
    rng = np.random.default_rng(0)
    day, kind, size = rng.integers(1000, size=400), rng.choice(["a", "b", "c"], 400), rng.normal(size=400)
    y = np.sin(2 * np.pi * day / 365.25) + 2 * (kind == "b") + size
    gap = rng.random(400) < 0.1
    frame = pd.DataFrame({"when": pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D"), "kind": kind})
    frame["size"], y = np.where(gap, np.nan, size), np.where(gap, y - size + 3, y)
    prediction = predict(frame[:300], y[:300] + 0.05 * rng.normal(size=300), day[:300] % 2, frame[300:], day[300:] % 2)
    assert np.sqrt(np.mean((prediction - y[300:]) ** 2)) < 0.1


def test_sparse_columns_are_never_made_dense(monkeypatch):
    rng = np.random.default_rng(0)
    columns = np.c_[rng.integers(20, size=(240, 3)), rng.integers(20, 100_395, size=(240, 2))]
    words = sparse.csr_array((np.ones(1200), columns.ravel(), np.arange(0, 1201, 5)), shape=(240, 100_395))
    y, task, to_array = words[:, :20] @ rng.normal(size=20), np.arange(240) % 3, sparse.csr_array.toarray

    def guarded(self, *arguments):
        assert max(self.shape) < 1000
        return to_array(self, *arguments)

    monkeypatch.setattr(sparse.csr_array, "toarray", guarded)
    assert np.std(predict(words[:200], y[:200], task[:200], words[200:], task[200:]) - y[200:]) < 0.25 * y.std()


def test_own_kernel_is_tuned_as_a_copy_and_sees_only_its_columns(wanted):
    kernel = kernels.ScaleKernel(kernels.RBFKernel(active_dims=[0]))
    before = copy.deepcopy(kernel.state_dict())
    model = tm.MultiTaskRegressor(kernel).fit(X, Y, TASK)
    close(model.predict(NEW * [1, 5], NEW_TASK), model.predict(NEW, NEW_TASK), 1e-12)
    assert error(model.predict(NEW, NEW_TASK).numpy()) < 0.35
    assert all(torch.equal(value, kernel.state_dict()[name]) for name, value in before.items())
    assert (
        error(predict(model=tm.MultiTaskRegressor("linear")))
        > 0.5
        > 0.2
        > error(predict(model=tm.MultiTaskRegressor("rbf")))
    )


def test_own_relation_sets_the_sharing():
    alone = tm.MultiTaskRegressor(relation=tm.Independent(3, 1.0)).fit(X, Y, TASK)
    close(alone.task_correlation_, np.eye(3))
    learned = tm.MultiTaskRegressor(relation=tm.CentralOffset(4, 1.0, 1.0)).fit(X, Y, TASK)
    assert learned.task_correlation_[0, 1] > 0.6  # from 0.2
    assert error(learned.predict(NEW, NEW_TASK).numpy()) < error(alone.predict(NEW, NEW_TASK).numpy())
    assert np.corrcoef(learned.predict(NEW, 3), np.sin(2 * NEW[:, 0]))[0, 1] > 0.9  # declared, but without rows


def test_unknown_task_is_an_error_or_the_shared_function():
    names = np.array(["Dongsi", "Huairou", "Wanliu"])
    with pytest.raises(ValueError, match="Dongsi"):
        predict(task=names[TASK], new_task="Dongsy")
    shared = predict(task=names[TASK], new_task="new", model=tm.MultiTaskRegressor(unknown_task="shared"))
    assert np.corrcoef(shared, np.sin(2 * NEW[:, 0]))[0, 1] > 0.95


def test_differentiable_in_the_features(model):
    assert torch.autograd.gradcheck(lambda x: model(x, 1), (torch.tensor(NEW[:4], requires_grad=True),))


def test_state_is_never_stale(model, wanted):
    other = tm.MultiTaskRegressor().fit(X[:9, :1], Y[:9], "z")
    other.load_state_dict(model.state_dict())
    assert np.array_equal(other.predict(NEW, NEW_TASK), wanted)
    assert np.array_equal(predict(model=other), wanted)
    assert np.array_equal(copy.deepcopy(model).predict(NEW, NEW_TASK), wanted)


def test_silent_unless_given_a_logger(tmp_path, monkeypatch, capfd, recwarn):
    monkeypatch.chdir(tmp_path)
    random = torch.get_rng_state()
    with torch.inference_mode():
        predict()
    assert capfd.readouterr() == ("", "") and not recwarn.list and not list(tmp_path.iterdir())
    assert torch.equal(random, torch.get_rng_state())
    predict(logger=tmp_path / "events")
    events = EventAccumulator(str(tmp_path / "events")).Reload().Scalars("tuning/objective")
    assert [event.step for event in events] == list(range(len(events))) and events[-1].value < events[0].value


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tm.MultiTaskRegressor().predict(X, TASK), "not fitted"),
        (lambda: predict(X * np.inf), "infinite"),
        (lambda: predict(y=Y * np.inf), "infinite"),
        (lambda: predict(y=Y[1:]), "59 values"),
        (lambda: predict(task=TASK[1:]), "59 task labels"),
        (lambda: predict(X[:0], Y[:0], TASK[:0]), "empty"),
        (lambda: predict(new=NEW[:, :1]), "1 columns"),
        (lambda: predict(model=tm.MultiTaskRegressor(relation=tm.Independent(2, 1))), "num_tasks=3"),
        (lambda: predict(model=tm.MultiTaskRegressor(kernels.RBFKernel(ard_num_dims=5))), "kernel cannot"),
        (lambda: tm.MultiTaskRegressor("cubic"), "Unknown kernel"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_kept_answer_follows_edits_of_the_rows_and_of_the_results(model):
    rows = torch.tensor(NEW)
    first, (lower, _) = model.predict(rows, 0), model.predict_interval(rows, 0)
    wanted = first.clone(), lower.clone()
    first.zero_(), lower.zero_()
    close(model.predict(rows, 0), wanted[0], 1e-14)
    close(model.predict_interval(rows, 0)[0], wanted[1], 1e-14)
    assert not torch.equal(model.predict(rows, 1), wanted[0])
    model.predict(rows, 0)
    moved = model.predict_interval(rows.add_(1), 0)[0]
    close(moved, copy.deepcopy(model).predict_interval(NEW + 1, 0)[0], 1e-12)
    assert model.predict(rows.requires_grad_(), 0).requires_grad


def test_counts_get_less_noise_where_they_are_large():
    rng = np.random.default_rng(0)
    size, task, x = np.exp(np.linspace(0, 7, 150)), np.arange(450) % 150, rng.normal(size=450)
    noise = tm.MultiTaskRegressor().fit(x, rng.poisson(size[task] * np.exp(x / 2)), task).noise_
    assert noise[:30].mean() > 3 * noise[-30:].mean()


def test_tasks_of_zeros_alone_do_not_raise_the_noise_of_the_others():
    rng = np.random.default_rng(0)
    task = np.arange(700) % 350
    y = rng.negative_binomial(1, 1 / (1 + np.exp(rng.normal(0.5, 1.2, 350)[task])))
    model = tm.MultiTaskRegressor().fit(x := rng.normal(size=700), y, task)
    assert model.contents().solution.tuned.model.values["noise.height"].item() < 1e-3
    assert model.predict(x, task).max() < y.max()
