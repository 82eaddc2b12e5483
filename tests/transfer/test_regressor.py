"""TransferRegressor: what it learns, what it takes as a source, and what must not matter."""

import copy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import torchmtl as tm
from tests.transfer.problems import draw, mse, problem, stretched, wave
from torchmtl.transfer.baselines import TargetOnly

Xs, ys, Xt, yt, X, y = problem(source=80, labels=10, features=2)


def fit(*rows, **options):
    return tm.TransferRegressor().fit(*rows, **options)


def answers(model, X):
    return torch.stack([model.predict(X), model.predict_std(X)]).numpy()


@pytest.fixture(scope="module")
def fitted():
    return fit(Xs, ys, Xt, yt)


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


@pytest.mark.parametrize(
    ("target", "ratio"),
    [
        (stretched, 0.25),
        (lambda X: 50 - 3 * wave(X), 0.1),
        (lambda X: np.exp(wave(X)), 0.4),
        (lambda X: X[:, 1] - 0.5 * X[:, 0], 1.1),
    ],
    ids=["stretched", "reversed", "warped", "unrelated"],
)
def test_against_the_target_alone(model, target, ratio):
    errors = []
    for seed in range(8):
        *_, Xt, yt, X, y = problem(seed, labels=10, features=2, target=target)
        errors.append([mse(model.fit_target(Xt, yt), X, y), mse(TargetOnly().fit(Xs, ys, Xt, yt), X, y)])
    ours, alone = np.mean(errors, 0)
    assert ours < ratio * alone


def test_one_related_source_among_four():
    rng = np.random.default_rng(0)
    functions = {
        "related": wave,
        "noise": lambda X: 0 * X[:, 0],
        "reversed": lambda X: -wave(X),
        "other": lambda X: X[:, 1],
    }
    parts = [draw(function, 60, rng, 2, 1.0 if name == "noise" else 0.1) for name, function in functions.items()]
    every = fit(*map(np.concatenate, zip(*parts, strict=True)), Xt, yt, np.repeat(list(functions), 60))
    best, errors = fit(*parts[0], Xt, yt), []
    for seed in range(8):
        *_, X_t, y_t, X, y = problem(seed, labels=20, features=2)
        errors.append([mse(model.fit_target(X_t, y_t), X, y) ** 0.5 for model in (every, best)])
    assert np.divide(*np.mean(errors, 0)) < 1.1
    weights = every.source_weights_
    assert set(weights) == set(functions) and weights["noise"] + weights["other"] < 0.1 < weights["related"]


def test_a_sum_of_two_sources_and_many_small_ones():
    def both(X):
        return np.stack([wave(X), wave(X[:, ::-1])], 1)

    *_, Xt, yt, X, y = problem(labels=10, features=2, target=lambda X: both(X) @ [2, -1])
    assert mse(tm.TransferRegressor(both).fit_target(Xt, yt), X, y) < 0.05
    Xs, ys, Xt, yt, X, y = problem(source=90, labels=8, target=lambda X: wave(X) + 1)
    assert mse(fit(Xs, ys + np.arange(90) % 15, Xt, yt, np.arange(90) % 15), X, y) < 0.05


@pytest.mark.parametrize("labels", [60, 300])
def test_many_labels_learn_their_own_features(model, labels, tmp_path):
    *_, Xt, yt, X, y = problem(labels=labels, features=2, target=lambda X: wave(X) + np.sin(4 * X[:, 1]))
    assert mse(model.fit_target(Xt, yt), X, y) < 0.01 + 2.5 / labels
    tm.save(model, tmp_path / "model")
    assert np.array_equal(answers(tm.load(tmp_path / "model"), X), answers(model, X))
    report = model.report(groups=np.arange(labels) % 4 if labels < 100 else None)
    assert 0.08 < report.overall.estimated_rmse < (0.5 if labels < 100 else 0.25)  # three quarters of 60 labels are few


def test_noise_free_labels_are_interpolated(model):
    Xt = np.c_[np.linspace(0, 4, 25), np.full(25, 2.0)]
    between = (Xt[1:] + Xt[:-1]) / 2
    assert mse(model.fit_target(Xt, np.sin(2 * Xt[:, 0])), between, np.sin(2 * between[:, 0])) < 1e-4


