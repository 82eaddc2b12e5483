"""The choice of an exact solver, and what happens when time or memory runs short."""

import sys

import numpy as np
import psutil
import pytest
import torch

import torchmtl as tm
from tests import reference
from torchmtl.solvers import choose, conjugate, memory


def make(kernel="rbf", relation=tm.CentralOffset, tasks=6, ridge=0.1, **options):
    return tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel(kernel), relation(tasks, 1.0)), ridge, **options)


def check(model, X, y, task, kernel=reference.rbf, tolerance=1e-8):
    M = model.kernel.relation.task_matrix.detach().numpy()
    wanted = reference.krr(kernel, M, X, y, task, model.ridge, X[:50] / 2, task[:50])
    np.testing.assert_allclose(model.predict(X[:50] / 2, task[:50]), wanted, rtol=0, atol=tolerance)


@pytest.fixture
def limit(monkeypatch):
    """Pretend that only so many float64 numbers fit."""
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    return lambda numbers: monkeypatch.setattr(memory, "available", lambda device: 8 * numbers)


@pytest.mark.parametrize(
    ("kernel", "relation", "rows", "solver"),
    [
        ("linear", tm.CentralOffset, choose.SMALL, "dense"),
        ("linear", tm.CentralOffset, choose.SMALL + 1, "primal"),
        ("rbf", tm.Independent, choose.SMALL + 1, "blocks"),
        ("rbf", tm.CentralOffset, 900, "dense"),
        ("rbf", tm.CentralOffset, 2700, "conjugate"),
    ],
)
def test_choice_follows_the_structure(kernel, relation, rows, solver):
    data = [part[:rows] for part in reference.related_tasks(450, 6)]
    model = make(kernel, relation).fit(*data)
    assert model.solver_ == solver
    check(model, *data, getattr(reference, kernel), 1e-7 if solver == "conjugate" else 1e-8)


def test_more_features_than_rows_stay_dual():
    assert make("linear").fit(*reference.related_tasks(70, 6, features=600)).solver_ == "dense"


@pytest.mark.parametrize(("tasks", "relation"), [(6, tm.CentralOffset), (15, tm.Temporal)])
def test_shared_inputs_are_found_in_long_form(tasks, relation):
    X, y, task = reference.related_tasks(70, tasks)
    X[np.argsort(task)] = np.tile(X[:70], (tasks, 1))
    model = make(relation=relation, tasks=tasks).fit(X, y, task)
    assert model.solver_ == "kronecker"
    check(model, X, y, task)
    assert model.fit(X, y, task, sample_weight=1 + np.abs(y)).solver_ != "kronecker"
    assert model.fit(X[1:], y[1:], task[1:]).solver_ != "kronecker"


@pytest.mark.parametrize("solver", ["blocks", "primal", "kronecker"])
def test_a_solver_that_does_not_apply_says_so(solver):
    with pytest.raises(ValueError, match=f"The {solver} solver needs.*auto"):
        make(solver=solver).fit(*reference.related_tasks(5, 6))


@pytest.mark.parametrize("steps", [4, 2000])
def test_conjugate_falls_back_to_dense(steps, monkeypatch, tmp_path):
    monkeypatch.setattr(conjugate, "_MOST_STEPS", steps)
    monkeypatch.setattr(conjugate, "TOLERANCE", 1e-20)
    data = reference.related_tasks(60, 6)
    model = make(solver="conjugate").fit(*data)
    assert model.solver_ == "dense"
    check(model, *data)
    tm.save(model, tmp_path / "model.pt")
    assert torch.equal(tm.load(tmp_path / "model.pt").predict(data[0]), model.predict(data[0]))


@pytest.mark.parametrize(("ridge", "scale"), [(1e-3, 1.0), (0.1, 1e6), (10.0, 1e-6)])
def test_conjugate_keeps_its_tolerance_in_any_units(ridge, scale):
    X, y, task = reference.related_tasks(100, 6, features=4)
    model = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf"), tm.Temporal(6, 1, 1)), ridge, solver="conjugate")
    check(model.fit(X, scale * y, task), X, scale * y, task, tolerance=1e-7 * scale)
    assert model.solver_ == "conjugate"


def test_short_memory_changes_the_choice_and_not_the_result(limit):
    data = reference.related_tasks(200, 6)
    limit(1200**2)
    model = make().fit(*data)
    assert model.solver_ == "conjugate"
    check(model, *data, tolerance=1e-7)
    with pytest.raises(MemoryError, match="1,200 rows needs"):
        model.leave_one_out()


def test_blocks_are_solved_one_at_a_time_in_short_memory(limit):
    data = reference.related_tasks(200, 6)
    wanted = make(relation=tm.Independent, solver="dense").fit(*data).leave_one_out()
    limit(2 * 200**2)
    model = make(relation=tm.Independent).fit(*data)
    check(model, *data)
    np.testing.assert_allclose(model.leave_one_out(), wanted, atol=1e-8)
    assert not any("factor" in vars(part) for part in model.posterior_.posterior.inner.parts)


@pytest.mark.parametrize(("solver", "size"), [("dense", "355.6"), ("auto", r"\d+\.\d")])
def test_too_large_is_refused_and_the_earlier_fit_stays(solver, size, limit):
    limit(2e9)
    small = reference.related_tasks(5, 4)
    model = make(tasks=4, solver=solver).fit(*small)
    with pytest.raises(ValueError, match=f"200,000 rows needs {size} GB.*16.0 GB is free.*MultiTaskRegressor"):
        model.fit(*reference.related_tasks(50_000, 4))
    check(model, *small)


@pytest.mark.parametrize(
    ("line", "mount", "names"),
    [
        ("0::/jobs/one", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/jobs/one", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_containers_limit_is_read_from_any_ancestor(tmp_path, line, mount, names):
    assert not list(memory.cgroup_room(tmp_path))
    group = tmp_path / "sys/fs/cgroup" / mount / "jobs/one"
    group.mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"1:cpu:/\n{line}\n")
    for folder, most in ((group, "max"), (group.parent, "1000")):
        (folder / names[0]).write_text(f"{most}\n")
        (folder / names[1]).write_text("700\n")
        (folder / "memory.stat").write_text(f"anon 5\n{names[2]} 200\n")
    assert list(memory.cgroup_room(tmp_path)) == [500]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize(("limit", "use"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_solve_beyond_ulimit_is_refused(limit, use):
    process, resource = psutil.Process(), getattr(psutil, limit)
    model = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf"), tm.CentralOffset(2)), solver="dense")
    before, x = process.rlimit(resource), torch.linspace(0, 1, 15_000)
    process.rlimit(resource, (getattr(process.memory_info(), use) + 10**9, before[1]))
    try:
        with pytest.raises(MemoryError, match=r"needs .* but (0\.9|1\.0) GB is free"):
            model.fit(x, x, torch.arange(15_000) % 2)
    finally:
        process.rlimit(resource, before)
