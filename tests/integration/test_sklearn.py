"""The scikit-learn adapters."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, KFold, PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchmtl as tm
from tests import reference
from torchmtl.data.rows import take
from torchmtl.sklearn import MultiTaskRegressor, TransferRegressor

X, Y, TASK = reference.related_tasks(30, 3)
Y = Y + 3 * TASK
NAMES = np.array(["east", "north", "west"])[TASK]
COLUMNS = {"u": X[:, 0], "site": NAMES, "v": X[:, 1]}
FRAME, ARRAY, OWN = pd.DataFrame(COLUMNS, index=np.arange(90)[::-1]), np.c_[X, TASK], TASK == 2
FORMS = {
    "array": (ARRAY, -1, X, 2),
    "objects": (FRAME.to_numpy(), 1, X, "west"),
    "text array": (np.c_[NAMES, X], 0, X, "west"),
    "pandas": (FRAME, "site", FRAME[["u", "v"]], "west"),
    "polars": (pl.DataFrame(COLUMNS), "site", FRAME[["u", "v"]], "west"),
    "sparse": (sparse.coo_matrix(ARRAY), 2, sparse.csr_array(X), 2),
}


@parametrize_with_checks([MultiTaskRegressor(), TransferRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("form", FORMS)
def test_multitask_equals_the_module(form):
    table, column, features, _ = FORMS[form]
    module = tm.MultiTaskRegressor().fit(features, Y, TASK, sample_weight=1 + TASK)
    model = pickle.loads(pickle.dumps(MultiTaskRegressor(column).fit(table, Y, sample_weight=1 + TASK)))
    wanted = module.predict(features, TASK), module.predict_std(features, TASK)
    np.testing.assert_allclose(model.predict(table, return_std=True), np.stack(wanted), atol=1e-8)
    np.testing.assert_allclose(
        model.predict_interval(table, 0.5), np.stack(module.predict_interval(features, TASK, 0.5))
    )


@pytest.mark.parametrize("form", ["array", "pandas", "polars", "sparse"])
def test_transfer_equals_the_module_and_gives_sources_their_own_fit(form):
    table, column, features, target = FORMS[form]
    module = tm.TransferRegressor().fit(features[~OWN], Y[~OWN], features[OWN], Y[OWN], TASK[~OWN])
    predictions = TransferRegressor(column, target).fit(table, Y).predict(table)
    np.testing.assert_allclose(predictions[OWN], module.predict(features[OWN]), atol=1e-8)
    assert np.abs(predictions - Y)[~OWN].mean() < 0.3


def test_quantiles_equal_the_modules():
    features, levels = FRAME[["u", "v"]], [0.1, 0.5]
    model = MultiTaskRegressor("site").fit(FRAME, Y)
    wanted = model.module_.predict_quantiles(features, NAMES, levels).numpy()
    np.testing.assert_array_equal(model.predict_quantiles(FRAME, levels), wanted, strict=True)
    model = TransferRegressor("site", "west").fit(FRAME, Y)
    wanted = model.module_.predict_quantiles(features[OWN]).numpy()
    np.testing.assert_array_equal(model.predict_quantiles(FRAME[OWN]), wanted, strict=True)
    with pytest.raises(ValueError, match="target alone"):
        model.predict_quantiles(FRAME)


@pytest.mark.parametrize("model", [MultiTaskRegressor(-1), TransferRegressor(-1, 2)])
def test_the_warp_and_the_outlier_setting_reach_the_module(model):
    module = clone(model).set_params(warp=0.5, keep_outliers=True).fit(ARRAY, np.exp(Y / 3)).module_
    assert module.warp_ == 0.5 and module.keep_outliers


@pytest.mark.parametrize(
    ("form", "time", "name"),
    [
        ("pandas", "v", "v"),
        ("pandas", 2, "v"),
        ("polars", 0, "u"),
        ("objects", 2, "x1"),
        ("text array", 1, "x0"),
        ("array", -2, "x1"),
    ],
)
def test_the_time_is_a_column_of_the_users_table(form, time, name):
    table, column, _, target = FORMS[form]
    for model in (MultiTaskRegressor(column, time=time), TransferRegressor(column, target, time=time)):
        assert model.fit(table, Y).module_.time_ == name


def test_the_times_position_counts_a_column_of_labels():
    table = pd.DataFrame({"y": Y} | COLUMNS)
    assert MultiTaskRegressor("site", time=3).fit(table, "y").module_.time_ == "v"


@pytest.mark.parametrize("model", [MultiTaskRegressor(), TransferRegressor()])
def test_a_date_is_the_time_unless_there_is_to_be_none(model):
    dated = pd.DataFrame({"u": X[:20, 0], "date": pd.date_range("2024-01-01", periods=20)})
    assert clone(model).fit(dated, Y[:20]).module_.time_ == "date"
    assert clone(model).set_params(time=False).fit(dated, Y[:20]).module_.time_ is None


def test_a_wide_y_keeps_its_column_order():
    labels = pd.DataFrame({"z": np.sin(X[:, 0]) + 10, "a": np.where(OWN, np.nan, np.sin(X[:, 0]))})
    model = MultiTaskRegressor().fit(X, labels)
    assert model.module_.tasks_ == ["z", "a"]
    np.testing.assert_allclose(model.predict(X), np.sin(X[:, :1]) + [10, 0], atol=0.05)


def test_grid_search_over_a_pipeline():
    scale = make_column_transformer(
        (StandardScaler(), ["u", "v"]), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = make_pipeline(scale, MultiTaskRegressor("site")).set_output(transform="pandas")
    grid = {"multitaskregressor__kernel": ["linear", tm.base_kernel("rbf")]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(FRAME, Y)
    assert search.best_index_ == 1
    assert search.best_score_ > 0.98


def test_cross_validation_of_the_target_alone():
    model, fold = TransferRegressor("site", "west"), np.where(OWN, np.arange(90) % 2, -1)
    scores = cross_val_score(make_pipeline(model), FRAME, Y, cv=PredefinedSplit(fold), error_score="raise")
    by_hand = model.fit(FRAME[fold != 0], Y[fold != 0]).predict(FRAME[fold == 0])
    assert scores[0] == pytest.approx(r2_score(Y[fold == 0], by_hand))
    assert scores.min() > 0.8
    assert model.sources_ == ["east", "north"]
    assert (np.subtract(*model.predict_interval(FRAME[OWN])) < 0).all()
    with pytest.raises(ValueError, match="target alone"):
        model.predict_interval(FRAME)
    with pytest.raises(ValueError, match="Did you mean 'west'"):
        model.predict(FRAME.assign(site="wets"))


def test_a_source_model_stays_fitted_in_a_search():
    x = np.random.default_rng(0).normal(size=(200, 30))
    source = LinearRegression().fit(x, x.sum(1))
    search = GridSearchCV(TransferRegressor(), {"source_model": [None, source.predict]}, cv=2, error_score="raise")
    assert search.fit(x[:20], 5 - 2 * x[:20].sum(1)).best_index_ == 1
    scores = cross_val_score(TransferRegressor(source_model=source), x[:20], 5 - 2 * x[:20].sum(1), cv=KFold(2))
    assert scores.min() > 0.95


@pytest.mark.parametrize(
    ("model", "table", "message"),
    [
        (MultiTaskRegressor("site"), ARRAY, "no column names"),
        (MultiTaskRegressor("sight"), FRAME, "no column 'sight'"),
        (MultiTaskRegressor(3), ARRAY, "among X's 3 columns"),
        (make_pipeline(StandardScaler(), MultiTaskRegressor(-1)), ARRAY, "strings or integers"),
        (MultiTaskRegressor("site", time="site"), FRAME, "column of the tasks"),
        (MultiTaskRegressor(-1, time=2), ARRAY, "column of the tasks"),
        (MultiTaskRegressor(-1, time=3), ARRAY, "time must be a name or a position among X's 3 columns"),
        (TransferRegressor(time="day"), ARRAY, "time is 'day', but X has no column names"),
        (MultiTaskRegressor(["site", "site"]), FRAME, "twice"),
        (MultiTaskRegressor(["site", "u"], time="u"), FRAME, "column of the tasks"),
        (MultiTaskRegressor([0, 2]), sparse.csr_array(ARRAY), "need a frame or a dense X"),
        (TransferRegressor(["site", "u"], "west"), FRAME, "one task_column"),
        (TransferRegressor("site"), FRAME, "together"),
        (TransferRegressor("site", "south"), FRAME, "'south'"),
    ],
)
def test_bad_input(model, table, message):
    with pytest.raises(ValueError, match=message):
        model.fit(table, Y)


def test_a_search_leaves_the_users_source_model_alone():
    source = LinearRegression().fit(X, Y)
    grid = {"source_model__fit_intercept": [False]}
    search = GridSearchCV(TransferRegressor(source_model=source), grid, cv=2, error_score="raise").fit(X[:9], Y[:9])
    assert source.fit_intercept and not search.best_estimator_.source_model.fit_intercept
    np.testing.assert_array_equal(search.best_estimator_.source_model.coef_, source.coef_)


@pytest.mark.parametrize("form", ["text array", "pandas", "polars"])
@pytest.mark.parametrize("transfer", [False, True])
def test_questions_and_updates_equal_the_modules(form, transfer):
    table, column, _, target = FORMS[form]
    model = (TransferRegressor(column, target) if transfer else MultiTaskRegressor(column)).fit(table, Y)
    module, rows = copy.deepcopy(model.module_), np.flatnonzero(OWN)[:8] if transfer else np.arange(0, 90, 10)
    new, y, by = take(table, rows), Y[rows] + 0.1, rows % 3
    features, task = X[rows], {} if transfer else {"task": NAMES[rows]}
    draws = model.sample(new, 2000, random_state=0)
    np.testing.assert_array_equal(draws, model.sample(new, 2000, random_state=0))
    np.testing.assert_allclose(draws.mean(0), module.predict(features, **task), atol=0.03)
    pd.testing.assert_frame_equal(
        model.predict_totals(new, by, 0.5), module.predict_totals(features, **task, by=by, coverage=0.5)
    )
    parts = model.explain(new)
    assert list(parts)[-2:] == (["x1", "x2"] if form == "text array" else ["u", "v"])
    np.testing.assert_allclose(parts, module.explain(features, **task))
    np.testing.assert_array_equal(model.suggest(new, 3), module.suggest(features, **task, count=3).numpy(), strict=True)
    error = np.sqrt(np.mean((model.predict(new) - y) ** 2))
    assert model.evaluate(new, y).overall.estimated_rmse == pytest.approx(error)
    assert model.update(new, y) is model
    np.testing.assert_allclose(model.predict(new), module.update(features, y, **task).predict(features, **task))


def test_a_transfer_is_not_updated_with_a_sources_rows():
    model = TransferRegressor("site", "west").fit(FRAME, Y)
    before = model.predict(FRAME)
    with pytest.raises(ValueError, match="update is for the target alone"):
        model.update(FRAME, Y + 1)
    np.testing.assert_array_equal(model.predict(FRAME), before)


def test_partial_fit_fits_and_then_adds_a_task():
    table = FRAME.assign(y=Y)
    model = MultiTaskRegressor("site").partial_fit(table[~OWN], "y").partial_fit(table[OWN][:10], "y")
    assert model.module_.tasks_ == ["east", "north", "west"]
    assert model.score(FRAME[OWN][10:], Y[OWN][10:]) > 0.7


def test_totals_by_the_task_and_by_a_column_that_is_no_feature():
    model, table = MultiTaskRegressor("site").fit(FRAME, Y), FRAME.assign(half=np.arange(90) % 2)
    wanted = table.assign(y=model.predict(FRAME)).groupby(["site", "half"], sort=False)["y"].sum()
    pd.testing.assert_series_equal(
        model.predict_totals(table, ["site", "half"])["prediction"], wanted, check_names=False
    )


@pytest.mark.parametrize("model", [MultiTaskRegressor("site"), TransferRegressor("site", "west")])
def test_importances_follow_the_columns_of_x(model):
    table = pd.DataFrame({"No": range(90)} | COLUMNS)
    shares = model.fit(table, Y).module_.feature_importances_
    np.testing.assert_allclose(model.feature_importances_, [0, shares["u"], 0, shares["v"]])
    by_position = clone(model).set_params(task_column=0).fit(FORMS["text array"][0], Y)
    np.testing.assert_allclose(by_position.feature_importances_, [0, shares["u"], shares["v"]], atol=1e-6)
    assert not hasattr(clone(model), "feature_importances_")


def test_a_sparse_x_has_no_importances():
    assert not hasattr(MultiTaskRegressor(2).fit(FORMS["sparse"][0], Y), "feature_importances_")


@pytest.mark.parametrize("form", ["pandas", "polars", "array"])
def test_several_task_columns(form):
    columns = {"site": TASK, "u": X[:, 0], "half": np.arange(90) % 2, "v": X[:, 1]}
    frame, y = pd.DataFrame(columns), Y + columns["half"]
    table = {"pandas": frame, "polars": pl.DataFrame(columns), "array": frame.to_numpy()}[form]
    model = MultiTaskRegressor([0, 2] if form == "array" else ["site", "half"], time=3).fit(table, y)
    module = tm.MultiTaskRegressor().fit(frame, y, ["site", "half"], time="v")
    np.testing.assert_allclose(model.predict(table), module.predict(frame), atol=1e-8)
    shares = model.feature_importances_
    assert shares[[0, 2]].tolist() == [0, 0] and shares.sum() == pytest.approx(1)
    model.update(take(table, range(9)), y[:9] + 0.1)
    np.testing.assert_allclose(model.predict(table), module.update(frame[:9], y[:9] + 0.1).predict(frame), atol=1e-8)
