import datetime as dt
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse

from torchmtl.data.schema import Schema

RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(6, 3))


def dense(X, new=None, **options):
    return Schema.infer(X, **options).encode(X if new is None else new).dense.numpy()


def mixed_frame(rows=120):
    return pd.DataFrame(
        {
            "No": np.arange(1, rows + 1),
            "size": np.where(np.arange(rows) % 7, np.arange(rows) / 3, np.nan),
            "open": np.arange(rows) % 2 == 0,
            "wind": np.resize(["N", "S", "E"], rows),
            "when": pd.date_range("2020-01-01", periods=rows, freq="101h", tz="Europe/Paris"),
            "shop": [f"s{row % 55}" for row in range(rows)],
            "note": [f"a remark on day {row}" for row in range(rows)],
        }
    )


@pytest.mark.parametrize(
    "convert", [np.array, torch.tensor, np.ndarray.tolist, np.asfortranarray, pd.DataFrame, lambda X: X.astype(object)]
)
def test_every_container_gives_the_same_numbers(convert):
    np.testing.assert_array_equal(dense(convert(MATRIX)), MATRIX)


def test_awkward_arrays():
    np.testing.assert_array_equal(dense(MATRIX[::-1]), MATRIX[::-1])
    np.testing.assert_array_equal(dense(np.broadcast_to(1.0, (2, 2))), np.ones((2, 2)))
    np.testing.assert_array_equal(dense(np.ma.masked_equal([1, 2], 2)), [[1], [np.nan]])
    np.testing.assert_array_equal(dense([[1, "a"], [None, "b"]]), [[1, 1, 0], [np.nan, 0, 1]])


def test_a_tensor_keeps_its_graph():
    X = torch.ones(4, 2, requires_grad=True)
    (3 * Schema.infer(X).encode(X).dense).sum().backward()
    assert torch.equal(X.grad, torch.full((4, 2), 3.0))


def test_sparse_input_stays_sparse():
    X = sparse.coo_matrix(([1, 2, 3], ([0, 0, 1], [5, 5, 10**9])), shape=(2, 2 * 10**9))
    as_torch = torch.sparse_coo_tensor(np.array([X.row, X.col]), X.data, X.shape, check_invariants=True)
    for given in (X, as_torch):
        columns = Schema.infer(given).encode(given)
        assert columns.dense.shape == (2, 0)
        assert (columns.sparse.data.tolist(), columns.sparse.indices.tolist()) == ([3.0, 3.0], [5, 10**9])


def test_arrays_do_not_import_pandas():
    code = "import sys; from torchmtl.data import labels, schema; schema.Schema.infer([[1.0]]).encode([[2.0]]); "
    subprocess.run([sys.executable, "-c", code + "assert 'pandas' not in sys.modules"], check=True)


def test_a_mixed_frame():
    frame = mixed_frame()
    schema = Schema.infer(frame)
    columns = schema.encode(frame)
    assert schema.ignored == {"No": "a row number"}
    assert schema.names[:6] == ["size", "open", "wind=E", "wind=N", "wind=S", "when"]
    assert schema.groups == [1, 2, 3, 3, 3, *[4] * 5]
    np.testing.assert_array_equal(columns.dense[:, 2:5], pd.get_dummies(frame["wind"]))
    np.testing.assert_array_equal(columns.sparse[:, :55].toarray(), pd.get_dummies(frame["shop"]))
    np.testing.assert_allclose(columns.sparse[:, 55:].power(2).sum(axis=1), 1)


def test_polars_saved_state_order_and_batch_change_nothing():
    frame = mixed_frame()
    schema = Schema.infer(frame)
    expected = schema.encode(frame)
    file = io.BytesIO()
    torch.save(Schema.infer(pl.from_pandas(frame)).state(), file)
    loaded = Schema.from_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    other = frame.iloc[3:4, ::-1].assign(extra="x", when=frame["when"].dt.tz_convert("UTC")).rename(columns=str.upper)
    for X in (other, pl.from_pandas(other)):
        np.testing.assert_array_equal(loaded.encode(X).dense, expected.dense[3:4])
        np.testing.assert_array_equal(loaded.encode(X).sparse.toarray(), expected.sparse[3:4].toarray())


