"""Every estimator and solver on CUDA, where there is one, and on a stand-in for it everywhere."""

import copy
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from scipy import sparse

import torchmtl as tm
from tests import reference
from tests.integration.second_device import DEVICE, SecondDevice
from tests.solvers.large import episodes, rmse, small_cells, solver_of
from torchmtl.cli import main
from torchmtl.sklearn import MultiTaskRegressor, TransferRegressor
from torchmtl.solvers import local
from torchmtl.solvers.choose import SOLVERS
from torchmtl.transfer import baselines

X, Y, TASK = reference.related_tasks(20, 3)
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SOURCE, TARGET = TASK > 0, TASK == 0


@pytest.fixture(params=["stand-in", "cuda"])
def device(request, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setattr(CPUAccelerator, "parse_devices", staticmethod(lambda devices: 1))  # it has an index
        with SecondDevice():
            yield DEVICE
    elif torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        pytest.skip("needs a CUDA device")


def check(device, tmp_path, make, fit, ask, tolerance, given=None):
    """Fitting on the device, moving a fit there, and saving from there all give the host's answers."""
    to_device = partial(torch.tensor, device=device)
    host, there = fit(make(), np.asarray), fit(make().to(device), given or to_device)
    wanted = ask(host, np.asarray)
    tm.save(there, tmp_path / "model.pt")
    for model, where, convert in (
        (there, device, np.asarray),
        (copy.deepcopy(host).to(device), device, to_device),
        (tm.load(tmp_path / "model.pt"), torch.device("cpu"), to_device),
    ):
        for found, expected in zip(ask(model, convert), wanted, strict=True):
            assert found.device == where
            np.testing.assert_allclose(found.cpu(), expected, rtol=0, atol=tolerance)
    return there


def test_the_stand_in_refuses_what_cuda_refuses():
    with SecondDevice():
        there, here = torch.ones(3, device=DEVICE).exp(), torch.ones(3)
        assert (there[torch.arange(2)] * here.sum()).device == here.to(there).device == DEVICE
        assert there.cpu().device == here.device != DEVICE
        for mistake in (lambda: there + here, lambda: here[there.argsort()], lambda: torch.cat([there, here])):
            with pytest.raises(RuntimeError, match="both"):
                mistake()
        with pytest.raises(TypeError, match="NumPy"):
            there.numpy()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("tasks", "given"), [(3, np.asarray), (12, None)])
def test_solver(device, tmp_path, solver, tasks, given):
    x, y, task = reference.related_tasks(20, tasks)
    if solver == "kronecker" or tasks > 3:
        x[np.argsort(task)] = np.tile(x[:20], (tasks, 1))

    def make():
        relation = tm.Independent(tasks, 1.0) if solver == "blocks" else tm.Temporal(tasks, 1.0, 1.0)
        base = tm.base_kernel("linear" if solver == "primal" else "matern32")
        return tm.MultiTaskKRR(tm.MultiTaskKernel(base, relation), loss="per_task", solver=solver)

    def ask(model, to):
        posterior = model.posterior_
        at_new = model.predict(to(X)), model.predict(to(X), 1), posterior.variance(to(X), to(TASK))
        return *at_new, model.leave_one_out(), posterior.log_evidence()

    check(device, tmp_path, make, lambda model, to: model.fit(to(x), to(y), to(task)), ask, 1e-7, given)


@pytest.mark.parametrize("inputs", [np.asarray, sparse.csr_array])
def test_krr_as_a_layer(device, inputs):
    def gradient(model):
        posterior = model.condition(inputs(X), np.column_stack([Y, -Y, Y**2]), sample_weight=1 + TASK)
        (posterior.log_evidence() + posterior.mean(inputs(X / 2), 0).sum()).backward()
        return model.kernel.relation.factor.grad.cpu()

    model = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf"), tm.LearnedRelation(3, 2)), [0.1, 0.2, 0.3])
    np.testing.assert_allclose(gradient(copy.deepcopy(model).to(device)), gradient(model), rtol=1e-7)


@pytest.mark.parametrize(
    "options", [{}, {"kernel": "rbf", "relation": tm.Temporal(3)}, {"sparse": True}], ids=["default", "own", "sparse"]
)
def test_multitask_regressor(device, tmp_path, options):
    options = dict(options)
    is_sparse = options.pop("sparse", False)

    def fit(model, to):
        y = np.where(np.arange(60) == 7, 30, Y)
        return model.fit(sparse.csr_array(X) if is_sparse else to(X), to(y), to(TASK), sample_weight=to(1 + TASK))

    def ask(model, to):
        new = sparse.csr_array(X / 2) if is_sparse else to(X / 2)
        return model.predict(new), model.predict_std(new, 1), *model.predict_interval(new, to(TASK))

    model = check(device, tmp_path, lambda: tm.MultiTaskRegressor(**copy.deepcopy(options)), fit, ask, 1e-3)
    assert str(model.report())


@pytest.mark.parametrize("kind", ["dense", "cells", "sparse", "transfer"])
def test_living_with_a_model(device, tmp_path, kind):
    at, read = () if kind == "transfer" else ("new",), sparse.csr_array if kind == "sparse" else None

    def make():
        return (
            tm.TransferRegressor() if not at else tm.MultiTaskRegressor(solver="cells" if kind == "cells" else "auto")
        )

    def fit(model, to):
        rows = (read or to)(X[SOURCE]), to(np.exp(Y[SOURCE]))
        model.fit(*rows, *([to(TASK[SOURCE])] if at else [to(X[TARGET][:5]), to(np.exp(Y[TARGET][:5])), TASK[SOURCE]]))
        return model.update((read or to)(X[TARGET][5:]), to(np.exp(Y[TARGET][5:])), *at)

    def ask(model, to):
        new, like = (read or to)(X / 2), model.predict(X, *at)
        frames = model.explain(new, *at), model.predict_totals(new, *at, by=TASK), model.feature_importances_
        measured = model.evaluate(new, to(np.exp(Y)), *at).overall.estimated_rmse
        drawn = model.sample(new, *at, 5, torch.Generator().manual_seed(0))
        return drawn, model.suggest(new, *at, 2), *(like.new_tensor(np.array(part)) for part in (*frames, measured))

    assert check(device, tmp_path, make, fit, ask, 2e-2).sample(X, *at).device == device


