import errno
import io
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import torchmtl as tm
from torchmtl.cli import main
from torchmtl.cli.inputs import read_training
from torchmtl.cli.options import parse

SITES = ["01", "1", "=NA"]


def make_table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"No": range(1, 61), "site": SITES * 20, "x": rng.uniform(-2, 2, 60).round(4)})
    frame["wind"], frame["week"], frame["w"] = rng.choice(["N", "S"], 60), np.arange(60) // 12, rng.integers(1, 4, 60)
    frame["y"] = (np.sin(frame["x"]) + (frame["wind"] == "N") + np.arange(60) % 3 + rng.normal(0, 0.1, 60)).round(4)
    frame.loc[4, "y"] = np.nan
    return frame


TABLE = make_table()


def run(*arguments):
    return main([str(argument) for argument in arguments])


def train(command, folder, *more):
    TABLE.to_csv(folder / "table.csv", index=False)
    options = ["--target", "Y", "--task", "site", "--weight", "w", "--ignore", "week", "--out", folder / "out"]
    assert run(command, folder / "table.csv", *options, *more) == 0
    return folder


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return train("fit", tmp_path_factory.mktemp("fit"), "--groups", "week")


@pytest.fixture(scope="module")
def transferred(tmp_path_factory):
    return train("transfer", tmp_path_factory.mktemp("transfer"), "--to", "1")


@pytest.fixture
def predict(tmp_path, capsys):
    def predict(folder, frame, *more, **saving):
        frame.to_csv(tmp_path / "new.csv", index=False, **saving)
        capsys.readouterr()
        status = run("predict", folder / "out", tmp_path / "new.csv", *more)
        printed = capsys.readouterr()
        return printed.err if status else pd.read_csv(io.StringIO(printed.out), dtype={"site": str})

    return predict


def test_fit_and_predict_equal_the_library(fitted, predict):
    X = TABLE[["x", "wind"]]
    model = tm.MultiTaskRegressor().fit(X, TABLE["y"], TABLE["site"], groups=TABLE["week"], sample_weight=TABLE["w"])
    output = predict(fitted, TABLE, "--coverage", "0.5")
    assert list(output) == [*TABLE, "prediction", "lower", "upper"]
    pd.testing.assert_frame_equal(output[list(TABLE)], TABLE.replace("=NA", "'=NA"))
    np.testing.assert_allclose(output["prediction"], model.predict(X, TABLE["site"]), atol=1e-8)
    np.testing.assert_allclose(output["upper"], model.predict_interval(X, TABLE["site"], coverage=0.5)[1], atol=1e-8)
    reported = json.loads((fitted / "out" / "report.json").read_text())["overall"]["estimated_rmse"]
    assert reported == pytest.approx(model.report().overall.estimated_rmse)


def test_quantiles_get_a_column_each(fitted, transferred, predict):
    for folder in (fitted, transferred):
        output = predict(folder, TABLE, "--coverage", "0.8", "--quantiles", "0.9", ".1", "0.50", "0.1")
        assert list(output)[-4:] == ["upper", "quantile_0.9", "quantile_0.1", "quantile_0.5"]
        np.testing.assert_allclose(output[["quantile_0.1", "quantile_0.9"]], output[["lower", "upper"]])
        assert output["quantile_0.5"].between(output["lower"], output["upper"]).equals(output["prediction"].notna())
    again = predict(fitted, TABLE.assign(**{"quantile_0.5": 0}), "--quantiles", "0.5")
    assert list(again)[-2:] == ["upper_2", "quantile_0.5_2"]


def test_the_folder(fitted):
    out = fitted / "out"
    assert "Ignored: 'No' (a row number)" in (out / "report.txt").read_text()
    assert pd.read_csv(out / "report.csv", dtype=str)["task"].tolist() == ["01", "1", "'=NA"]
    assert list(out.glob("plots/*.png")) and list(out.glob("tensorboard/events.*"))
    assert parse(["fit", "--config", str(out / "config.yaml")])[1].groups == "week"


