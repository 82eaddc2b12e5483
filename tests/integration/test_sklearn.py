"""The scikit-learn adapters."""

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
