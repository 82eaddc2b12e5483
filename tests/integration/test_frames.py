"""Arguments that name a frame's columns or carry its index, through every estimator and adapter."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.linear_model import LinearRegression

import torchmtl as tm
from torchmtl import sklearn as adapters

rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": rng.uniform(0, 6, 60), "site": np.arange(60) % 3, "week": np.arange(60) // 12})
FRAME = FRAME.assign(w=rng.integers(1, 4, 60), y=np.sin(FRAME["x"]) + FRAME["site"] + rng.normal(0, 0.1, 60))
X, Y, SITE, WEEK, W = FRAME[["x"]], FRAME["y"], FRAME["site"], FRAME["week"], FRAME["w"]
SOURCE, TARGET = FRAME[SITE < 2], FRAME[SITE == 2]


def krr():
    return tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf"), tm.CentralOffset(3)))


@pytest.mark.parametrize("frame", [FRAME, pl.from_pandas(FRAME)], ids=["pandas", "polars"])
@pytest.mark.parametrize("make", [tm.MultiTaskRegressor, krr])
def test_named_columns_are_not_features(make, frame, tmp_path):
    plain = make().fit(X, Y, SITE, groups=WEEK, sample_weight=W)
    tm.save(make().fit(frame, "y", "Site", groups="week", sample_weight="w"), tmp_path / "m.pt")
    named = tm.load(tmp_path / "m.pt")
    for prediction in (named.predict(frame, "site"), named.predict(frame)):
        torch.testing.assert_close(prediction, plain.predict(X, SITE))
    assert named.predict(X).shape == (60, 3)
    for report in (named.report(), named.report("week")):
        assert report.overall.estimated_rmse == pytest.approx(plain.report(WEEK).overall.estimated_rmse)
    with pytest.raises(ValueError, match="no column 'site'"):
        named.predict(X, "site")


def test_a_name_is_a_label_unless_it_can_only_be_a_column():
    assert tm.MultiTaskRegressor().fit(X, Y, "Lyon").tasks_ == ["Lyon"]
    model = tm.MultiTaskRegressor().fit(FRAME[["x", "y", "w"]], ["y", "w"])
    assert (model.tasks_, model.schema_.names) == (["y", "w"], ["x"])
    torch.testing.assert_close(model.predict(FRAME, "w"), model.predict(X)[:, 1])
    with pytest.raises(ValueError, match="no column 'stie'. Did you mean 'site'"):
        tm.MultiTaskRegressor().fit(FRAME, "y", "stie")
    with pytest.raises(ValueError, match="different columns"):
        tm.MultiTaskRegressor().fit(FRAME, "site", "site")


@pytest.mark.parametrize("make", [tm.TransferRegressor, tm.OffsetTransfer])
def test_named_columns_in_transfer(make):
    plain = make().fit(
        SOURCE[["x"]], SOURCE["y"], TARGET[["x"]], TARGET["y"], SOURCE["site"], sample_weight=TARGET["w"]
    )
    named = make().fit(SOURCE.drop(columns="week"), "y", TARGET, "y", "site", sample_weight="w")
    torch.testing.assert_close(named.predict(FRAME), plain.predict(X))


def test_a_source_of_the_users_is_not_shown_named_columns():
    source = LinearRegression().fit(X, Y)
    plain = tm.TransferRegressor(source).fit_target(X, Y, groups=WEEK)
    named = tm.TransferRegressor(source).fit_target(FRAME[["x", "y", "week"]], "y", groups="week")
    torch.testing.assert_close(named.predict(FRAME[["x", "y", "week"]]), plain.predict(X))
    assert named.report().overall.estimated_rmse == pytest.approx(plain.report(WEEK).overall.estimated_rmse)


def test_every_source_reads_by_the_one_record():
    dates = pd.to_datetime({"year": 2024, "month": 1 + WEEK, "day": np.where(SITE == 0, 20, 2) + W})
    typed, text = (X.assign(day=day) for day in (dates, dates.dt.strftime("%d/%m/%Y")))
    own = (SITE == 2).to_numpy()
    fits = [
        tm.TransferRegressor().fit(f[~own], Y[~own], f[own], Y[own], SITE[~own]).predict(f[own]) for f in (typed, text)
    ]
    torch.testing.assert_close(*fits)


@pytest.mark.parametrize("adapter", [adapters.MultiTaskRegressor("site"), adapters.TransferRegressor("site", 2)])
def test_named_columns_in_the_adapters(adapter):
    expected = adapter.fit(FRAME[["x", "site"]], Y).predict(FRAME[["x", "site"]])
    np.testing.assert_allclose(adapter.fit(FRAME[["x", "site", "y"]], "y").predict(FRAME[["x", "site", "y"]]), expected)


SORTED = FRAME.sort_values("x")


@pytest.mark.parametrize(
    "call",
    [
        lambda: tm.MultiTaskRegressor().fit(SORTED[["x"]], Y, SORTED["site"]),
        lambda: tm.MultiTaskRegressor().fit(X.to_numpy(), Y, SORTED["site"]),
        lambda: tm.MultiTaskRegressor().fit(X, Y, SITE, sample_weight=SORTED["w"]),
        lambda: tm.MultiTaskRegressor().fit(X, SORTED[["y", "w"]]),
        lambda: tm.MultiTaskRegressor().fit(X, Y, SITE).predict(X, SORTED["site"]),
        lambda: tm.MultiTaskRegressor().fit(X, Y, SITE).report(SORTED["week"]),
        lambda: krr().fit(X, SORTED["y"], SITE),
        lambda: krr().fit(X, Y, SITE).predict(X, SORTED["site"]),
        lambda: tm.TransferRegressor().fit(X, SORTED["y"], X, Y),
        lambda: tm.TransferRegressor().fit(X, Y, X, SORTED["y"]),
        lambda: tm.OffsetTransfer().fit(X, Y, X, SORTED["y"]),
        lambda: adapters.MultiTaskRegressor().fit(X, SORTED["y"]),
        lambda: adapters.TransferRegressor("site", 2).fit(FRAME[["x", "site"]], SORTED["y"]),
    ],
)
def test_an_index_in_another_order_is_refused(call):
    with pytest.raises(ValueError, match="index .* in another order"):
        call()


def test_unrelated_indexes_are_paired_by_position():
    torch.testing.assert_close(
        krr().fit(X, Y.set_axis(Y.index + 100), SITE).predict(X), krr().fit(X, Y, SITE).predict(X)
    )


def test_a_total_is_found_by_its_task():
    with pytest.raises(ValueError, match="row 59.*'Total'"):
        tm.MultiTaskRegressor().fit(X, Y, labels := [*SITE[:59].map(str), "Total"])
    model = tm.MultiTaskRegressor().fit(X, Y, pd.Series(labels, dtype="category"))  # as the message advises
    assert model.predict(X.assign(site=labels), "site").shape == (60,)


@pytest.mark.parametrize(("features", "column"), [(X.assign(z=1.0), "'z'"), (np.c_[X, X], "1")])
def test_krr_says_where_a_value_is_missing(features, column):
    features = features + np.where(np.arange(120).reshape(60, 2) == 15, np.nan, 0)
    with pytest.raises(ValueError, match=f"row 7, column {column}"):
        krr().fit(features, Y, SITE)
