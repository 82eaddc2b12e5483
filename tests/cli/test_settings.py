"""The options for the time, the groups, the warp and the outliers reach both regressors."""

import json

import numpy as np
import pandas as pd
import pytest

import torchmtl as tm
from torchmtl.cli import main
from torchmtl.cli.inputs import read_training
from torchmtl.cli.options import parse
from torchmtl.report import Report

COMMANDS = ["fit", "transfer --to b"]


def make_table():
    rng, day = np.random.default_rng(0), np.arange(48) // 2
    frame = pd.DataFrame({"No": range(1, 49), "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")})
    frame["site"], frame["x"] = ["a", "b"] * 24, rng.uniform(0, 2, 48).round(3)
    return frame.assign(y=(5 + frame["x"] + 0.05 * day + rng.normal(0, 0.05, 48)).round(3))


TABLE = make_table()


@pytest.fixture
def arguments(tmp_path):
    def arguments(words, frame=TABLE):
        frame.to_csv(tmp_path / "t.csv", index=False)
        command, *more = words.split()
        return [command, str(tmp_path / "t.csv"), "--target=y", "--task=site", f"--out={tmp_path / 'out'}", *more]

    return arguments


@pytest.fixture
def run(arguments, tmp_path, monkeypatch):
    """Gives the saved model, and the uses in its report."""
    monkeypatch.setattr(Report, "save_plots", lambda *_: None)

    def run(words, frame=TABLE):
        assert main(arguments(words, frame)) == 0
        report = json.loads((tmp_path / "out" / "report.json").read_text())
        return tm.load(tmp_path / "out" / "model.pt"), [line["use"] for line in report["uses"]]

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_a_date_is_the_time_unless_there_is_to_be_none(run, command):
    model, uses = run(command)
    assert (model.time_, uses[0], model.warp, model.keep_outliers) == ("date", "future", "auto", False)
    model, uses = run(f"{command} --no-time --warp none")
    assert model.time_ is None and "future" not in uses and model.warp_ is None


@pytest.mark.parametrize("command", COMMANDS)
def test_one_column_is_both_the_time_and_the_groups(run, command):
    model, uses = run(f"{command} --time no --groups no --warp 0.5")
    assert (model.time_, uses[:2], model.warp_) == ("No", ["future", "groups"], 0.5)


@pytest.mark.parametrize("command", COMMANDS)
def test_outliers_are_kept_on_request(run, command):
    mistyped = TABLE.assign(y=TABLE["y"] + 60 * (TABLE.index == 21))
    assert len(run(f"{command} --ignore date", mistyped)[0].outliers_) == 1
    assert len(run(f"{command} --ignore date --keep-outliers", mistyped)[0].outliers_) == 0


def test_the_time_is_a_feature_though_others_are_named(arguments):
    rows = read_training(parse(arguments("fit --features x --time Date"))[1])
    assert list(rows.X.record) == ["x", "date"] and rows.time == "date"


def test_the_saved_config_repeats_the_settings(run, arguments, tmp_path):
    words = "fit --no-time --warp 0 --keep-outliers"
    assert run(words)[0].warp_ == 0
    assert parse(["fit", "--config", str(tmp_path / "out" / "config.yaml")]) == parse(arguments(words))