def test_unseen_and_missing_levels():
    fitted = pd.DataFrame({"c": pd.Categorical([1, 2, 2], categories=[1, 2, 3])})
    np.testing.assert_array_equal(dense(fitted, pd.DataFrame({"c": [2.0, 3, None]})), [[0, 1], [0, 0], [np.nan] * 2])


@pytest.mark.parametrize(
    ("step", "periods", "cycles"),
    [("h", 72, ["day"]), ("D", 60, ["week"]), ("D", 400, ["year", "week"]), ("MS", 30, ["year"]), ("YS", 9, [])],
)
def test_dates_get_the_cycles_that_they_support(step, periods, cycles):
    schema = Schema.infer(pd.DataFrame({"t": pd.date_range("2001-01-01", periods=periods, freq=step)}))
    assert schema.names == ["t", *(f"t ({wave} of {cycle})" for cycle in cycles for wave in ("sin", "cos"))]


def test_times_and_durations():
    frame = pd.DataFrame({"t": [dt.time(6), dt.time(12), None], "d": pd.to_timedelta(["1min", None, "1h"])})
    expected = [[0.25, 1, 0, 60], [0.5, 0, -1, np.nan], [np.nan, np.nan, np.nan, 3600]]
    np.testing.assert_allclose(dense(frame), expected, atol=1e-12)


def test_numbers_and_dates_held_as_text():
    text = pd.DataFrame({"x": ["1.5", "n/a", "3"], "t": ["1970-01-02", "1970-01-03", None], "b": ["yes", "No", "yes"]})
    np.testing.assert_array_equal(dense(text), [[1.5, 1, 1], [np.nan, 2, 0], [3, np.nan, 1]])
    with pytest.raises(ValueError, match="row 2, column 'x': 'oops' is not a number"):
        Schema.infer(pd.DataFrame({"x": [1, 2, "oops", 4]}))


@pytest.mark.parametrize(
    ("name", "values", "ignored"),
    [
        *[(name, np.arange(1, 41), True) for name in ("No", "Unnamed: 0", "index", "row_number", "sampleID", "#")],
        *[(name, np.arange(1, 41), False) for name in ("year", "day_index", "dose", "cycle_number", "humid", "level")],
        ("No", np.tile(np.arange(20), 2), True),
        ("No", RNG.permutation(1000)[:40], True),
        ("NO", RNG.poisson(9, 40), False),
        ("ID", RNG.random(40), False),
        ("patient_id", np.arange(40) // 4, False),
        ("patient_id", np.r_[0, 0:39], True),
        ("patient_id", [f"P{row}" for row in range(40)], True),
        ("row_id", np.tile(np.arange(20), 2), True),
        ("code", [f"K{row}" for row in range(40)], True),
    ],
)
def test_identifiers_are_set_aside_and_features_are_not(name, values, ignored):
    frame = pd.DataFrame({name: values, "other": np.linspace(0, 1, 40)})
    assert (name in Schema.infer(frame).ignored) == ignored
    assert not Schema.infer(frame, keep_all=True).ignored


@pytest.mark.parametrize(
    ("fitted", "new", "message"),
    [
        (MATRIX, np.full((2, 3), np.inf), "infinite at row 0"),
        (MATRIX, MATRIX[:, :2], "2 columns, but the model was fitted on 3"),
        (MATRIX, MATRIX[:0], "empty"),
        (MATRIX, [["a", "b", "c"]], "not numbers"),
        (MATRIX, [[1, 2, 3], [1]], "different lengths"),
        (MATRIX, None, "X must be"),
        (np.ones((2, 2, 2)), None, "shape"),
        (sparse.eye(2), sparse.eye(2) * np.nan, "NaN at row 0"),
        (pd.DataFrame({"temp": [1.5]}), pd.DataFrame({"tmp": [1]}), "no column 'temp'. Did you mean 'tmp'"),
        (pd.DataFrame({"a": [1.5]}), pd.DataFrame({"a": ["warm"]}), "'warm' is not a number"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), None, "more than one column"),
        (pd.DataFrame({"id": [1, 2]}), None, "'id' is an identifier"),
    ],
)
def test_bad_input(fitted, new, message):
    with pytest.raises(ValueError, match=message):
        Schema.infer(fitted).encode(new)
