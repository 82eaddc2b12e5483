import errno
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import constraints, kernels, priors
from scipy import sparse

import torchmtl as tm
from tests.fixtures.format1.write import FOLDER, QUERIES, fits
from tests.fixtures.format2 import write as format2
from tests.fixtures.format2 import write_tables as tables
from tests.fixtures.format3 import write as format3
from tests.fixtures.format4 import write as format4
from tests.fixtures.format5 import write as format5
from tests.fixtures.format6 import write as format6
from torchmtl.estimator import Estimator
from torchmtl.transfer import baselines

rng = np.random.default_rng(0)
X, TASK = rng.uniform(0, 4, (36, 2)), np.arange(36) % 3
Y = np.sin(2 * X[:, 0]) + TASK + 0.1 * rng.standard_normal(36)
SPARSE = sparse.random(36, 500, density=0.05, format="csr", random_state=0)
NAMES = np.array(["Zürich", "北京", "=1"])[TASK]
FRAME = pd.DataFrame(
    {
        "x": np.where(np.arange(36) == 5, np.nan, X[:, 0]),
        "wind": pd.Categorical(rng.choice(["N", "S", "W"], 36)),
        "day": pd.date_range("2024-01-01", periods=36, freq="11D"),
        "post": [" ".join(rng.choice(["the", "sky", "is", "grey", "clear", "again", "today"], 8)) for _ in range(36)],
    }
)


class OwnKernel(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, diag=False, **params):
        return 1 / (1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag=diag, square_dist=True))


def krr(base=None, relation=None, **options):
    kernel = tm.MultiTaskKernel(base or tm.base_kernel("rbf", 0.7), relation or tm.CentralOffset(3, 0.02, 0.3))
    return tm.MultiTaskKRR(kernel, **options)


def moved(module):
    """`module` with its parameters away from the constructor's, so that losing them would show."""
    for parameter in module.parameters():
        parameter.data += 0.37
    return module


def cases():
    """By name, an unfitted model and its features and tasks."""
    relations = [
        tm.Independent(3, 0.02),
        tm.CentralOffset(3, 0.02, 0.0),
        tm.Pairwise(3, 0.02, 0.3),
        tm.Temporal(3, 0.02, 0.3),
        tm.Graph([[0, 2, 0], [2, 0, 1], [0, 1, 0]], 0.02, 0.3),
        tm.FixedRelation([[2, -1, 0], [-1, 2, 0], [0, 0, 1]]),
        moved(tm.LearnedRelation(3, 2)),
    ]
    product = kernels.MaternKernel(0.5, active_dims=[1]) * kernels.PeriodicKernel(ard_num_dims=2)
    wrapped = moved(kernels.ScaleKernel(product) + kernels.PolynomialKernel(2) + kernels.RQKernel()).double()
    summed = krr().kernel + krr(tm.base_kernel("linear", [1.0, 2.0]), tm.Independent(3)).kernel
    frozen = tm.CentralOffset(3, 0.5, 2.0).requires_grad_(False)
    return {
        **{type(relation).__name__: (krr(relation=relation), X, TASK) for relation in relations},
        "wrapped": (krr(wrapped, loss="per_task"), X, TASK),
        "summed": (tm.MultiTaskKRR(summed, [0.1, 0.2, 0.3]), X, TASK),
        "float32": (krr(ridge=torch.tensor(2.0), dtype=torch.float32), X, TASK),
        "sparse": (krr(), SPARSE, TASK),
        "frame": (tm.MultiTaskRegressor(), FRAME, NAMES),
        "sparse regressor": (tm.MultiTaskRegressor(), SPARSE, 10 * TASK),
        "named kernel": (tm.MultiTaskRegressor("matern52", unknown_task="shared"), X, NAMES),
        "given parts": (tm.MultiTaskRegressor(kernels.RQKernel(ard_num_dims=2), tm.Temporal(3)), X, NAMES),
        "frozen relation": (tm.MultiTaskRegressor(relation=frozen), X, TASK),
        "cells": (tm.MultiTaskRegressor(solver="cells"), X, NAMES),
    }


def answers(model, name):
    _, features, task = cases()[name]
    found = {"mean": model.predict(features, task), "solver": model.solver_}
    if isinstance(model, tm.MultiTaskRegressor):
        return found | {"std": model.predict_std(features, task), "tasks": repr(model.tasks_)}
    return found | {"held out": model.leave_one_out()}


