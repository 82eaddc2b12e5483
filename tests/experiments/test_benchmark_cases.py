"""The suites' splits, peers and commands, on generated rows."""

import hashlib
import io
import pkgutil

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from experiments.benchmarks import cases, datasets, peers, suites
from experiments.benchmarks.best_peer import best_peer
from experiments.benchmarks.command import main
from experiments.benchmarks.rows import Rows
from experiments.benchmarks.transfer_peers import PEERS, Source
from experiments.benchmarks.worker import Result


def planes(folder=None):
    """Three tasks of 40, 40 and 80 rows, on one plane at different levels, without noise."""
    X, task = np.random.default_rng(0).normal(size=(160, 2)), np.repeat([0, 1, 2], [40, 40, 80])
    return Rows(X, 100 + X @ [3, -2] + 10 * task, task)


def in_this_process(method, imports, *parts):
    return Result(1, 1, 1, np.asarray(pkgutil.resolve_name(method)(*parts)))


@pytest.fixture(autouse=True)
def stand_in_cases(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHMTL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(cases.TRANSFER, "planes", (planes, 2, 0))


@pytest.mark.parametrize(
    ("per_task", "known", "tested"),
    [(5, [5] * 3, [25] * 3), (0.5, [20, 20, 40], [20, 20, 25]), (50, [30, 30, 50], [10, 10, 25])],
)
def test_a_split_takes_separate_rows_from_every_task(per_task, known, tested):
    train, test = cases.split(planes(), per_task, 0, test_per_task=25)
    assert np.bincount(train.task).tolist() == known and np.bincount(test.task).tolist() == tested
    assert not set(train.y) & set(test.y)


def test_more_target_labels_leave_the_source_as_it_is():
    (source, few, _), (same, more, test) = (cases.transfer_case("planes", None, labels, 3) for labels in (5, 10))
    assert np.array_equal(source.X, same.X) and np.array_equal(few.y, more.y[:5])
    assert set(source.task) == {2} and sorted([*more.y, *test.y]) == sorted(planes().y[:40])


def test_the_best_peer_of_parallel_planes_is_the_pooled_linear_one():
    best, error = best_peer([cases.split(planes(), 20, 0)], [peers.boosted_trees, peers.pooled_linear])
    assert best is peers.pooled_linear and error < 1e-3


def test_transfer_peers_predict_in_the_labels_units():
    rows, target, test = cases.transfer_case("planes", None, 10, 0)
    source = Source(rows)
    np.testing.assert_allclose(PEERS["target_mean"].predict(source, target, test), target.y.mean())
    np.testing.assert_allclose(PEERS["source_only"].predict(source, target, test), test.y + 20, atol=1)
    np.testing.assert_allclose(PEERS["source_plus_offset"].predict(source, target, test), test.y, atol=1)


def test_sarcos_has_a_task_for_each_torque(tmp_path, monkeypatch):
    table, file = np.arange(56.0).reshape(2, 28), io.BytesIO()
    savemat(file, {"sarcos_inv_test": table})
    (tmp_path / "sarcos_inv_test.mat").write_bytes(file.getvalue())
    monkeypatch.setitem(datasets.SARCOS.checksums, "sarcos_inv_test.mat", hashlib.sha256(file.getvalue()).hexdigest())
    rows = datasets.sarcos(tmp_path)
    third = rows.take(rows.task == 2)
    assert np.array_equal(third.X, table[:, :21]) and np.array_equal(third.y, table[:, 23])


def test_transfer_accuracy_compares_with_the_named_peers(capsys):
    words = "transfer_accuracy --cases planes --labels 10 --seeds 0 0 --peers target_mean source_only"
    assert main(words.split()) == 0
    _, target, test = cases.transfer_case("planes", None, 10, 0)
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("planes"))
    assert line.split()[-2:] == [str(np.sqrt(np.mean((test.y - target.y.mean()) ** 2)).round(3)), "target_mean"]


def test_calibration_prints_a_line_for_each_case(capsys):
    assert main(["calibration", "--cases", "planes", "--seeds", "1", "--full-seeds", "0"]) == 0
    assert capsys.readouterr().out.startswith("planes: coverage ")


def test_months_gives_the_coverage_of_the_product_alone(monkeypatch):
    monkeypatch.setattr(cases, "months_case", lambda folder, seed: cases.split(planes(), 20, seed))
    monkeypatch.setattr(suites, "measure", in_this_process)
    records = suites.Suites(None).months()
    ours, trees = next(records), next(records)
    assert ours["rmse"] < trees["rmse"] and ours["coverage"] > 0.5 and "coverage" not in trees


def test_held_out_rows_lie_in_known_episodes_and_new_ones_do_not():
    train, known, new = cases.episodes_case(240)
    assert (len(train.y), len(known.y)) == (240, 20) and not set(train.y) & set(known.y)
    gaps = [np.linalg.norm(test.X[:, None] - train.X, axis=2).min(1) for test in (known, new)]
    assert gaps[0].max() < 0.3 < np.median(gaps[1])


def test_new_episodes_are_harder_than_known_ones(monkeypatch):
    monkeypatch.setattr(suites, "EPISODE_SIZES", [240])
    monkeypatch.setattr(cases, "NEW_EPISODES", 20)
    known, new = suites.Suites(None).episodes()
    assert known["rmse"] < 0.3 < new["rmse"] and 0.5 < new["coverage"] <= 1


def test_the_dated_suite_predicts_the_twelfth_month(monkeypatch):
    X, y, task = planes()
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "timestamp": pd.date_range("2013-03-01", periods=160, freq="3D")})
    monkeypatch.setattr(datasets, "beijing_dated", lambda folder: Rows(frame, y, task))
    train, test = cases.dated_case(None, timestamp=True)
    assert train.X.timestamp.max().strftime("%Y-%m") == "2014-01"
    assert set(test.X.timestamp.dt.strftime("%Y-%m")) == {"2014-02"}
    assert list(cases.dated_case(None, timestamp=False)[0].X) == ["a", "b"]
    assert [record["rmse"] < 1 for record in suites.Suites(None).dated()] == [True, True]


def test_missing_data_says_what_to_fetch_and_where_to_put_it(tmp_path, capsys):
    assert main(["hard", "--data", str(tmp_path)]) == 1
    assert f"Fetch {datasets.CORN.url} and put it in {tmp_path}" in capsys.readouterr().err


def test_a_folder_in_place_of_a_suite_points_to_the_option(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path), "multitask"])
    assert "Give a folder of data sets as --data DIR" in capsys.readouterr().err
