import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import torchmtl as tm
from tests.questions.sites import posterior, seeded, table
from tests.solvers.large import episodes, small_cells
from torchmtl.kernels.covariance import Points
from torchmtl.questions import draws
from torchmtl.solvers.dense import DensePosterior

OLD, ASKED = table(80), table(24, 2, "abef").eval("z = 3 * z")


@pytest.fixture(scope="module")
def model():
    return tm.MultiTaskRegressor(unknown_task="shared").fit(OLD, "y", "site")


def correlation(covariance):
    return covariance / np.sqrt(np.outer(*[np.diag(covariance)] * 2))


def test_draws_have_the_correlation_of_the_process(model):
    known = ASKED[ASKED["site"] < "c"]
    wanted = correlation(posterior(model, OLD, known)[1] + np.diag(model.noise_at(known)))
    assert np.abs(wanted - np.eye(12)).max() > 0.3
    assert_allclose(np.corrcoef(model.sample(known, count=40_000, generator=seeded()).T), wanted, atol=0.04)


@pytest.mark.parametrize("kind", ["plain", "skewed", "few labels", "many labels"])
def test_draws_agree_with_the_prediction_and_its_interval(kind):
    old, asked = OLD.assign(y=np.exp(OLD["y"])) if kind == "skewed" else OLD, table(20, 2)
    if "labels" in kind:
        model = tm.TransferRegressor().fit(old, "y", table(8 if "few" in kind else 50, 1, "e"), "y", "site")
    else:
        model = tm.MultiTaskRegressor().fit(old, "y", "site")
    drawn, (lower, upper) = (
        model.sample(asked, count=20_000, generator=seeded()),
        model.predict_interval(asked, coverage=0.8),
    )
    assert drawn.shape == (20_000, 20) and (kind != "skewed" or drawn.min() >= 0)
    assert ((drawn.mean(0) - model.predict(asked)).abs() < 0.12 * drawn.std(0)).all()
    assert_allclose([(drawn < lower).double().mean(0), (drawn > upper).double().mean(0)], 0.1, atol=0.01)