@pytest.fixture(scope="module")
def round_trips(tmp_path_factory):
    """The folder of saved models, their answers, and the answers of a new process that loaded them."""
    folder, before = tmp_path_factory.mktemp("models"), {}
    for name, (model, features, task) in cases().items():
        tm.save(model.fit(features, Y, task), folder / name)
        before[name] = answers(model, name)
    code = (
        "import sys; from tests.test_persistence import *; folder = Path(sys.argv[1]); "
        "torch.save({name: answers(tm.load(folder / name), name) for name in cases()}, folder / 'after')"
    )
    subprocess.run([sys.executable, "-c", code, folder], check=True, cwd=Path(__file__).parents[1])
    return folder, before, torch.load(folder / "after")


@pytest.mark.parametrize("name", cases())
def test_a_new_process_gives_the_same_bits(round_trips, name):
    folder, before, after = round_trips
    assert after[name]["mean"].dtype == (torch.float32 if name == "float32" else torch.float64)
    for key, value in before[name].items():
        assert torch.equal(after[name][key], value) if torch.is_tensor(value) else after[name][key] == value, key
    assert torch.load(folder / name, weights_only=True)["format"] == 6


@pytest.mark.parametrize("labels", [None, 8, 50])
def test_a_loaded_model_tunes_nothing_for_its_intervals(labels, tmp_path, monkeypatch):
    x, y = np.r_[X, X + 0.05], np.r_[Y, Y + 0.1]
    model = (
        tm.TransferRegressor().fit(X, Y, x[:labels], y[:labels]) if labels else tm.MultiTaskRegressor().fit(X, Y, TASK)
    )
    tm.save(model, tmp_path / "m.pt")
    (twin := type(model)()).load_state_dict(model.state_dict())
    monkeypatch.delattr("torchmtl.gp.tuning.Tuner.tune")
    monkeypatch.delattr("torchmtl.gp.solution.leave_one_out")
    monkeypatch.delattr("torchmtl.transfer.evidence.Evidence.held_out")
    for loaded in (tm.load(tmp_path / "m.pt"), twin):
        assert torch.equal(torch.stack(loaded.predict_interval(X)), torch.stack(model.predict_interval(X)))


def test_frozen_parameters_stay_frozen(round_trips):
    assert not any(p.requires_grad for p in tm.load(round_trips[0] / "frozen relation").relation.parameters())
    assert all(p.requires_grad for p in tm.load(round_trips[0] / "given parts").relation.parameters())


@pytest.mark.parametrize(
    "make",
    [
        OwnKernel,
        lambda: kernels.RBFKernel(lengthscale_constraint=constraints.Interval(0.1, 9)),
        lambda: kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(2, 1)),
    ],
    ids=["subclass", "constraint", "prior"],
)
@pytest.mark.parametrize(("wrap", "part"), [(krr, "kernel.base_kernel"), (tm.MultiTaskRegressor, "kernel")])
def test_a_users_kernel_is_passed_back(tmp_path, make, wrap, part):
    model = wrap(moved(make())).fit(X, Y, TASK)
    tm.save(model, tmp_path / "model")
    with pytest.raises(ValueError, match=f"your own .*parts={{'{part}'"):
        tm.load(tmp_path / "model")
    with pytest.raises(ValueError, match="Check that `parts` match"):
        tm.load(tmp_path / "model", parts={part: kernels.LinearKernel()})
    assert torch.equal(tm.load(tmp_path / "model", parts={part: make()}).predict(X), model.predict(X))


