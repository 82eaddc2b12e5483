import signal
from pathlib import Path

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from experiments.command import main
from experiments.penalties import Penalties

CONFIGS = Path(__file__).parents[2] / "configs"


def run(out, *overrides):
    small = ["repeats=3", "tasks=[2,3]", "rows=[4,5]", "test_rows=5"]
    return main([str(CONFIGS / "ijcai16_fig2.yaml"), *small, *overrides, "--out", str(out)])


def results(out):
    return (out / "ijcai16_fig2" / "results.csv").read_bytes()


def logged(out):
    """What TensorBoard would read now: one method's (step, value) pairs, and the steps of the figure."""
    events = EventAccumulator(str(out / "ijcai16_fig2" / "tensorboard")).Reload()
    scalars = [events.Scalars(tag) for tag in events.Tags()["scalars"] if tag.endswith("by repeat/pairwise")]
    figures = [event.step for tag in events.Tags()["images"] for event in events.Images(tag)]
    return sorted((event.step, event.value) for series in scalars for event in series), figures


@pytest.mark.parametrize(("seconds", "figures"), [(0, [0, 1]), (1e6, [0])])
def test_each_repeat_is_in_tensorboard_before_the_next_starts(tmp_path, monkeypatch, seconds, figures):
    seen, repeat = [], Penalties.repeat
    monkeypatch.setattr("experiments.running.REDRAW_SECONDS", seconds)
    monkeypatch.setattr(Penalties, "repeat", lambda self, batch: seen.append(logged(tmp_path)) or repeat(self, batch))
    assert run(tmp_path) == 0
    table = pd.read_csv(tmp_path / "ijcai16_fig2" / "results.csv").query("method == 'pairwise'")
    means = table.groupby(["repeat", "panel"])["value"].mean()
    expected = [(step, pytest.approx(value)) for step in range(3) for value in sorted(means[step])]
    assert seen == [([], []), (expected[:2], [0]), (expected[:4], figures)]
    assert logged(tmp_path) == (expected, [*figures, 2])


def test_a_run_that_ended_no_repeat_does_not_claim_its_folder(tmp_path):
    assert run(tmp_path, "lambda_s=-1") == 1
    assert run(tmp_path) == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes_to_the_same_bytes(tmp_path, monkeypatch, capsys, stop):
    assert run(tmp_path / "whole") == 0
    calls, repeat, handler = [], Penalties.repeat, signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted_once(self, batch):
        calls.append(batch)
        if len(calls) == 3:
            signal.raise_signal(stop)
        return repeat(self, batch)

    monkeypatch.setattr(Penalties, "repeat", interrupted_once)
    assert run(tmp_path / "cut") == 130
    assert "resume" in capsys.readouterr().err
    (events,) = tmp_path.glob("cut/*/tensorboard/events.*")
    events.rename(events.with_name("events.out.tfevents.0"))  # names give the order, but only to the second
    assert run(tmp_path / "cut") == 0
    assert logged(tmp_path / "cut")[0] == logged(tmp_path / "whole")[0]
    assert len(calls) == 4 and results(tmp_path / "cut") == results(tmp_path / "whole")
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


def test_other_settings_change_the_results_and_overwrite_nothing(tmp_path, capsys):
    assert run(tmp_path / "a") == 0
    before = results(tmp_path / "a")
    assert run(tmp_path / "a", "seed=1") == 1
    assert "other settings" in capsys.readouterr().err
    assert run(tmp_path / "b", "seed=1") == 0
    assert results(tmp_path / "a") == before != results(tmp_path / "b")


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("ijcai16_fig2", "repeets=2", "repeets"),
        ("ijcai16_fig2", "noise=loud", "noise"),
        ("ijcai16_fig2", "tasks=5", "tasks"),
        ("ijcai16_fig2", "tasks=[5,", "ijcai16_fig2.yaml"),
        ("ijcai16_fig2", "repeats=0", "at least 1"),
        ("ijcai16_fig2", "experiment=penalty", "Did you mean 'penalties'"),
        ("ijcai16_fig4", "data.nmae=posts", "data.nmae"),
        ("ijcai16_fig4", "data.posts=mine.csv", "data.name=posts"),
        ("ijcai16_fig4", "labels=[31]", "from 2 to 29"),
        ("ijcai16_fig4", "target=Paris", "two of the cities"),
        ("school", "seed=1", "put it in"),
        ("absent", "seed=1", "absent.yaml"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(tmp_path, capsys, name, override, message):
    assert main([str(CONFIGS / f"{name}.yaml"), override, "--data", str(tmp_path), "--out", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not any(tmp_path.iterdir())