def test_inputs_beyond_the_source():
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(1, 5, (rows, 1)) for rows in (25, 100)]
    (Xt, yt), (X, y) = ((X, wave(X) + 1 + 0.1 * rng.standard_normal(len(X))) for X in inputs)
    assert mse(fit(*draw(wave, 80, rng), Xt, yt), X, y) < 0.03


@pytest.mark.parametrize("seed", range(2))
def test_order_names_units_and_constant_columns_do_not_matter(seed):
    Xs, ys, Xt, yt, X, _ = problem(seed, source=50, features=2)
    names, rng = np.tile(["a", "b"], 25), np.random.default_rng(seed)
    expected, (s, t) = answers(fit(Xs, ys, Xt, yt, names), X), (rng.permutation(len(y)) for y in (ys, yt))

    def moved(X):
        return np.c_[X * [1e-3, 50] + [0, 1.7e9], np.full(len(X), 7.0)]

    other = fit(moved(Xs)[s], 1000 * ys[s] + 3, moved(Xt)[t], 1000 * yt[t] + 3, np.where(names == "a", 9, 2)[s])
    assert_allclose((answers(other, moved(X)) - [[3], [0]]) / 1000, expected, atol=1e-4)


def test_duplicate_columns_and_more_features_than_rows(fitted):
    assert mse(fit(Xs[:, [0, 1, 0]], ys, Xt[:, [0, 1, 0]], yt), X[:, [0, 1, 0]], y) < 1.5 * mse(fitted, X, y)
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((90, 3))
    wide, labels = hidden @ rng.standard_normal((3, 120)), hidden[:, 0] + 0.05 * rng.standard_normal(90)
    assert mse(fit(wide[:30], labels[:30], wide[30:35], labels[30:35] + 2), wide[35:], labels[35:] + 2) < 0.02


def test_weights_and_missing_labels(model):
    weighted = answers(model.fit_target(Xt, yt, sample_weight=np.r_[0, 2, np.ones(8)]), X)
    index = np.r_[1, 1:10, 0]
    assert_allclose(answers(model.fit_target(Xt[index], np.r_[yt[index[:-1]], np.nan]), X), weighted, atol=1e-8)
    assert model.missing_labels_ == 1
    assert np.abs(answers(model.fit_target(Xt[1:], yt[1:]), X) - weighted).max() > 1e-3
    assert np.abs(answers(model.fit_target(Xt[index[:-1]], yt[index[:-1]], X * [1, 9]), X) - weighted).max() > 1e-4


def test_one_label_constant_labels_and_other_units(model):
    assert mse(model.fit_target(Xt[:1], wave(Xt[:1]) + 0.3), X, wave(X) + 0.3) < 0.2
    assert model.predict_std(X).min() > 0.05 and model.report().verdict == "not assessed"
    assert abs(model.fit_target(Xt[:1], [-500.0]).predict(X).mean() + 500) < 5
    assert_allclose(model.fit_target(Xt, np.full(10, -5.0)).predict(np.r_[X, [[99, 99]]]), -5, atol=1e-6)
    assert mse(fit(Xs, 1e4 * ys + 1e6, Xt, yt), X, y) < 2 * mse(model.fit_target(Xt, yt), X, y)
    assert_allclose(fit(Xs, 0 * ys, Xt, 0 * yt).predict(X), 0, atol=1e-9)
    assert mse(fit(Xs[:1], ys[:1], Xt, Xt[:, 1]), X, X[:, 1]) < 0.01


def test_a_gross_label_is_set_aside_unless_the_source_explains_it(model):
    clean = mse(model.fit_target(Xt[1:], yt[1:]), X, y)
    assert mse(model.fit_target(Xt, np.r_[-999, yt[1:]]), X, y) < 1.5 * clean
    assert model.outliers_.tolist() == [0] and "gross" in str(model.report())
    steep = np.r_[Xt[:9] / 40, [[4, 0]]]
    assert not len(tm.TransferRegressor(lambda X: X[:, 0]).fit_target(steep, 3 * steep[:, 0]).outliers_)


def test_a_new_target_equals_a_fresh_fit(model, fitted):
    expected = answers(fitted, X)
    assert np.array_equal(answers(model.fit_target(X, y).fit_target(Xt, yt), X), expected)
    source = tm.MultiTaskRegressor().fit(Xs, ys)
    given = tm.TransferRegressor(source).fit_target(Xt, yt)
    source.fit(Xt, -yt)
    assert_allclose(answers(given, X), expected, atol=1e-8)
    model.fit_target(X[:3], y[:3]).load_state_dict(fitted.state_dict())
    assert np.array_equal(answers(model, X), expected)


