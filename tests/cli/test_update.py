"""`torchmtl update`."""

import errno
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import torchmtl as tm
from tests.cli.shops import arguments, contents, sales
from tests.fixtures.format2 import write_tables as format2
from tests.fixtures.format3 import write as format3
from torchmtl.cli import repeats, updating

NEW = sales(18, 1)
only_fit = pytest.mark.parametrize("folder", ["fit"], indirect=True)


def predictions(command, folder, table=NEW):
    return command("predict", folder, table).frame["prediction"].dropna()


def test_it_equals_the_library_and_leaves_nothing_stale(folder, command, tmp_path):
    (folder / "notes.txt").write_text("mine")
    before, (own, task) = contents(folder), arguments(model := tm.load(folder / "model.pt"), NEW)
    model.update(own, own["y"], **task, groups=own["lot_id"], sample_weight=own["w"])
    assert f"Added {len(own)} rows" in command("update", folder, NEW).out
    np.testing.assert_allclose(predictions(command, folder), model.predict(own, **task))
    sales(6, 2).to_csv(tmp_path / "more.csv", index=False)
    assert not command("update", folder, tmp_path / "more.csv").status
    after = contents(folder)
    described = [name for name in before if name.startswith(("report", "plots", "tensorboard"))]
    assert all(name not in after and after[f"at-fit/{name}"] == before[name] for name in described)
    assert after["notes.txt"] == b"mine" and after["updates.txt"].count(b"Added") == 2
    assert not command("transfer" if not task else "fit", "--config", folder / "config.yaml").status
    assert "from 84 rows" in (folder / "report.txt").read_text() and not (folder / "at-fit").exists()


def test_out_leaves_the_first_folder_as_it_was(folder, command, tmp_path):
    before = contents(folder)
    NEW.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "c.yaml").write_text(f"model: {folder}\ntables: {tmp_path / 't.csv'}\nout: {tmp_path / 'next'}")
    assert not command("update", "--config", tmp_path / "c.yaml").status
    assert contents(folder) == before and f"out: {tmp_path / 'next'}" in (tmp_path / "next" / "config.yaml").read_text()
    command("update", folder, NEW)
    np.testing.assert_array_equal(predictions(command, tmp_path / "next"), predictions(command, folder))


def test_rows_are_never_counted_twice_unasked(folder, command, tmp_path):
    grown, once = pd.concat([sales(60, 0), NEW]), tmp_path / "once"
    command("update", folder, NEW, "--out", once)
    assert "--repeats skip" in command("update", folder, grown).err
    assert not command("update", folder, grown, "--repeats", "skip").status
    np.testing.assert_allclose(predictions(command, folder), predictions(command, once))
    assert "tables:" not in (folder / "config.yaml").read_text()
    before = contents(folder)
    NEW[::-1].to_parquet(tmp_path / "same.pq", index=False)
    assert "already has" in (result := command("update", folder, tmp_path / "same.pq")).err and result.status == 1
    assert "stays as it is" in command("update", folder, NEW, "--repeats", "skip").out
    assert contents(folder) == before
    assert "taken for new measurements" in command("update", folder, NEW, "--repeats", "add").err
    assert not np.allclose(predictions(command, folder), predictions(command, once))


def test_rows_of_few_values_may_repeat_by_chance():
    rng = np.random.default_rng(0)
    known, new = rng.integers(0, 400, 200), rng.integers(0, 400, 50)
    assert (seen := repeats.repeated(new, known)).any() and not repeats.beyond_chance(seen, known)
    for again in (known[:50], np.r_[known, rng.integers(0, 400, 500)]):
        assert repeats.beyond_chance(repeats.repeated(again, known), known)
    assert repeats.repeated(np.array([1, 2, 1, 1]), np.array([1, 1, 3])).tolist() == [True, False, True, False]


@only_fit
def test_a_new_task_is_accepted_but_a_near_spelling_only_on_request(folder, command):
    assert "New in 'shop': 'Oslo'" in command("update", folder, table := sales(6, 1, ["Oslo"])).out
    assert not command("predict", folder, table).err
    assert "row 2, column 'shop': 'Olso' is new" in command("update", folder, table := sales(6, 2, ["Olso"])).err
    assert not command("update", folder, table, "--new-tasks", "accept").status
    model = tm.load(folder / "model.pt")
    assert model.tasks_[3:] == ["Oslo", "Olso"] and model.unknown_task == "error"


@only_fit
def test_it_says_once_that_a_fresh_fit_is_due(folder, command):
    for seed in (1, 2):
        result, due = command("update", folder, sales(90, seed)), tm.load(folder / "model.pt").refit_due_
        assert result.err.count(due) == 1 and "Warning" not in result.err and "--config" in result.err


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (NEW.drop(columns="y"), "no column 'y'"),
        (NEW.drop(columns="w"), "no column 'w'"),
        (NEW.drop(columns="lot_id"), "no column 'lot_id'"),
        (NEW.assign(y=None), "has a value of 'y'"),
        (NEW.assign(y=[-9999, *NEW["y"][1:]]), "--missing -9999"),
        (NEW.assign(y="high"), "row 2, column 'y': 'high' is not a number"),
        (NEW.assign(w=-1), "a weight must be"),
        (NEW.assign(shop=[None, *NEW["shop"][1:]]), "row 2, column 'shop' is empty"),
        (pd.concat([NEW, NEW[:1].assign(shop="Total", y=NEW["y"].sum())]), "marks a sum"),
    ],
)
def test_bad_input_changes_nothing(folder, command, table, message):
    before, result = contents(folder), command("update", folder, table)
    assert result.status == 1 and message in result.err.splitlines()[-1] and contents(folder) == before