def test_a_table_saved_another_way_gets_the_same_predictions(fitted, predict):
    other = TABLE.assign(wind=TABLE["wind"].str.lower(), lower=0).drop(columns="y").rename(columns={"x": " X"})
    output = predict(fitted, other.iloc[::-1, ::-1], sep=";", decimal=",", encoding="utf-16")
    np.testing.assert_allclose(output["prediction_2"][::-1], predict(fitted, TABLE)["prediction"])


def test_a_label_stands_in_for_the_task_column(fitted, predict):
    rows = TABLE[TABLE["site"] == "01"]
    assert "no task column 'site'" in predict(fitted, rows.drop(columns="site"))
    output = predict(fitted, rows.drop(columns="site"), "--label", "01")
    np.testing.assert_array_equal(output["prediction"], predict(fitted, rows)["prediction"])


def test_transfer_predicts_its_target_alone(transferred, predict):
    output, target = predict(transferred, TABLE), TABLE["site"] == "1"
    assert output["prediction"].notna().tolist() == target.tolist()
    assert np.sqrt(np.nanmean((output["prediction"] - TABLE["y"]) ** 2)) < 0.2
    np.testing.assert_allclose(predict(transferred, TABLE[target][["x", "wind"]])["upper"], output["upper"][target])


def test_predict_does_not_import_lightning(fitted, transferred, tmp_path):
    code = (
        "import sys; from torchmtl.cli import main\n"
        "for run in sys.argv[1:]: assert main(['predict', f'{run}/out', f'{run}/table.csv', '--out', 'p.csv']) == 0\n"
        "assert not {'lightning', 'matplotlib', 'tensorboard'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, fitted, transferred], check=True, cwd=tmp_path)
    assert len(pd.read_csv(tmp_path / "p.csv")) == len(TABLE)


def test_files_as_tasks_and_columns_insisted_on(tmp_path):
    TABLE[:30].to_csv(tmp_path / "north.csv.gz", index=False)
    TABLE[30:].drop(columns="wind").to_csv(tmp_path / "v1.2.tsv", index=False, sep="\t")
    arguments = ["fit", str(tmp_path / "*"), "--target", "y", "--task-from-file", "--out", "out"]
    rows = read_training(parse([*arguments, "--categorical", "site"])[1])
    assert rows.task.tolist() == ["north"] * 30 + ["v1.2"] * 30
    assert rows.ignored == {"No": "a row number", "wind": "not in v1.2.tsv"}
    assert rows.X.record["site"].levels == SITES
    assert list(read_training(parse([*arguments, "--features", "no"])[1]).X.record) == ["No"]


def changed(column, value):
    frame = TABLE.astype({column: object})
    frame.loc[7, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "more", "message"),
    [
        (TABLE[:0], [], "no rows"),
        (changed("x", "inf"), [], "row 9, column 'x': 'inf' is infinite"),
        (changed("y", "high"), [], "row 9, column 'y': 'high' is not a number"),
        (changed("y", -9999), [], "--missing -9999"),
        (changed("site", ""), [], "row 9, column 'site' is empty"),
        (changed("site", "=na"), [], "'=na' is spelt '=NA' elsewhere"),
        (changed("wind", "Ｎ"), [], "'Ｎ' is spelt 'N' elsewhere"),
        (changed("w", -1), ["--weight", "w"], "row 9, column 'w': '-1' is not allowed: a weight must be"),
        (TABLE.assign(y=None), [], "nothing to learn from"),
        (TABLE[["No", "site", "y"]], [], "No column is left"),
        (TABLE, ["--features", "wnd"], "no column 'wnd'. Did you mean 'wind'"),
        (TABLE, ["--features", "x", "y"], "is the target or the task"),
        (TABLE, ["--weight", "y"], "different columns"),
        (TABLE, ["--time", "wek"], "no column 'wek'. Did you mean 'week'"),
        (TABLE, ["--time", "site"], "--time must name different columns"),
        (TABLE, ["--time", "week", "--ignore", "week"], "--time and --ignore both name 'week'"),
        (TABLE, ["--time", "week", "--no-time"], "either --time or --no-time"),
        (TABLE, ["--time", "wind"], "'wind' cannot be the time: it is a category"),
        (TABLE.assign(week=3), ["--time", "week"], "Give one that varies, or --no-time"),
        (TABLE.assign(week=None), ["--time", "week"], "give another column, or --no-time"),
        (TABLE.assign(week=TABLE["week"][:20]), ["--time", "week", "--to", "1"], "another column, or --no-time"),
        (TABLE.assign(week=3), ["--groups", "week"], "--groups needs two"),
        (TABLE.assign(week=TABLE.index % 3), ["--groups", "week", "--to", "1"], "of task '1', but --groups needs two"),
        (TABLE, ["--warp", "4"], "--warp must be auto, none, or a power from 0 to 2"),
        (TABLE, ["--warp", "sqrt"], "--warp must be"),
        (TABLE, ["--warp", "0"], "is negative, which --warp 0 does not allow"),
        (TABLE, ["--solver", "quick"], "'quick'"),
        (TABLE, ["--device", "cuda:99"], "not available"),
        (TABLE, ["--to", "02"], "'02' is not a task"),
        (TABLE.assign(y=TABLE["y"].mask(TABLE["site"] == "1")), ["--to", "1"], "needs at least one"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_the_folder_whole(fitted, tmp_path, capsys, frame, more, message):
    frame.to_csv(tmp_path / "bad.csv", index=False)
    before = {path: path.stat().st_mtime_ns for path in fitted.rglob("*")}
    options = ["--target", "y", "--task", "site", "--out", fitted / "out", *more]
    assert run("transfer" if "--to" in more else "fit", tmp_path / "bad.csv", *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.stat().st_mtime_ns for path in fitted.rglob("*")} == before


def test_bad_input_to_predict(fitted, predict, tmp_path):
    assert "row 9, column 'site': '2' is not a task" in predict(fitted, changed("site", "2"), "--new-tasks", "refuse")
    assert "no column 'x'" in predict(fitted, TABLE.drop(columns="x"))
    assert "between 0 and 1" in predict(fitted, TABLE, "--coverage", "90")
    assert "--quantiles must lie between 0 and 1" in predict(fitted, TABLE, "--quantiles", "0.5", "1")
    assert "would replace an input" in predict(fitted, TABLE, "--out", tmp_path / "new.csv")
    assert "part of the model" in predict(fitted, TABLE, "--out", fitted / "out" / "model.pt")
    assert "not a folder written by" in predict(tmp_path, TABLE)
    shutil.copytree(fitted / "out", tmp_path / "out")
    (tmp_path / "out" / "model.pt").write_bytes(b"")
    assert "damaged" in predict(tmp_path, TABLE)


def test_only_the_first_rank_writes_and_prints(fitted, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    assert run("fit", fitted / "table.csv", "--target", "y", "--task", "site", "--out", tmp_path / "out") == 0
    assert not list(tmp_path.iterdir()) and capsys.readouterr() == ("", "")


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_gets_one_message_and_leaves_the_folder_whole(fitted, capsys, monkeypatch):
    def write(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", write)
    before = {path: path.read_bytes() for path in fitted.rglob("*") if path.is_file()}
    assert run("fit", fitted / "table.csv", "--target", "x", "--task", "site", "--out", fitted / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "No space left on device" in line
    assert {path: path.read_bytes() for path in fitted.rglob("*") if path.is_file()} == before


def test_output_that_cannot_encode_a_name_does_not_fail_the_run(tmp_path, monkeypatch):
    TABLE.assign(site=["北京", "Łódź"] * 30).rename(columns={"x": "温度"}).to_csv(tmp_path / "t.csv", index=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    assert run("fit", tmp_path / "t.csv", "--target", "y", "--task", "site", "--out", tmp_path / "out") == 0
    assert rb"\u5317\u4eac" in printed.getvalue() and "北京" in (tmp_path / "out" / "report.txt").read_text("utf-8")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_tuning_gives_its_status_and_leaves_nothing(fitted, tmp_path, monkeypatch, number):
    monkeypatch.setattr("torchmtl.training.events.EventLog.log_metrics", lambda *_, **__: signal.raise_signal(number))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        assert (
            run("fit", fitted / "table.csv", "--target", "y", "--task", "site", "--out", tmp_path / "out")
            == 128 + number
        )
    finally:
        signal.signal(signal.SIGINT, before)
    assert not list(tmp_path.iterdir())
