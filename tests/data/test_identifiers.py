"""A column named like an identifier is a category if its values repeat."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import torchmtl as tm
from torchmtl.data.schema import Schema
from torchmtl.data.tables import parse
from torchmtl.data.tables.header import read_table
from torchmtl.data.tables.record import Conventions

CLINIC = np.tile([17, 3, 250, 4], 10)
LEVELS = ["17", "250", "3", "4"]


@pytest.mark.parametrize("keep_all", [False, True])
@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"clinic_id": CLINIC}),
        pd.DataFrame({"clinic_id": np.r_[np.nan, CLINIC]}),
        pd.DataFrame({"clinic_id": CLINIC.astype(str)}),
        pl.DataFrame({"clinic_id": [None, *CLINIC.tolist()]}),
    ],
)
def test_digits_that_repeat_are_levels(frame, keep_all):
    assert Schema.infer(frame, keep_all=keep_all).record["clinic_id"].levels == LEVELS


def test_a_file_keeps_every_digit_and_its_missing_codes(tmp_path):
    ids = ["9007199254740992", "9007199254740993", "007", "-1"] * 5
    pd.DataFrame({"ClinicID": ids, "visit id": range(20)}).to_csv(tmp_path / "t.csv", index=False)
    roles = {"ClinicID": "feature", "visit id": "feature"}
    record = parse.infer([read_table(tmp_path / "t.csv")], roles, Conventions(missing=["-1"]), keep_all=False).record
    assert record["ClinicID"].levels == sorted(ids[:3])
    assert record["visit id"] == "an identifier: nearly every row has its own value"


def test_each_clinic_gets_its_own_level_and_a_time_stays_a_number():
    rng, level = np.random.default_rng(0), np.tile([5.0, -5, 0, 9], 10)
    frame = pd.DataFrame({"clinic_id": CLINIC, "week_id": np.arange(40) // 4})
    model = tm.MultiTaskRegressor().fit(frame, level + rng.normal(0, 0.1, 40), time="week_id")
    assert model.time_ == "week_id"
    np.testing.assert_allclose(model.predict(frame.astype(str)), level, atol=0.2)


def test_a_recorded_number_stays_one():
    state = Schema.infer(pd.DataFrame({"clinic": CLINIC})).state()
    state["fields"][0]["name"] = "clinic_id"
    assert Schema.from_state(state).encode(pd.DataFrame({"clinic_id": CLINIC})).dense[:, 0].tolist() == list(CLINIC)
