"""Every config at a small size, with generated files in place of the public data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from experiments.claims import lower
from experiments.command import main
from experiments.config import load
from tests.datasets import stand_ins

CONFIGS = Path(__file__).parents[2] / "configs"
AIR = ["repeats=1", "days=12", "labels=[5]", "data.verify=false"]
SMALL = {
    "ijcai16_fig2": ["repeats=8", "tasks=[5,10]", "rows=[5,20]"],
    "ijcai16_fig3": ["repeats=25", "target_rows=[15,20]", "terms=100"],
    "uai15_fig3to6": ["repeats=3", "labels=[10,20]", "source_rows=50"],
    "ijcai16_fig4": AIR,
    "uai15_fig7to9_cities": [*AIR, "labels=[2,5]"],
    "uai15_fig7to9_stations": AIR,
    "movie_reviews": [*AIR, "cities=[Rhodes,Berardinelli]"],
    "school": ["repeats=2", "data.verify=false"],
    "jura": ["data.verify=false"],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return stand_ins.write(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def ran(tmp_path_factory, data):
    out = tmp_path_factory.mktemp("runs")

    def folder(name):
        if not (out / name).exists():
            assert main([str(CONFIGS / f"{name}.yaml"), *SMALL[name], "--data", str(data), "--out", str(out)]) == 0
        return out / name

    return folder


def means(folder):
    return pd.read_csv(folder / "results.csv").groupby(["method", "panel", "x"])["value"].mean()


@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.glob("*.yaml")))
def test_each_config_writes_everything(ran, data, name):
    folder = ran(name)
    written = {"config.yaml", "results.csv", "summary.csv", "claims.csv", "figure.png", "tensorboard"}
    assert {path.name for path in folder.iterdir()} == written
    results = pd.read_csv(folder / "results.csv")
    assert np.isfinite(results["value"]).all()
    assert not results.duplicated(["repeat", "panel", "x", "method"]).any()
    assert load(folder / "config.yaml") == load(CONFIGS / f"{name}.yaml", SMALL[name], str(data))
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    panel, method, x = results.loc[0, ["panel", "method", "x"]]
    rows = results[(results["panel"] == panel) & (results["method"] == method)]
    if name in ("school", "jura"):  # categories, which are not averaged
        rows, method = rows[rows["x"] == x], f"{method}, {x}"
    expected = rows.groupby("repeat")["value"].mean()
    assert [event.value for event in events.Scalars(f"{panel}, by repeat/{method}")] == pytest.approx(list(expected))
    assert events.Tags()["images"] == ["figure"]
    if "days=12" in SMALL[name]:
        assert results["data"].str.contains("not the papers' Weibo posts").all()
        for _, part in results.groupby("panel"):
            assert {"MultiTaskRegressor", "TransferRegressor"} <= set(part["method"])


def test_coupled_penalties_have_a_smaller_gap_and_central_equals_pairwise(ran):
    gap = means(ran("ijcai16_fig2"))
    assert (gap["pairwise"] < gap["temporal"]).all() and (gap["temporal"] < gap["independent"]).all()
    np.testing.assert_allclose(gap["central"], gap["pairwise"], atol=1e-10)


def test_a_smoother_offset_transfers_better(ran):
    risk = means(ran("ijcai16_fig3")).groupby("method").mean()
    assert risk["transfer, γ = 2.25"] < risk["transfer, γ = 1.75"] < risk["transfer, γ = 1.25"] < risk["target only"]


def test_smooth_shifts_transfer(ran):
    error = means(ran("uai15_fig3to6"))
    for method, panel in [("pointwise CDM", "Figure 3, scale and shift"), ("Offset", "Figure 4, linear offset")]:
        assert max(error[method, panel, 10], error["TransferRegressor", panel, 10]) < error["target only", panel, 10]


def test_cdm_cannot_follow_a_target_rougher_than_its_source(ran):
    error = means(ran("uai15_fig3to6"))[:, "Figure 6, rough offset", 20]
    assert min(error["printed CDM"], error["pointwise CDM"]) > error["target only"]


def test_school_explains_less_within_schools_than_in_total(ran):
    explained = means(ran("school"))["MultiTaskRegressor", "Test pupils"]
    assert 90 < explained["within schools"] < explained["of the total"] < 100


def test_held_out_labels_reach_no_model(data, monkeypatch):
    study, seen = load(CONFIGS / "uai15_fig7to9_cities.yaml", AIR, str(data)), []
    monkeypatch.setattr("experiments.air.squared_error", lambda predicted, y: seen.append(np.asarray(predicted)) or 0)
    (module := study.datamodule()).setup("test")
    window = next(iter(module.test_dataloader()))
    list(study.repeat(window))
    window.y[5:12] += 100
    list(study.repeat(window))
    np.testing.assert_array_equal(*np.split(np.array(seen), 2))


def test_own_posts_with_awkward_names(tmp_path):
    cities = ["北京", "=A1/$x^$"]
    table = pd.DataFrame({"city": np.repeat(cities, 8), "day": [*range(8)] * 2, "aqi": [40, 300, 60, 250] * 4})
    table.to_csv(tmp_path / "aqi.csv", index=False)
    table.assign(text=["蓝天白云", "雾霾严重", "天气很好", "雾霾太大"] * 4).to_csv(tmp_path / "posts.csv", index=False)
    files = [f"data.{name}={tmp_path / name}.csv" for name in ("posts", "aqi")]
    names = [f"cities={cities}", f"source={cities[0]}", f"target='{cities[1]}'"]
    options = ["data.name=posts", *files, *names, "repeats=1", "days=8", "labels=[6]", "--out", str(tmp_path)]
    assert main([str(CONFIGS / "ijcai16_fig4.yaml"), *options]) == 0
    error = means(tmp_path / "ijcai16_fig4")
    assert error["joint", "Joint learning", "6"] < 50
    assert list(error["joint", "Each task, all days"].index) == ["'=A1/$x^$", "北京"]


def test_a_verdict_needs_a_consistent_difference():
    base, wobble = pd.Series(np.arange(12.0)), np.linspace(0.1, 1, 12)
    changes = (-wobble, wobble, wobble * np.resize([1, -1], 12), 0)
    assert [lower("", base + change, base).verdict for change in changes] == ["held", "failed", "unclear", "unclear"]


def test_review_days_do_not_follow_the_order_of_the_files(data):
    rows = load(CONFIGS / "movie_reviews.yaml", AIR, str(data)).data.load().of("Rhodes")
    in_file = (np.arange(stand_ins.DAYS) % 5 / 4).tolist()
    assert rows.y.tolist() != in_file and sorted(rows.y) == sorted(in_file)