@only_fit
def test_a_full_disk_and_a_second_update_at_once_lose_nothing(folder, command, monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def other(*_):
        (folder / "columns.json").write_text(json.dumps(json.loads(before["columns.json"]) | {"updates": 1}))

    before = contents(folder)
    monkeypatch.setattr(updating, "_write_config", full)
    assert "No space left" in command("update", folder, NEW).err and contents(folder) == before
    monkeypatch.setattr(updating, "_write_config", other)
    assert "Another command changed" in command("update", folder, NEW).err
    assert contents(folder)["model.pt"] == before["model.pt"] and len(list(tmp_path.iterdir())) == 2


def test_files_as_tasks(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["lyon", "nice", "lyon_week2", "oslo"]):
        sales(12, seed, [name[:4]])[["price", "kind", "y"]].to_csv(f"{name}.csv", index=False)
    assert not command("fit", "lyon.csv", "nice.csv", "--target", "y", "--task-from-file", "--out", "run").status
    assert "spelt much like 'lyon'. Give --label" in command("update", "run", "lyon_week2.csv").err
    assert not command("update", "run", "lyon_week2.csv", "--label", "lyon").status
    assert "New in 'task': 'oslo'" in command("update", "run", "oslo.csv").out
    totals = command("predict", "run", "lyon.csv", "oslo.csv", "--total-by", "task").frame
    assert totals["task"].tolist() == ["lyon", "oslo"]
    assert set(command("suggest", "run", "lyon.csv", "oslo.csv", "--count", 24).frame["task"]) == {"lyon", "oslo"}


def test_it_loads_nothing_that_only_a_report_needs(folder, tmp_path):
    NEW.to_csv(tmp_path / "t.csv", index=False)
    code = "import sys; from torchmtl.cli import main; assert not main(sys.argv[1:])\n"
    code += "assert not {'lightning', 'matplotlib', 'tensorboard'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, "update", folder, tmp_path / "t.csv"], check=True, capture_output=True)


@pytest.mark.parametrize("name", ["format2/fit-folder", "format2/transfer-folder", "format3/fit-folder"])
def test_every_command_takes_a_folder_of_an_earlier_format(command, tmp_path, name):
    folder = shutil.copytree(format2.FOLDER.parent / name, tmp_path / "run")
    table, target = (format2.TABLE[:12], "y") if "format2" in name else (format3.FRAME[:12], "sales")
    table = table.assign(**{target: table[target] + 0.5})

    def error():
        output = command("predict", folder, table).frame
        return (output["prediction"] - output[target]).abs().mean()

    before = error()
    for words in (["predict", "--total"], ["explain"], ["suggest"], ["evaluate", "--target", target]):
        assert not command(words[0], folder, table, *words[1:]).status
    assert "Name it with --target" in command("update", folder, table).err
    assert "earlier version" in command("update", folder, table, "--target", target).err
    assert error() < before
    assert "already has" in command("update", folder, table).err


def test_an_earlier_folders_config_names_its_columns_and_tables(folder, command, shop_folders, tmp_path):
    command("update", folder, NEW, "--out", tmp_path / "today")
    layout = json.loads((folder / "columns.json").read_text())
    (folder / "columns.json").write_text(json.dumps({key: layout[key] for key in ("task", "tasks", "to", "columns")}))
    for name in ("fingerprints.npy", ".torchmtl-files"):
        (folder / name).unlink()
    assert not command("update", folder, NEW).status and not (folder / "report.txt").exists()
    np.testing.assert_allclose(predictions(command, folder), predictions(command, tmp_path / "today"))
    assert "was fitted on" in command("update", folder, shop_folders / "sales.csv").err


def test_the_fits_rows_are_recognised_in_columns_of_every_kind(command, tmp_path):
    out, options = tmp_path / "run", [*format2.OPTIONS, "--first-year", "2000"]
    format2.TABLE.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    assert not command("fit", tmp_path / "t.csv", *options, "--out", out).status
    assert "already has 20 of these 20 rows" in command("update", out, format2.TABLE[:20]).err


@pytest.mark.parametrize("folder", ["transfer"], indirect=True)
def test_a_transfer_never_takes_other_tasks_rows_for_its_own(folder, command, tmp_path):
    NEW[:3].drop(columns="shop").to_csv(tmp_path / "bare.csv", index=False)
    assert "bare.csv has no column 'shop'" in command("update", folder, NEW, tmp_path / "bare.csv").err
    assert "'Lyno' (did you mean 'Lyon'?). To insist" in command("update", folder, NEW.assign(shop="Lyno")).err
    assert "Passed over 12 rows of '=Nice', 'Paris'" in command("update", folder, NEW).err
