import copy

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse

import torchmtl as tm
from tests.questions.sites import posterior, table
from tests.solvers.large import episodes, oblique, rmse, small_cells, solver_of

OLD, NEW, ASKED = table(120), table(12, 1, "ae"), table(30, 2, "abe")
FEATURES = ["x", "z", "junk", "kind"]


@pytest.fixture(scope="module")
def fitted():
    return tm.MultiTaskRegressor(unknown_task="shared").fit(OLD, "y", "site")


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


@pytest.fixture
def untuned(monkeypatch):
    """Call it to forbid any tuning or training from there on."""

    def forbid():
        for name in ("tuning.Tuner.tune", "tuning.Tuner._descend", "network.Training.of"):
            monkeypatch.delattr(f"torchmtl.gp.{name}")

    return forbid


@pytest.mark.parametrize("new", [NEW, pd.concat([NEW, OLD[:3].assign(y=0.1)])], ids=["fresh rows", "repeated inputs"])
def test_it_equals_conditioning_on_all_rows_at_the_same_settings(fitted, model, untuned, new):
    untuned()
    assert model.update(new, "y") is model and model.tasks_ == list("abcde") and model.refit_due_ is None
    assert_allclose(model.predict(ASKED), posterior(fitted, pd.concat([OLD, new]), ASKED)[0], rtol=0, atol=1e-8)


def test_steps_saving_and_loading_change_nothing(model, tmp_path):
    whole = copy.deepcopy(model).update(NEW, "y")
    for rows in (NEW[:1], NEW[1:5], NEW[5:]):
        tm.save(model.update(rows, "y"), tmp_path / "m.pt")
        model = tm.load(tmp_path / "m.pt")
    assert_allclose(model.predict_quantiles(ASKED), whole.predict_quantiles(ASKED), rtol=0, atol=1e-8)
    assert [line.rows for line in model.report().tasks] == [36, 30, 30, 30, 6]


def test_weights_are_in_the_units_of_the_fit():
    weight = np.resize([100.0, 200, 400], 132)
    model = tm.MultiTaskRegressor(unknown_task="shared").fit(OLD, "y", "site", sample_weight=weight[:120])
    given, typical = (
        posterior(model, pd.concat([OLD, NEW]), ASKED, w / 200)[0] for w in (weight, np.r_[weight[:120], [200] * 12])
    )
    assert_allclose(copy.deepcopy(model).update(NEW, "y").predict(ASKED), typical, atol=1e-8)
    assert_allclose(model.update(NEW, "y", sample_weight=weight[120:]).predict(ASKED), given, atol=1e-8)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (NEW.drop(columns="z"), {}, "no column 'z'"),
        (NEW.drop(columns="site"), {}, "Give task"),
        (NEW.assign(y=np.nan), {}, "empty|No row has a label"),
        (NEW, {"groups": range(12)}, "fitted without groups"),
        (NEW, {"sample_weight": -np.ones(12)}, "zero or positive"),
    ],
)
def test_a_failed_update_changes_nothing(fitted, model, rows, options, message):
    with pytest.raises(ValueError, match=message):
        model.update(rows, "y", **options)
    assert model.tasks_ == list("abcd") and torch.equal(model.predict(ASKED), fitted.predict(ASKED))


def test_what_the_settings_have_no_place_for_is_refused():
    model = tm.MultiTaskRegressor().fit(OLD.assign(y=np.exp(OLD["y"])), "y", "site")
    for label in (-1.0, 0.0):
        with pytest.raises(ValueError, match=f"A new label is {label:g}.*fit again"):
            model.update(NEW.assign(y=label), "y")
    with pytest.raises(ValueError, match="relation has no row for 'e'"):
        tm.MultiTaskRegressor(relation=tm.Temporal(4)).fit(OLD[:40], "y", "site").update(NEW, "y")
    with pytest.raises(tm.NotFittedError):
        tm.MultiTaskRegressor().update(NEW, "y", "site")


def test_a_gross_error_is_set_aside(model):
    clean = copy.deepcopy(model).update(NEW.drop(index=4), "y")
    model.update(NEW.assign(y=NEW["y"].mask(NEW.index == 4, 50)), "y")
    assert model.outliers_.tolist() == [124]
    assert_allclose(model.predict(ASKED), clean.predict(ASKED), atol=1e-8)


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (table(120, 3), "tuned on 120 rows, and 120 have been added"),
        (table(20, 3).eval("y = y + 2 * z"), "far from their predictions"),
        (table(20, 3).assign(kind="new"), "category or text"),
    ],
)
def test_it_says_once_when_a_fresh_fit_is_due(model, rows, reason, recwarn):
    model.update(rows, "y").update(NEW[:1], "y")
    (warning,) = recwarn.list
    assert reason in str(warning.message) and warning.filename == __file__
    assert model.refit_due_ in model.evaluate(ASKED, "y").notes
    assert model.fit(OLD, "y", "site").refit_due_ is None