class Network(nn.Module):
    def __init__(self, rates):
        super().__init__()
        self.rates, self.dropout = nn.Parameter(torch.tensor(rates)), nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout((x[:, :1] * self.rates).sin()).sum(1, keepdim=True)


def test_a_module_or_a_function_as_the_source(tmp_path):
    network = Network([2.0, 3.0])
    model = tm.TransferRegressor(network).fit_target(Xt, yt)
    assert network.training and mse(model, X, y) < 0.06
    assert_allclose(tm.TransferRegressor(wave).fit_target(Xt, yt).predict(X), model.predict(X), atol=1e-4)
    tm.save(model, tmp_path / "model")
    with pytest.raises(ValueError, match="source_model"):
        tm.load(tmp_path / "model")
    loaded = tm.load(tmp_path / "model", parts={"source_model": Network([0.0, 0.0])})
    assert torch.equal(loaded.predict(X), model.predict(X))
    with pytest.raises(ValueError, match="finite numbers of shape"):
        tm.TransferRegressor(lambda X: np.zeros(3)).fit_target(Xt, yt)


def test_frames_with_categories_text_and_holes():
    def frame(X):
        words = [f"the level here was {'high' if value > 2 else 'low'} on day {at}" for at, value in enumerate(X[:, 1])]
        columns = {"x": X[:, 0], "side": np.where(X[:, 1] > 2, "left", "right"), "note": words}
        return pd.DataFrame(columns).assign(gappy=np.where(X[:, 1] > 3, np.nan, X[:, 1]))

    model = fit(frame(Xs), ys, frame(Xt), yt)
    assert mse(model, frame(X).iloc[:, ::-1], y) < 0.15
    assert model.report(groups="side").curves.feature == "x"
    assert mse(model.fit_target(frame(X), y), frame(Xt), yt) < 0.1


def test_sparse_rows():
    rows = sparse.random_array((260, 40), density=0.2, rng=0, format="csr")
    labels = rows @ np.random.default_rng(0).standard_normal(40)
    model = fit(rows[:150], labels[:150], rows[150:156], 2 * labels[150:156] + 1)
    assert mse(model, rows[156:], 2 * labels[156:] + 1) < 0.01 * labels.var()


def test_predictions_are_differentiable_and_free_of_their_batch(fitted):
    assert torch.autograd.gradcheck(fitted.predict, torch.tensor(X[:2], requires_grad=True), atol=1e-4)
    assert_allclose(answers(fitted, np.r_[X[:1], [[1e6, 1e6]]])[:, 0], answers(fitted, X)[:, 0], atol=1e-10)


def test_loads_in_a_new_process_without_lightning(fitted, tmp_path):
    tm.save(fitted, tmp_path / "model")
    script = (
        "import sys, torchmtl as tm; model = tm.load(sys.argv[1]); "
        "print(model.predict_interval([[1, 2]])[0].item(), 'lightning' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script, tmp_path / "model"], capture_output=True, text=True).stdout
    assert output.split() == [str(fitted.predict_interval([[1, 2]])[0].item()), "False"]


def test_logs_the_sources_tuning(tmp_path):
    model = fit(Xs, ys, Xt, yt, np.arange(80) % 2, logger=tmp_path)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert "tuning/objective" in events.Tags()["scalars"]
    assert events.Scalars("transfer/empirical_risk")[0].value == pytest.approx(mse(model, Xt, yt), rel=1e-5)


def test_refusals_leave_the_fit_whole(model):
    expected = model.predict(X)
    with pytest.raises(ValueError, match="no target labels"):
        model.fit_target(Xt[:0], yt[:0])
    with pytest.raises(ValueError, match="no target labels"):
        model.fit(Xs, ys, Xt, yt * np.nan)
    with pytest.raises(ValueError, match="target rows: X has 1 columns"):
        model.fit_target(Xt[:, :1], yt)
    with pytest.raises(tm.NotFittedError, match="no source yet"):
        tm.TransferRegressor().fit_target(Xt, yt)
    with pytest.raises(ValueError, match="fit_target"):
        tm.TransferRegressor(wave).fit(Xs, ys, Xt, yt)
    assert torch.equal(model.predict(X), expected)
