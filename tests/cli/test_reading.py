"""`predict` reads a table as `fit` did, and the saved model carries that to Python."""

import json

import numpy as np
import pandas as pd
import pytest

import torchmtl as tm
from torchmtl.cli import main
from torchmtl.cli.inputs import read_training
from torchmtl.cli.options import parse

rng = np.random.default_rng(0)
DAYS, VISITORS = pd.date_range("2023-01-01", periods=60, freq="5D"), rng.integers(1000, 9000, 60)
TYPED = pd.DataFrame({"site": [1, 2] * 30, "visitors": VISITORS, "day": DAYS, "zone": rng.integers(1, 4, 60)})
Y = VISITORS / 2 + 20 * np.arange(60) + 500 * (TYPED["zone"] == 2) + rng.normal(0, 5, 60)
TEXT = pd.DataFrame(
    {
        "site": ["01", "02"] * 30,
        "visitors": [f"{count:,}".replace(",", ".") for count in VISITORS],
        "day": DAYS.strftime("%d/%m/%y"),
        "zone": [f"0{zone}" for zone in TYPED["zone"]],
        "y": [f"{label:.1f}".replace(".", ",") for label in Y],
    }
)
OPTIONS = ["--target", "y", "--task", "site", "--categorical", "zone", "--first-year", "2000", "--missing", "-1"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")
    TEXT.to_csv(folder / "t.csv", index=False)
    assert main(["fit", str(folder / "t.csv"), *OPTIONS, "--out", str(folder / "run")]) == 0
    return folder / "run"


@pytest.fixture
def predict(run, tmp_path, capsys):
    def predict(frame, kind="csv"):
        path = tmp_path / f"new.{kind}"
        getattr(frame, {"xlsx": "to_excel"}.get(kind, f"to_{kind}"))(path, index=False)
        failed = main(["predict", str(run), str(path), "--out", str(tmp_path / "out.csv")])
        return capsys.readouterr().err if failed else pd.read_csv(tmp_path / "out.csv")["prediction"].to_numpy()

    return predict


def test_any_rows_in_any_form_get_the_same_predictions(run, predict):
    whole, model = predict(TEXT), tm.load(run / "model.pt")
    assert np.abs(whole - Y).max() < 50
    np.testing.assert_allclose(predict(TEXT[7:8].drop(columns="y")), whole[7:8])
    for kind in ("csv", "xlsx", "parquet"):
        np.testing.assert_allclose(predict(TYPED, kind), whole)
    for frame in (TYPED[7:8], TEXT[7:8].drop(columns="y")):
        np.testing.assert_allclose(model.predict(frame, "site"), whole[7:8])
    assert json.loads((run / "columns.json").read_text())["columns"]["visitors"]["decimal"] == ","


def test_codes_are_checked_again(predict):
    np.testing.assert_array_equal(predict(TYPED.assign(visitors=-1), "parquet"), predict(TYPED.assign(visitors=None)))
    assert "row 2, column 'visitors': -9999 looks like a code" in (
        said := predict(TYPED.assign(visitors=-9999), "parquet")
    )
    assert "add --missing -9999" in said


def training(folder, *tables, options=OPTIONS):
    for at, table in enumerate(tables):
        table.to_csv(folder / f"{at}.csv", index=False)
    return read_training(parse(["fit", str(folder / "*.csv"), *options, "--out", "out"])[1])


def test_the_command_names_its_own_remedies(tmp_path, capsys):
    TEXT.to_csv(tmp_path / "t.csv", index=False)
    assert main(["fit", str(tmp_path / "t.csv"), *OPTIONS[:4], "--out", str(tmp_path / "run")]) == 1
    assert "row 2, column 'day': '01/01/23' has no year of four digits" in (said := capsys.readouterr().err)
    assert "--first-year" in said and "pandas" not in said


def test_files_that_disagree_are_refused(tmp_path):
    with pytest.raises(ValueError, match="1.csv, row 2, column 'site': '1' is spelt '01' elsewhere"):
        training(tmp_path, TEXT, TEXT[:9].assign(site=1))
    with pytest.raises(ValueError, match="1.csv, row 2, column 'day'.*has a time zone"):
        training(tmp_path, TEXT, TEXT.assign(day=DAYS.tz_localize("UTC")))


def test_a_total_above_a_footnote_and_in_an_unused_column_is_refused(tmp_path):
    rows = pd.DataFrame({"note": "", "site": ["A", "B"] * 10, "x": range(20), "y": range(1, 21)})
    foot = pd.DataFrame({"note": ["Subtotal", "Source: ERP"], "site": "B", "x": [7, None], "y": [7, None]})
    with pytest.raises(ValueError, match="row 22, column 'note': 'Subtotal'"):
        training(tmp_path, pd.concat([rows, foot]), options=[*OPTIONS[:4], "--ignore", "note"])