@pytest.fixture
def saved(tmp_path):
    tm.save(krr().fit(X, Y, TASK), tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_refused(saved, share):
    os.truncate(saved, int(share * saved.stat().st_size))
    with pytest.raises(ValueError, match="model.pt is damaged"):
        tm.load(saved)


def test_a_flipped_bit_is_refused_or_changes_nothing(saved):
    whole, expected, refused = saved.read_bytes(), tm.load(saved).predict(X), 0
    for position in range(0, len(whole), 23):
        content = bytearray(whole)
        content[position] ^= 1 << position % 8
        saved.write_bytes(content)
        try:
            assert torch.equal(tm.load(saved).predict(X), expected)  # the bit was in padding
        except ValueError as error:
            assert "model.pt is damaged" in str(error)
            refused += 1
    assert refused > len(whole) / 23 / 2


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("x,y\n1,2\n"),
        lambda path: zipfile.ZipFile(path, "w").close(),
        lambda path: torch.save(torch.ones(3), path),
        lambda path: torch.save(torch.nn.Linear(1, 1).state_dict(), path),
        lambda path: torch.save(torch.nn.Linear(1, 1), path),
    ],
    ids=["text", "zip", "tensor", "state_dict", "pickled module"],
)
def test_a_foreign_file_is_refused(saved, write):
    write(saved)
    with pytest.raises(ValueError, match="is not a torchmtl model"):
        tm.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 7}, "has format 7, .* Upgrade"),
        ({"state": {}}, "is damaged"),
        ({"digest": None}, "is damaged"),
        ({"format": 2, "digest": None, "state": {}}, "does not hold a whole"),
        ({"format": 2, "digest": None, "model": {"class": "load", "arguments": {}}}, "does not hold a whole"),
    ],
)
def test_a_later_format_or_partial_content_is_refused(saved, change, message):
    torch.save(torch.load(saved) | change, saved)
    with pytest.raises(ValueError, match=message):
        tm.load(saved)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no model file at .*absent"):
        tm.load(tmp_path / "absent")


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_file(saved, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    earlier = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        tm.save(krr().fit(X, -Y, TASK), saved)
    with pytest.raises(tm.NotFittedError):
        tm.save(krr(), saved)
    assert saved.read_bytes() == earlier
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("name", fits())
def test_format_1_still_loads(name):
    model = tm.load(FOLDER / f"{name}.pt")
    assert type(model).__name__ == name.split("-")[0]
    expected = json.loads((FOLDER / f"{name}.json").read_text())
    np.testing.assert_allclose(model.predict(QUERIES), expected, rtol=0, atol=1e-8)


def test_format_2_still_loads():
    model, expected = tm.load(format2.MODEL), json.loads(format2.MODEL.with_suffix(".json").read_text())
    np.testing.assert_allclose(model.predict(*format2.QUERIES), expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", tables.blanks())
def test_format_2_frames_still_load_from_a_file_or_a_state_dict(name):
    path, blank = tables.FOLDER / f"{name}.pt", tables.blanks()[name]
    blank.load_state_dict(torch.load(path)["state"])
    for model in (tm.load(path, parts={"source_model": tables.network()}), blank):
        np.testing.assert_allclose(
            model.predict(tables.QUERIES), json.loads(path.with_suffix(".json").read_text()), atol=1e-8
        )
        assert model.report().overall.rows > 0


@pytest.mark.parametrize("name", ["fit-folder", "transfer-folder"])
def test_format_2_folders_still_predict(name, tmp_path):
    expected = json.loads((tables.FOLDER / f"{name}.json").read_text())
    np.testing.assert_allclose(tables.predict_folder(name, tmp_path), expected, atol=1e-8)


def assert_as_recorded(found, name):
    """The predictions are the recorded ones. Intervals may be improved, but not out of recognition."""
    recorded = json.loads((format3.FOLDER / f"{name}.json").read_text())
    np.testing.assert_allclose(found["prediction"], recorded["prediction"], rtol=0, atol=1e-8)
    width = np.subtract(found["upper"], found["lower"])
    assert np.isfinite(width).all() and (width > 0).all()
    ratio = width / np.subtract(recorded["upper"], recorded["lower"])
    assert ratio.min() >= 0.5 and ratio.max() <= 2.5


@pytest.mark.parametrize("way", ["file", "state_dict"])
@pytest.mark.parametrize("name", format3.blanks())
def test_format_3_still_loads(name, way):
    content = torch.load(path := format3.FOLDER / f"{name}.pt")
    assert content["format"] == 3
    if way == "file":
        model = tm.load(path)
    else:
        (model := format3.blanks()[name]).load_state_dict(content["state"])
    assert_as_recorded(format3.answers(name, model), name)
    assert model.report().overall.rows > 0


def test_a_format_3_folder_still_predicts(tmp_path):
    assert_as_recorded(format3.folder_answers(tmp_path), "fit-folder")
    assert tm.load(format3.FOLDER / "fit-folder" / "model.pt").report().overall.rows > 0


def test_changed_contents_are_refused_though_the_archive_is_sound(saved):
    torch.save(content := torch.load(saved), saved)
    tm.load(saved)
    content["state"]["_extra_state"]["y"][3] += 1e-9
    torch.save(content, saved)
    with pytest.raises(ValueError, match="is damaged"):
        tm.load(saved)


def test_damaged_attributes_in_an_earlier_format_change_nothing(tmp_path):
    whole, expected = (FOLDER / "MultiTaskKRR.pt").read_bytes(), json.loads((FOLDER / "MultiTaskKRR.json").read_text())
    (tmp_path / "m.pt").write_bytes(re.sub(rb"(?s)(PK\x01\x02.{34}).", b"\\1\x10", whole))  # each member "is a folder"
    np.testing.assert_allclose(tm.load(tmp_path / "m.pt").predict(QUERIES), expected, atol=1e-8)


def test_every_estimator_has_a_fixture():
    public = [getattr(tm, name) for name in tm.__all__]
    public += [kind for kind in vars(baselines).values() if getattr(kind, "__module__", "") == baselines.__name__]
    names = {kind.__name__ for kind in public if isinstance(kind, type) and issubclass(kind, Estimator)}
    assert {name for name in names if not name.startswith("_")} <= set(fits())


@pytest.mark.parametrize("name", format4.blanks())
def test_format_4_still_loads(name):
    model = tm.load(format4.FOLDER / f"{name}.pt")
    found, recorded = format4.answers(name, model), json.loads((format4.FOLDER / f"{name}.json").read_text())
    for key, values in recorded.items():
        if name != "cells" or key == "prediction":
            np.testing.assert_allclose(found[key], values, rtol=1e-7, atol=1e-8)
    ratio = np.subtract(found["upper"], found["lower"]) / np.subtract(recorded["upper"], recorded["lower"])
    assert ratio.min() >= 0.6 and ratio.max() <= 1.6
    assert model.report().overall.rows > 0


@pytest.mark.parametrize("name", format5.ROWS)
def test_format_5_still_loads(name):
    model, recorded = tm.load(format5.FOLDER / f"{name}.pt"), json.loads((format5.FOLDER / f"{name}.json").read_text())
    np.testing.assert_allclose(format5.answers(name, model), recorded, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("name", format6.FITS)
def test_format_6_still_loads(name):
    recorded = json.loads((format6.FOLDER / f"{name}.json").read_text())
    np.testing.assert_allclose(format6.answers(tm.load(format6.FOLDER / f"{name}.pt")), recorded, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize(
    ("path", "asked"),
    [
        (FOLDER / "MultiTaskRegressor.pt", (QUERIES, None)),
        (FOLDER / "TransferRegressor.pt", (QUERIES,)),
        (format2.MODEL, format2.QUERIES),
        *((format5.FOLDER / f"{name}.pt", (rows[0][:4], rows[2][:4])) for name, rows in format5.ROWS.items()),
    ],
)
def test_an_earlier_model_is_explained_drawn_from_and_updated(path, asked, tmp_path):
    model, (X, *task) = tm.load(path), asked
    task = [model.tasks_[0] if part is None else part for part in task]
    before, std = model.predict(X, *task), model.predict_std(X, *task)
    np.testing.assert_allclose(model.explain(X, *task).sum(axis=1), before, atol=1e-8)
    below = model.sample(X, *task, 4000, torch.Generator().manual_seed(0)) <= model.predict_interval(X, *task)[1]
    np.testing.assert_allclose(below.double().mean(0), 0.95, atol=0.02)
    tm.save(model.update(X, before + std, *task), tmp_path / "m.pt")
    assert 0 < ((tm.load(tmp_path / "m.pt").predict(X, *task) - before) / std).mean() < 1.1


@pytest.mark.parametrize("path", [format2.MODEL, format4.FOLDER / "cells.pt"])
def test_an_earlier_large_model_saves_again_as_it_loaded(path, tmp_path):
    tm.save(model := tm.load(path), tmp_path / "again.pt")
    before, after = (one.contents().solution for one in (model, tm.load(tmp_path / "again.pt")))
    assert "plan" in torch.load(tmp_path / "again.pt")["state"]["_extra_state"]["solution"]["state"]
    for ask in (lambda one: one.posterior.mean(one.rows.points), lambda one: one.variance(one.rows.points)):
        np.testing.assert_allclose(ask(after), ask(before), atol=1e-10)
