import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from tests.datasets import stand_ins
from torchmtl.data import datasets
from torchmtl.data.datasets.modules import HoldOutDataModule, WindowDataModule


def test_aqi_follows_the_breakpoint_table():
    pm25 = [0, 35, 35.1, 55, 75, 115, 150, 200, 250, 350, 500, 900, np.nan]
    expected = [0, 50, 51, 75, 100, 150, 200, 250, 300, 400, 500, 500, np.nan]
    np.testing.assert_array_equal(datasets.aqi_from_pm25(pm25), expected)
    with pytest.raises(ValueError, match="-9999"):
        datasets.aqi_from_pm25([12, -9999])


def test_days_skip_sentinels_and_need_twenty_hours(tmp_path):
    path = next(stand_ins.write(tmp_path, stand_ins.five_cities).rglob("Guangzhou*"))
    table = pd.read_csv(path)
    table.loc[:3, ["DEWP", "HUMI"]] = -9999
    table.loc[24:28, "PM_US Post"] = np.nan
    table.to_csv(path, index=False, na_rep="NA")
    rows = datasets.load_five_cities(tmp_path, verify=False).of("Guangzhou")
    first = rows.X.iloc[0]
    assert (first["dew_point"], first["humidity"]) == pytest.approx((table["DEWP"][4], 50))
    assert first["northerly"] == pytest.approx((table["cbwd"][:24] == "NW").mean())
    assert rows.y[0] == datasets.aqi_from_pm25(table["PM_US Post"][:24].mean())
    assert np.isnan(rows.y).tolist() == [day == 1 for day in range(stand_ins.DAYS)]
    assert rows.day[1] == np.datetime64("2014-01-02")


def test_the_other_formats(tmp_path):
    stand_ins.write(tmp_path)
    stations = datasets.load_beijing_sites(tmp_path, verify=False)
    assert stations.X.shape == (12 * stand_ins.DAYS, 6) and "Dongsi" in stations.task
    school = datasets.load_school(tmp_path, verify=False)
    assert school.X.shape == (120, 3) and school.X.dtype == school.y.dtype == np.float64
    assert set(school.y - 30 * school.X[:, 0] - 5 * school.task) <= set(range(1, 9))
    assert [len(part["Cd"]) for part in datasets.load_jura(tmp_path, verify=False)] == [20, 8]
    reviews = datasets.load_movie_reviews(tmp_path, verify=False).of("Rhodes")
    assert reviews.y.tolist() == (reviews.X["text"].str.count("fine") / 4).tolist()
    with pytest.raises(ValueError, match="SHA-256"):
        datasets.load_school(tmp_path)


def daily():
    task, day = np.repeat(["a", "b", "c"], 22), np.tile(np.arange(22), 3)
    X, y = np.ones((66, 1)), np.arange(66.0)
    X[3], y[22 + 7], y[44:] = np.nan, np.nan, np.nan
    return datasets.TaskRows(X, y, task, day)


def batches(module):
    module.setup("test")
    return list(module.test_dataloader())


def test_windows_hold_the_same_complete_days_at_every_task():
    state = torch.get_rng_state()
    windows = batches(WindowDataModule(daily, ["b", "a"], days=10, repeats=2))
    for window, days in zip(windows, ([0, 1, 2, 4, 5, 6, 8, 9, 10, 11], list(range(12, 22))), strict=True):
        assert window.task.tolist() == ["b"] * 10 + ["a"] * 10
        assert sorted(window.day[:10]) == sorted(window.day[10:]) == days != window.day[:10].tolist()
        np.testing.assert_array_equal(window.y, window.day + 22 * (window.task == "b"))
    same, other = (batches(WindowDataModule(daily, ["b", "a"], days=10, repeats=2, seed=s))[1].y for s in (0, 1))
    assert same.tolist() == windows[1].y.tolist() != other.tolist()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("tasks", "message"), [(["A"], "Did you mean 'a'"), (["a", "c"], "0 complete days"), (["a", "a"], "only once")]
)
def test_impossible_windows_are_refused(tasks, message):
    with pytest.raises(ValueError, match=message):
        batches(WindowDataModule(daily, tasks, days=10))


def test_hold_out_splits_every_task():
    rows = datasets.TaskRows(np.zeros((24, 1)), np.arange(24), np.repeat([0, 1], [8, 16]))
    (train, test), (other, _) = batches(HoldOutDataModule(lambda: rows, repeats=2))
    assert np.bincount(train.task).tolist() == [6, 12]
    assert sorted([*train.y, *test.y]) == list(range(24))
    assert train.y.tolist() != other.y.tolist()


def test_loaders_do_not_import_lightning():
    code = "import sys, torchmtl.data.datasets; sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
