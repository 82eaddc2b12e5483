"""Totals, new tasks, `explain`, `suggest`, `evaluate` and several task columns, against the Python API."""

import json

import numpy as np
import pandas as pd
import pytest

import torchmtl as tm
from tests.cli.shops import arguments, contents, sales
from torchmtl.cli.spelling import near_spellings

NEW = sales(18, 1)
only_fit = pytest.mark.parametrize("folder", ["fit"], indirect=True)


def test_totals_equal_the_librarys_and_know_the_groups(folder, command):
    table, model = NEW.assign(rows=["=x", "01", "1", ""] * 4 + ["=x"] * 2), tm.load(folder / "model.pt")
    own, task = arguments(model, table)
    result = command("predict", folder, table, "--total-by", "Rows", "kind", "--coverage", "0.5", "--quantiles", "0.1")
    wanted = model.predict_totals(
        own, **task, by=own[["rows", "kind"]], coverage=0.5, levels=[0.1], groups=own["lot_id"]
    )
    assert list(result.frame) == ["rows", "kind", "rows_2", "prediction_2", "lower_2", "upper_2", "quantile_0.1_2"]
    np.testing.assert_allclose(result.frame.iloc[:, 2:], wanted)
    assert "'=x," in result.out and "\n01," in result.out and "\n1," in result.out and "\n," in result.out
    grand = command("predict", folder, table.drop(columns="lot_id"), "--total")
    assert grand.frame["prediction"].item() == pytest.approx(model.predict(own, **task).sum().item())
    assert "no column 'lot_id'" in grand.err


@only_fit
def test_a_total_gathers_the_spellings_of_a_task(folder, command):
    totals = command("predict", folder, sales(6, 1, ["Lyon", "LYON", "paris"]), "--total-by", "shop").frame
    assert totals[["shop", "rows"]].to_numpy().tolist() == [["Lyon", 4], ["Paris", 2]]


@only_fit
def test_new_tasks_get_what_tasks_share_and_a_typo_is_pointed_out(folder, command):
    table, model = sales(6, 1, ["Lyon", "Lyno", "NA"]), tm.load(folder / "model.pt")
    result, model.unknown_task = command("predict", folder, table), "shared"
    np.testing.assert_allclose(result.frame["upper"], model.predict_interval(table, table["shop"])[1])
    assert "'Lyno' (did you mean 'Lyon'?), 'NA'. Predicted 4 rows" in result.err
    assert "'Oslo'" in command("predict", folder, table, "--label", "Oslo").err
    assert "Did you mean 'Lyon'" in command("predict", folder, table, "--new-tasks", "refuse").err


@pytest.mark.parametrize(
    ("label", "near"),
    [("Lyno", "Lyon"), ("Lyons", "Lyon"), ("Zurich", "Zürich"), ("St. Louis", "St Louis"), ("stie 012", "site 12")]
    + [(label, None) for label in ("west", "site 13", "site12b", "ward B", "B", "8", "Oslo")],
)
def test_near_spellings(label, near):
    known = ["Lyon", "Zürich", "St Louis", "east", "site 12", "ward A", "A", "7"]
    assert near_spellings([label], known).get(label) == near


def test_explain_adds_up_to_the_prediction(folder, command, tmp_path):
    own, task = arguments(model := tm.load(folder / "model.pt"), NEW)
    output = command("explain", folder, NEW, "--plot", tmp_path / "why.png").frame
    assert list(output) == [*NEW, "prediction", "baseline", *["effect_task"] * len(task), "effect_price", "effect_kind"]
    np.testing.assert_allclose(output.loc[own.index, "baseline":], model.explain(own, **task), atol=1e-9)
    np.testing.assert_allclose(output["prediction"], command("predict", folder, NEW).frame["prediction"])
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")


