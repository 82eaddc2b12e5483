import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.text import Text

from tests.report.examples import AWKWARD, full_report, residuals
from torchmtl.report import Report, lettering


def test_lines_are_weighted_root_mean_squares_of_each_task():
    task, weight = torch.arange(60) % 3, torch.linspace(1, 5, 60).double()
    rows = replace(residuals(60), weight=weight)
    frame = Report.of_tasks(rows, task, ["a", "b", "c", "no rows"]).to_frame()
    assert frame["task"].tolist() == ["a", "b", "c"]
    for column, values in {"empirical": rows.fitted, "estimated": rows.held_out, "alone": rows.alone}.items():
        expected = [np.average(values[task == t] ** 2, weights=weight[task == t]) ** 0.5 for t in range(3)]
        np.testing.assert_allclose(frame[f"{column}_rmse"], expected)
    np.testing.assert_allclose(frame["gain"], 1 - frame["estimated_rmse"] / frame["alone_rmse"])
    assert set(frame["verdict"]) == {"helped"}


def test_json_is_strict_and_keeps_names():
    report = full_report(AWKWARD, rows=1)
    content = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert [line["task"] for line in content["tasks"]] == content["correlations"]["tasks"] == AWKWARD
    assert content["tasks"][0]["gain_low"] is None
    assert content["overall"]["estimated_rmse"] == report.overall.estimated_rmse
    assert content["source_weights"] == {"北京": 0.75, "a/b": 0.25}


def test_the_table_keeps_one_aligned_line_per_task():
    lines = str(full_report(AWKWARD)).splitlines()
    assert lines[6].startswith(r"two\nlines") and lines[8].startswith("(all)")
    assert lines[1].index(" 20 ") + 2 == lines[2].index(" 20 ") == lines[0].index("rows") + 1
    assert lines[-1] == "Column 'id' was ignored."


def test_a_long_table_shows_the_extremes():
    report = full_report([f"school {number}" for number in range(139)])
    text, ranked = str(report), report.to_frame().sort_values("gain")["task"]
    assert len(text.splitlines()) < 62 and "(89 more)" in text
    assert f"{ranked.iloc[0]} " in text and f"{ranked.iloc[-1]} " in text


def test_rows_that_were_not_assessed_are_passed_over():
    rows = residuals(10)
    report = Report.of_target(replace(rows, held_out=torch.where(torch.arange(10) < 4, rows.held_out, math.nan)))
    assert report.overall.estimated_rmse == pytest.approx(rows.held_out[:4].square().mean().sqrt().item())
    assert len(report.held_out.observed) == 4
    unknown = Report.of_target(replace(rows, held_out=rows.y * math.nan))
    assert unknown.verdict == "no clear difference" and "too few rows" in str(unknown)
    assert list(unknown.figures()) == ["errors", "gain", "predicted_vs_observed"]


@pytest.mark.filterwarnings("error")
def test_plots_draw_any_name_without_missing_glyphs(tmp_path):
    report = full_report(AWKWARD)
    paths = report.save_plots(tmp_path / "new")
    names = ["errors", "gain", "predicted_vs_observed", "task_correlations", "source_weights", "response_curves"]
    assert [path.stem for path in paths] == names
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in paths)
    assert r"$\oops{$" in [label.get_text() for label in report.figures()["gain"].axes[0].get_yticklabels()]


def test_a_name_that_no_font_has_is_written_as_code_points(monkeypatch):
    monkeypatch.setattr(lettering, "_installed", list)
    assert lettering.letter(Text(), "北京 2") == r"\u5317\u4eac 2"
    assert lettering.letter(Text(), "Zürich") == "Zürich"
