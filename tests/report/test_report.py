import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.text import Text

from tests.report.examples import AWKWARD, full_report, residuals
from torchmtl.report import Report, UseRisk, Variation, lettering
from torchmtl.training.tensorboard import _markdown, log_report, scalars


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


def words(report):
    """All that is printed, drawn or written to TensorBoard's text page."""
    drawn = [text.get_text() for figure in report.figures().values() for text in figure.findobj(Text)]
    return " ".join([str(report), _markdown(report), *drawn]).lower()


@pytest.mark.filterwarnings("error")
def test_a_report_without_held_out_rows_claims_nothing(tmp_path):
    rows = replace(residuals(60), held_out=torch.full((60,), math.nan))
    use = UseRisk.of("future", rows.held_out, rows.held_out, torch.ones(60))
    report = Report.of_tasks(rows, torch.arange(60) % 3, "abc", method="Estimated RMSE is from folds.", uses=[use])
    assert not re.search("estimated|gain|helped|no clear|alone|nan|later", words(report))
    assert {report.verdict, *report.to_frame()["verdict"]} == {"not assessed"}
    assert json.loads(report.to_json())["overall"]["estimated_rmse"] is None
    log_report(report, tmp_path)
    assert b"stimated" not in b"".join(path.read_bytes() for path in tmp_path.rglob("events*"))


@pytest.mark.filterwarnings("error")
def test_measured_errors_are_called_so():
    report = Report.of_target(residuals(30), measured=True, uses=[UseRisk("given", 30, 0.3, 0.9)])
    assert "estimated" not in words(report) and "measured RMSE" in str(report) and "the rows given" in str(report)
    assert scalars(report)[0]["risk/estimated_rmse"] == report.overall.estimated_rmse and report.to_dict()["measured"]


def test_shares_are_printed_briefly_drawn_and_logged():
    shares = {f"x/{n}": n / 4950 for n in range(100)}
    report = Report.of_target(residuals(30), importances=shares, variation=Variation(0.5, 0.3, 0.2))
    assert "x/99 2%" in str(report) and "x/94" not in str(report) and "noise 20%" in str(report)
    assert report.to_dict()["importances"] == shares and report.to_dict()["variation"]["own"] == 0.3
    assert {"importances", "variation"} < set(report.figures())
    assert (
        scalars(report)[1]["share_of_importance/x%2F99"] == 0.02
        and scalars(report)[1]["share_of_variation/shared"] == 0.5
    )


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