def test_suggest_writes_the_chosen_rows_best_first(folder, command, tmp_path):
    own, task = arguments(model := tm.load(folder / "model.pt"), NEW)
    wanted = own.iloc[model.suggest(own.drop(columns="lot_id"), **task, count=3)].replace("=Nice", "'=Nice")
    NEW.to_csv(tmp_path / "pool.csv", index=False)
    (tmp_path / "c.yaml").write_text(f"model: {folder}\ntables: {tmp_path / 'pool.csv'}\ncount: 3")
    output = command("suggest", "--config", tmp_path / "c.yaml").frame
    pd.testing.assert_frame_equal(output, wanted.reset_index(drop=True))


def test_evaluate_measures_the_error_and_leaves_the_model_alone(folder, command, tmp_path):
    before, predicted = contents(folder), command("predict", folder, NEW).frame.dropna()
    error = np.sqrt(np.average((predicted["y"] - predicted["prediction"]) ** 2, weights=predicted["w"]))
    result = command("evaluate", folder, NEW, "--out", out := tmp_path / "evaluation")
    assert json.loads((out / "report.json").read_text())["overall"]["estimated_rmse"] == pytest.approx(error)
    assert (out / "report.txt").read_text() in result.out and "Lyon" in result.out and "learned" not in result.out
    assert list(out.glob("plots/*.png")) and list(out.glob("tensorboard/events.*"))
    assert "The model has learned from" in command("evaluate", folder, sales(60, 0)).out
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("words", "table", "message"),
    [
        ("predict --total-by regoin", NEW, "no column 'regoin'"),
        ("predict --total --total-by shop", NEW, "either --total or --total-by"),
        ("explain --plot why.pdf", NEW, "--plot is a PNG file"),
        ("explain --plot run/plots/errors.png", NEW, "part of the model"),
        ("explain --plot why.png --out new.csv/x.csv", NEW, "new.csv"),
        ("suggest --count 0", NEW, "--count must be a whole number"),
        ("suggest --count 1.5", NEW, "--count must be a whole number"),
        ("suggest --count 19", NEW, "rows to choose from"),
        ("suggest --out new.csv", NEW, "would replace an input"),
        ("evaluate --out run", NEW, "holds a model"),
        ("evaluate --out run/plots", NEW, "holds other files"),
        ("evaluate --out out", NEW.drop(columns="y"), "no column 'y'"),
        ("evaluate --target price", NEW, "which is a feature"),
    ],
)
def test_bad_input_writes_nothing(folder, command, tmp_path, monkeypatch, words, table, message):
    monkeypatch.chdir(tmp_path)
    (name, *options), before = words.split(), contents(folder)
    result = command(name, folder, table, *options)
    assert result.status == 1 and message in result.err.splitlines()[-1] and not result.out
    assert contents(folder) == before and {path.name for path in tmp_path.iterdir()} == {"run", "new.csv"}


@pytest.mark.filterwarnings("ignore:A fresh fit is due")
def test_several_task_columns(command, tmp_path):
    out, columns, table = tmp_path / "run", ["shop", "kind"], sales(60, 0)[["shop", "kind", "price", "y"]]
    table = table[(table["shop"] != "Lyon") | (table["kind"] == "a")]
    assert "in 5 tasks" in command("fit", "--target", "y", "--out", out, "--task", *columns, table).out
    model, result = tm.MultiTaskRegressor().fit(table, "y", columns), command("predict", out, NEW)
    np.testing.assert_allclose(result.frame["prediction"], model.predict(NEW), atol=1e-6)
    assert not result.err
    assert "New in 'kind': 'c'" in command("predict", out, more := NEW.assign(kind="c")).err
    assert "New in 'kind': 'c'" in command("update", out, more).out
    result = command("predict", out, more)
    np.testing.assert_allclose(result.frame["prediction"], model.update(more, "y").predict(more), atol=1e-6)
    assert not result.err
    assert "no task column 'kind'" in command("predict", out, NEW.drop(columns="kind")).err
    assert "--label gives one label" in command("predict", out, NEW, "--label", "Lyon").err
    assert "different columns" in command("fit", table, "--target", "y", "--out", out, "--task", "shop", "Shop").err
