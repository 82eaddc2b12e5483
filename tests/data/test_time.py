import datetime as dt
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from tests.integration.second_device import DEVICE, SecondDevice
from torchmtl.data.features.time import find_time
from torchmtl.data.schema import Schema

rng = np.random.default_rng(0)
TASK, STEP = np.arange(480) // 24, np.arange(480) % 24
NOISE = rng.uniform(0, 50, 480)


def days(counts):
    return pd.Timestamp("2020-01-01") + pd.to_timedelta(counts, "D")


def found(X, given=None, task=TASK):
    X = pd.DataFrame({"colour": np.resize(["red", "blue", "green"], len(task))} | X) if isinstance(X, dict) else X
    schema = Schema.infer(X)
    at = find_time(schema, schema.encode(X).dense, torch.as_tensor(task), given)
    return None if at is None else schema.names[at]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("anything", days(rng.integers(0, 900, 480))),
        ("year", 1990 + STEP),
        ("fiscalYear", 1990 + STEP // 8 + TASK),
        ("Jahr", rng.integers(1900, 2000, 480)),
        ("año", 1990 + STEP),
        ("visit_no", STEP // 2),
        ("Week", STEP),
        ("week", STEP // 4),
        ("month", 1 + STEP),
        ("t", STEP),
        ("Time (h)", 1.5**STEP),
        ("Time", np.where(STEP, NOISE, 0)),
        ("age", 20 + NOISE[TASK] + 2 * STEP + NOISE / 200),
        ("days since baseline", 7 * STEP),
        ("elapsed", pd.to_timedelta(STEP, "h")),
        ("year", np.where(NOISE < 10, np.nan, 1990 + STEP)),
    ],
)
def test_a_plain_time_is_found_in_any_order_of_rows(name, values):
    frame, order = pd.DataFrame({"x": NOISE, name: values}), np.random.default_rng(1).permutation(480)
    assert found(frame) == found(frame.iloc[order], task=7 * TASK[order]) == name
    assert found(frame, False) is None


@pytest.mark.parametrize(
    "name", ["lead_time", "years_experience", "YearsCodedJob", "dep_time", "weeks worked", "year_built", "stage", "T"]
)
def test_a_quantity_is_not_the_time_whatever_its_values(name):
    assert found({name: STEP}) is None


@pytest.mark.parametrize(
    ("name", "values"),
    [
        pytest.param("age", rng.integers(11, 17, 480), id="pupils"),
        pytest.param("age", NOISE, id="exact ages"),
        pytest.param("time", NOISE, id="durations"),
        pytest.param("period", NOISE, id="pendulums"),
        pytest.param("hours", rng.choice([20, 35, 40], 480), id="worked"),
        pytest.param("month", 1 + STEP % 12, id="twice round"),
        pytest.param("day of week", STEP % 7, id="weekdays"),
        pytest.param("year", 1990 + TASK, id="one year each"),
        pytest.param("year", 1990 + TASK + 6 * (STEP // 8), id="names used again"),
        pytest.param("year", np.where(NOISE < 30, np.nan, 1990 + STEP), id="mostly missing"),
        pytest.param("joined", days(9 * TASK + (np.arange(480) == 3)), id="constant but for a slip"),
        pytest.param("date of birth", days(rng.integers(0, 900, 480)), id="birthdays"),
        pytest.param("time", [dt.time(hour) for hour in STEP], id="clock"),
        pytest.param("year", pd.Categorical(1990 + STEP), id="category"),
    ],
)
def test_values_must_bear_out_the_name(name, values):
    assert found({name: values}) is None


def test_the_column_that_best_orders_the_rows_wins():
    assert found({"joined": days(TASK), "billed": days(30 * (STEP // 6)), "seen": days(5 * STEP)}) == "seen"
    assert found({"year": 1990 + STEP, "seen": days(365 * STEP)}) == "seen"
    assert found({"age": 20 + TASK + STEP, "year": 1990 + STEP}) == "year"
    assert found({"year": 1990 + STEP // 12, "t": STEP}) == "t"
    assert found({"joined": days(TASK), "week": STEP}) == "week"


def test_part_of_a_cycle_yields_to_a_year():
    assert found({"month": 1 + STEP % 12}, task=np.arange(480) // 12) == "month"
    assert found({"month": 1 + STEP % 12, "year": 1990 + STEP // 12}) == "year"
    assert found({"hour": STEP, "year": 1990 + TASK}) is None
    assert found({"hour": STEP, "year": np.full(480, 1990)}) == "hour"


def test_one_task_and_tasks_of_one_row():
    one = np.zeros(480, int)
    assert found({"year": 1990 + STEP}, task=one) == "year"
    assert found({"time": np.arange(480) / 10}, task=one) == "time"
    assert found({"age": NOISE}, task=one) is None
    assert found({"year": 1990 + STEP, "day": days(STEP)}, task=np.arange(480)) is None


def test_an_array_has_a_time_only_if_given():
    X = np.c_[NOISE, 1990 + STEP]
    assert found(X) is found(sparse.csr_array(X)) is found(days(STEP).to_numpy()) is None
    assert found(X, 0) == found(X, "x0") == "x0"
    assert found(X, np.int64(1)) == "x1"
    with pytest.raises(ValueError, match="no column 'year'.*'x0', 'x1'"):
        found(X, "year")
    with pytest.raises(ValueError, match="Sparse X"):
        found(sparse.csr_array(X), 0)


MIXED = {
    "id": np.arange(480),
    "seen": days(20 * STEP),
    "Lead time": NOISE,
    "cohort": TASK,
    "clock": [dt.time(hour) for hour in STEP],
    "note": [" ".join(rng.choice(["the", "sky", "is", "grey", "clear", "again", "today"], 8)) for _ in range(480)],
    "flat": np.ones(480),
    "rare": np.where(STEP < 6, NOISE, np.nan),
    "blank": np.full(480, np.nan),
}


@pytest.mark.parametrize(
    ("given", "name"), [("seen", "seen"), (2, "seen"), ("lead_time", "Lead time"), (3, "Lead time"), (4, "cohort")]
)
def test_a_given_time_is_taken(given, name):
    assert found(MIXED, given) == name


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (True, "time=True names no column. Give its name"),
        (1.5, "time=1.5 names no column"),
        ("sean", "no column 'sean'. Did you mean 'seen'"),
        (10, "columns are 0 to 9"),
        (-1, "columns are 0 to 9"),
        (0, "'colour' .* a category. Convert"),
        (1, "'id' .* ignored, being an identifier. .*keep_columns"),
        ("blank", "ignored, being empty. Give"),
        ("clock", "a time of day"),
        ("note", "it is text"),
        ("flat", "the same in every row"),
        ("rare", "only 120 of 480 rows"),
    ],
)
def test_a_given_column_that_cannot_be_the_time_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        found(MIXED, given)


@pytest.mark.parametrize("given", [None, "week"])
def test_on_another_device(given):
    schema = Schema.infer(frame := pd.DataFrame({"age": NOISE, "year": 1990 + TASK, "week": 100 + STEP}))
    dense = schema.encode(frame).dense
    with SecondDevice():
        assert find_time(schema, dense.to(DEVICE), torch.as_tensor(TASK), given) == 2


def test_pandas_is_not_loaded():
    code = "import sys, torchmtl.data.features.time; assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