@pytest.mark.parametrize("transfer", [False, True])
def test_positive_labels_in_time_with_groups_and_gaps(device, tmp_path, transfer):
    x, y, groups = np.c_[X[:, 0], np.arange(60) // 3], np.exp(Y), np.arange(60) % 5
    new = x + [0, 9]
    new[::7, 0] = np.nan

    def fit(model, to):
        if transfer:
            return model.fit(to(x[SOURCE]), to(y[SOURCE]), to(x[TARGET]), to(y[TARGET]), TASK[SOURCE], time=1)
        return model.fit(to(x), to(y), to(TASK), time=1, groups=groups)

    def ask(model, to):
        return model.predict(to(new)), model.predict_std(to(new)), model.predict_quantiles(to(new))

    assert (
        check(device, tmp_path, tm.TransferRegressor if transfer else tm.MultiTaskRegressor, fit, ask, 1e-3)
        .report()
        .uses
    )


def test_large_data(device, tmp_path):
    rows, new = episodes(200), episodes(100, seed=1)
    with small_cells():
        host, there = (tm.MultiTaskRegressor().to(where).fit(*rows) for where in ("cpu", device))
        assert solver_of(there).prior is not None and solver_of(there)._state["fading"] is not None
        assert rmse(there, *new) == pytest.approx(rmse(host, *new), rel=0.01) and str(there.report())
    tm.save(there, tmp_path / "model.pt")
    moved = tm.load(tmp_path / "model.pt")
    for ask in (
        lambda solver: solver.mean(solver.problem.points),
        lambda solver: solver.variance(solver.problem.points),
    ):
        assert (found := ask(solver_of(there))).device == device
        np.testing.assert_allclose(found.cpu(), ask(solver_of(moved)), rtol=0, atol=1e-7)


@NEEDS_CUDA
def test_what_cannot_fit_on_the_card_is_refused_before_allocating():
    x = np.random.default_rng(0).normal(size=(400_000, 2))
    model = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf"), tm.CentralOffset(2))).to("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with pytest.raises(MemoryError, match="GB is free on cuda.*MultiTaskRegressor"):
        model.fit(x, x[:, 0], np.arange(400_000) % 2)
    assert torch.cuda.max_memory_allocated() - before < 2e8


@NEEDS_CUDA
def test_the_command_on_cuda(tmp_path):
    table = tmp_path / "rows.csv"
    np.savetxt(table, np.c_[X, Y, TASK], delimiter=",", header="a,b,y,site", comments="")
    found = []
    for device in ("cpu", "cuda"):
        run, out = str(tmp_path / device), tmp_path / f"{device}.csv"
        main(["fit", str(table), "--target", "y", "--task", "site", "--out", run, "--device", device])
        main(["predict", run, str(table), "--out", str(out), "--device", device])
        found.append(pd.read_csv(out)["prediction"])
    np.testing.assert_allclose(*found, atol=1e-3)


@NEEDS_CUDA
def test_waits_for_cuda_do_not_grow_with_the_batches_of_cells():
    def waits(cells):
        patch.setitem(local.BATCH_ENTRIES, "cuda", cells * 150**2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                solver.fits.solve()
                solver.variance(solver.problem.points), solver.mean(solver.problem.points)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sorted((w.filename, w.lineno) for w in caught if "called a synchronizing" in str(w.message))

    with small_cells() as patch:
        solver = solver_of(tm.MultiTaskRegressor().to("cuda").fit(*episodes(200)))
        assert waits(8) == waits(2) != []


@pytest.mark.parametrize(
    "name",
    [
        *("OffsetTransfer", "CDMTransfer", "SeriesTransfer", "MultiSourceTransfer", "TransferRegressor"),
        *("TargetOnly", "SourceOnly", "Pooled", "KMM", "WDA", "OptDA"),
    ],
)
def test_transfer(device, tmp_path, name):
    def fit(model, to):
        return model.fit(*map(to, (X[SOURCE], Y[SOURCE], X[TARGET], Y[TARGET], TASK[SOURCE], X / 3)))

    def ask(model, to):
        if name != "TransferRegressor":
            return [model.predict(to(X / 2))]
        assert str(model.report())
        return model.predict(to(X / 2)), *model.predict_interval(to(X / 2))

    check(device, tmp_path, getattr(tm if name in tm.__all__ else baselines, name), fit, ask, 1e-3)


def test_transfer_from_a_network_on_the_device(device):
    network = torch.nn.Linear(2, 1)
    with torch.no_grad():
        network.weight.fill_(1), network.bias.zero_()
    model = tm.TransferRegressor(source_model=network).to(device).fit_target(X[:8], 2 * X[:8].sum(1))
    assert model.predict(X).device == device
    np.testing.assert_allclose(model.predict(X).cpu(), 2 * X.sum(1), atol=0.05)


@pytest.mark.parametrize("adapter", [MultiTaskRegressor, partial(TransferRegressor, target=0)])
def test_scikit_learn_adapter(device, adapter):
    table = np.c_[X, TASK]
    model = adapter(-1, device=str(device)).fit(table, Y)
    assert model.module_.device == device
    assert model.score(table, Y) > 0.9