def test_unseen_tasks_and_new_groups_are_apart_unless_named_alike():
    rng = np.random.default_rng(0)
    frame = table(240, sites="abcdefgh").assign(batch=np.arange(240) // 10)
    frame["y"] += rng.normal(size=24)[frame["batch"]] + np.resize(rng.normal(size=8), 240)
    model = tm.MultiTaskRegressor(unknown_task="shared").fit(frame, "y", "site", groups="batch")
    rows = frame.iloc[[0] * 4].assign(site=["new", "new", "other", "third"], batch=[1, 2, 3, 3])
    found = np.corrcoef(model.sample(rows, count=5000, generator=seeded()).T)
    assert min(found[0, 1], found[2, 3]) > found[1, 2] + 0.2
    assert (
        np.corrcoef(model.sample(rows.drop(columns="batch"), count=5000, generator=seeded()).T)[2, 3]
        < found[1, 2] + 0.1
    )


def test_blocks_keep_the_spread_of_totals(model, monkeypatch):
    asked = table(300, 2, "abef")
    whole = model.sample(asked, count=6000, generator=seeded())
    monkeypatch.setattr(draws, "BLOCK_ROWS", 40)
    monkeypatch.setattr(draws, "LANDMARKS", 60)
    parts = model.sample(asked, count=6000, generator=seeded(1))
    for rows in (slice(None), slice(0, None, 4), slice(2, None, 4)):
        assert_allclose(parts[:, rows].sum(1).std(), whole[:, rows].sum(1).std(), rtol=0.05)
    found = model.predict_totals(asked, by="site", levels=[0.5])
    sums = pd.DataFrame(whole.T).groupby(asked["site"]).sum()
    assert list(found) == ["rows", "prediction", "lower", "upper", "quantile_0.5"] and (found["rows"] == 75).all()
    assert_allclose(found["prediction"], pd.Series(model.predict(asked)).groupby(asked["site"]).sum())
    gaps = found.iloc[:, 2:].to_numpy() - sums.quantile([0.05, 0.95, 0.5], axis=1).T.to_numpy()
    assert (np.abs(gaps) < 0.2 * sums.std(axis=1).to_numpy()[:, None]).all()


def test_totals_cover_where_widths_in_quadrature_do_not():
    covered = []
    for seed in range(8):
        model, test = tm.MultiTaskRegressor().fit(table(48, seed), "y", "site"), table(400, 100 + seed)
        found, true = model.predict_totals(test, by="site"), test.groupby("site")["y"].sum()
        reach = 1.645 * pd.Series(model.predict_std(test) ** 2).groupby(test["site"]).sum() ** 0.5
        covered += zip(
            true.between(found["lower"], found["upper"]), (true - found["prediction"]).abs() < reach, strict=True
        )
    joint, quadrature = np.mean(covered, 0)
    assert joint >= 0.8 > quadrature


def test_the_forms_of_by_and_of_the_shape(model):
    assert model.predict_totals(ASKED).index.tolist() == ["total"]
    both = model.predict_totals(ASKED.assign(kind=ASKED["kind"].mask(ASKED.index == 0)), by=["site", "kind"])
    assert both.index.names == ["site", "kind"] and both["rows"].sum() == 24
    assert model.predict_totals(ASKED, by=np.arange(24) % 2).equals(model.predict_totals(ASKED, by=[0, 1] * 12))
    assert model.sample(ASKED.drop(columns="site"), count=3).shape == (3, 24, 4)
    assert torch.equal(*(model.sample(ASKED, count=2, generator=seeded()) for _ in range(2)))


@pytest.mark.parametrize(
    ("ask", "error", "message"),
    [
        (lambda m: m.sample(ASKED, count=0), ValueError, "count must be"),
        (lambda m: m.sample(ASKED, generator=3), TypeError, "torch.Generator"),
        (lambda m: m.sample(ASKED, count=10**12), MemoryError, "Ask for fewer"),
        (lambda m: m.predict_totals(ASKED, by="mnth"), ValueError, "no column 'mnth'"),
        (lambda m: m.predict_totals(ASKED, by=[1, 2]), ValueError, "by has 2 values"),
        (lambda m: m.predict_totals(ASKED.drop(columns="site")), ValueError, "each row's task"),
    ],
)
def test_bad_input(model, ask, error, message):
    with pytest.raises(error, match=message):
        ask(model)


def test_labels_without_noise_can_be_drawn():
    x = np.linspace(0, 3, 60)
    drawn = tm.MultiTaskRegressor().fit(x, np.sin(x) - 0.5).sample(np.linspace(0, 3, 400), count=20, generator=seeded())
    assert (drawn - (torch.linspace(0, 3, 400).sin() - 0.5)).abs().max() < 0.01


@pytest.mark.parametrize(("kernel", "solver", "tolerance"), [("linear", "primal", 1e-9), (None, "cells", 0.02)])
def test_other_solvers_have_the_dense_covariance(kernel, solver, tolerance):
    fitted = tm.MultiTaskRegressor(kernel, solver=solver).fit(OLD, "y", "site").contents()
    found, who = fitted.solution.posterior, torch.arange(24) % 6
    points = Points(fitted.encoding(fitted.read(ASKED)), who.clamp(max=4))
    wanted = DensePosterior(found.problem).joint(points, who)
    assert_allclose(found.joint(points, who), wanted, atol=tolerance * float(wanted.max()))


def test_the_cells_covariance_is_valid_and_has_their_variance():
    with small_cells():
        fitted = tm.MultiTaskRegressor().fit(*episodes(250)).contents()
    (X, _, task), found = episodes(10, seed=1), fitted.solution.posterior
    points = Points(fitted.encoding(fitted.read(X)), torch.tensor(task))
    covariance = found.joint(points, points.task)
    assert found.inner.spreading is not None and torch.linalg.eigvalsh(covariance)[0] > 0
    assert_allclose(covariance.diagonal(), found.variance(points))
    within = correlation(covariance.numpy())[np.kron(np.eye(10), np.ones((12, 12))) > np.eye(120)]
    assert within.mean() > 0.5  # the rows of a new episode err together
