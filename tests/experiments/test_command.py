import signal
from pathlib import Path

import pytest

from experiments.command import main
from experiments.penalties import Penalties

CONFIGS = Path(__file__).parents[2] / "configs"


def run(out, *overrides):
    small = ["repeats=3", "tasks=[2,3]", "rows=[4,5]", "test_rows=5"]
    return main([str(CONFIGS / "ijcai16_fig2.yaml"), *small, *overrides, "--out", str(out)])


def results(out):
    return (out / "ijcai16_fig2" / "results.csv").read_bytes()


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
    assert run(tmp_path / "cut") == 0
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