@pytest.mark.parametrize("factors", [[1, -1, 1, -1, -1], [1, 1e3, 1e-2, 30, 1e5]], ids=["reversed", "own units"])
def test_a_new_task_is_placed_among_tasks_of_other_kinds(factors):
    def rows(count, seed, sites):
        frame = table(count, seed, sites)
        return frame.assign(y=frame["y"] * frame["site"].map(dict(zip("abcde", factors, strict=True))))

    old, new, test = rows(200, 0, "abcd"), rows(15, 1, "e"), rows(100, 2, "e")
    model = tm.MultiTaskRegressor().fit(old, "y", "site").update(new[:1], "y").update(new[1:], "y")
    fresh = tm.MultiTaskRegressor().fit(pd.concat([old, new]), "y", "site")
    assert not len(model.outliers_)
    assert rmse(model, test, test["y"], None) < 1.25 * rmse(fresh, test, test["y"], None)


def test_wide_labels_groups_and_sparse_features():
    X, Y = OLD[["x", "z"]].to_numpy(), np.c_[OLD["y"], OLD["y"] + OLD["z"]]
    model = tm.MultiTaskRegressor().fit(sparse.csr_array(X[:40]), Y[:40], groups=np.arange(40) // 5)
    long = copy.deepcopy(model).update(X[40:50].repeat(2, 0), Y[40:50].ravel(), [0, 1] * 10, groups=[7] * 20)
    assert_allclose(model.update(X[40:50], Y[40:50], groups=[7] * 10).predict(X), long.predict(X), atol=1e-8)
    assert model.update(X[50:53], Y[50:53, 0], "third").predict(X).shape == (120, 3)
    assert "there are 12" in model.report().method


@pytest.mark.parametrize("data", [oblique, lambda count, seed=0: episodes(count // 12, seed)], ids=["network", "cells"])
def test_a_large_model_keeps_what_it_learned(data, untuned, tmp_path):
    (X, y, task), test = data(3600), data(600, 1)
    with small_cells():
        fresh, model = (tm.MultiTaskRegressor().fit(X[:n], y[:n], task[:n]) for n in (3600, 3000))
        before = solver_of(model)
        untuned()
        model.update(X[3000:], y[3000:], task[3000:]).update(X[:5], y[:5], "new")
        after = solver_of(model)
        assert (after.prior is None, after.fits is None) == (before.prior is None, before.fits is None) != (True, True)
        assert rmse(model, *test) < 1.1 * rmse(fresh, *test)
        tm.save(model, tmp_path / "m.pt")
        assert torch.equal(tm.load(tmp_path / "m.pt").predict_std(test[0], "new"), model.predict_std(test[0], "new"))


def test_a_target_of_few_labels_is_as_if_it_had_had_them_all(untuned):
    target = table(16, 1, "e").assign(w=np.resize([10, 30], 16))
    target.loc[2, "y"] = 60
    model = tm.TransferRegressor().fit(OLD, "y", target[:12], "y", "site", sample_weight="w")
    whole = copy.deepcopy(model).fit_target(target.drop(index=2), "y", sample_weight="w")
    untuned()
    model.update(target[12:], "y", sample_weight="w")
    assert model.outliers_.tolist() == [2] and model.report().overall.rows == 15
    assert_allclose(model.predict(ASKED), whole.predict(ASKED), atol=0.02)  # the first labels set the scales' prior
    assert model.refit_due_ is None


def test_a_target_of_many_labels_keeps_what_was_tuned(untuned, tmp_path):
    target, test = table(90, 1, "e"), table(200, 2, "e")
    fresh, model = (tm.TransferRegressor().fit(OLD, "y", target[:n], "y", "site", groups="kind") for n in (90, 60))
    untuned()
    tm.save(model.update(target[60:], "y"), tmp_path / "m.pt")
    errors = [np.std(one.predict(test).numpy() - test["y"]) for one in (tm.load(tmp_path / "m.pt"), fresh)]
    assert errors[0] < 1.05 * errors[1]
