import subprocess
import sys

import pytest

from torchmtl.cli import main
from torchmtl.cli.options import as_yaml, parse


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "torchmtl", "fit", "--help"], capture_output=True, text=True
    )
    imported = {line.rsplit("|", 1)[-1].strip() for line in result.stderr.splitlines()}
    assert "--target" in result.stdout and "argparse" in imported
    assert not imported & {"torch", "numpy", "pandas", "yaml"}


def test_a_config_keeps_text_and_yields_to_the_command_line(tmp_path):
    for name in ("b.csv", "a.csv"):
        (tmp_path / name).touch()
    config = tmp_path / "run.yaml"
    config.write_text(
        f"tables: {tmp_path}/*.csv\ntarget: no\ntask-from-file: true\nto: 01\nfeatures: [a, 1e-3]\nout: x"
    )
    _, options = parse(["transfer", "--config", str(config), "--out", str(tmp_path / "y")])
    assert options.tables == [str(tmp_path / "a.csv"), str(tmp_path / "b.csv")]
    assert (options.target, options.to, options.features) == ("no", "01", ["a", "1e-3"])
    assert options.task_from_file is True and options.out == str(tmp_path / "y")
    config.write_text(as_yaml(options))
    assert parse(["transfer", "--config", str(config)])[1] == options


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("taget: y", "unknown key 'taget'. Did you mean 'target'"),
        ("target: [a, b]", "must be one value"),
        ("decimal: dot", "one of 'point', 'comma'"),
        ("target: [", "not valid YAML"),
        ("", "one option per line"),
        ("target: y", "fit needs TABLE, --out, --task"),
        ("{tables: [a, ./a], target: y, task: t, out: o}", "named twice"),
    ],
)
def test_a_faulty_config(tmp_path, capsys, text, message):
    (tmp_path / "run.yaml").write_text(text)
    assert main(["fit", "--config", str(tmp_path / "run.yaml")]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "words", "expected"),
    [("time: day", ["--no-time"], (None, True)), ("no-time: true", ["--time", "day"], ("day", None))],
)
def test_the_command_lines_choice_of_time_overrides_the_configs(tmp_path, line, words, expected):
    (tmp_path / "run.yaml").write_text(f"tables: a\ntarget: y\ntask: t\nout: o\n{line}")
    _, options = parse(["fit", "--config", str(tmp_path / "run.yaml"), *words])
    assert (options.time, options.no_time) == expected


@pytest.mark.parametrize(
    ("words", "task", "tables"),
    [
        ("--task site a.csv", ["site"], ["a.csv"]),
        ("--task site plain b.dat", ["site"], ["plain", "b.dat"]),
        ("--task plain *.dat", ["plain"], ["b.dat"]),
        ("--task=site plain", ["site"], ["plain"]),
        ("--task school pupil a.csv", ["school", "pupil"], ["a.csv"]),
        ("a.csv --task school plain", ["school", "plain"], ["a.csv"]),
        ("a.csv --task school --task pupil", ["pupil"], ["a.csv"]),
        ("--config run.yaml", ["site"], ["c.csv"]),
        ("--config run.yaml --task school pupil", ["school", "pupil"], ["c.csv"]),
        ("--config run.yaml --task school plain", ["school"], ["plain"]),
    ],
)
def test_task_takes_several_columns_and_tables_may_follow_it(tmp_path, monkeypatch, words, task, tables):
    monkeypatch.chdir(tmp_path)
    for name in ("plain", "b.dat"):
        (tmp_path / name).touch()
    (tmp_path / "pupil").mkdir()
    (tmp_path / "run.yaml").write_text("tables: c.csv\ntask: site")
    _, options = parse(["fit", *words.split(), "--target", "y", "--out", "o"])
    assert (options.task, options.tables) == (task, tables)
    (tmp_path / "run.yaml").write_text(as_yaml(options))
    assert parse(["fit", "--config", "run.yaml"])[1].task == task
    if len(task) == 1:
        assert parse(["transfer", "--config", "run.yaml", "--to", "a"])[1].task == task[0]
