"""Conditional distribution matching against its equations, and under Lightning."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

import torchmtl as tm
from tests.reference import rbf
from tests.transfer.problems import mse, problem, ridge_fit
from torchmtl.transfer.baselines import KMM, TargetOnly

Xs, ys, Xt, yt, X, _ = problem(source=25, labels=6)
RIDGE, PENALTY = 0.1, 0.01
FIXED = {
    "kernel": tm.base_kernel("rbf", 0.5),
    "ridge": RIDGE,
    "transform_kernel": tm.base_kernel("rbf", 2.0),
    "penalty": PENALTY,
}


def matrices(objective):
    """P, Q, C and E of the objective; the standardised labels of both sides; the target's centre."""
    A_s, A_t = (np.linalg.inv(rbf(Z, Z, 0.5) + RIDGE * np.eye(len(Z))) for Z in (Xs, Xt))
    u, H = (ys - ys.mean()) / ys.std(), rbf(Xt, Xs, 0.5) @ A_s
    if objective == "printed":
        parts = A_s @ rbf(Xs, Xs, 0.5) @ A_s, H.T @ A_t, A_t @ rbf(Xt, Xt, 0.5) @ A_t, np.eye(len(u))
        centre = yt.mean()
    else:
        wide = rbf(Xs, Xs, 2.0)
        parts = H.T @ H, H.T, np.eye(len(yt)), wide @ np.linalg.inv(wide + np.eye(len(u)))
        centre = np.mean(yt - ys.std() * H @ u)
    return *parts, u, (yt - centre) / ys.std(), centre


@pytest.mark.parametrize("optimiser", ["closed_form", "lbfgs", "adam"])
@pytest.mark.parametrize("objective", ["pointwise", "printed"])
def test_reaches_the_closed_form(objective, optimiser):
    P, Q, _, E, u, t, centre = matrices(objective)
    S = (np.outer(u, u) + 1) * (E @ E.T)
    z = centre + ys.std() * (u + S @ np.linalg.solve(P @ S + PENALTY * np.eye(len(u)), Q @ t - P @ u))
    model = tm.CDMTransfer(**FIXED, objective=objective, optimiser=optimiser).fit(Xs, ys, Xt, yt)
    assert_allclose(model.transformed_labels_, z, atol=1e-5)
    assert_allclose(model.predict(X), ridge_fit(np.r_[Xs, Xt], np.r_[z, yt], 0.5, RIDGE)(X), atol=1e-5)
    assert len(model.losses_) < model.max_steps


@pytest.mark.parametrize("objective", ["pointwise", "printed"])
def test_rbf_output_kernel_minimises_the_trace_formula(objective):
    P, Q, C, E, u, t, centre = matrices(objective)

    def moved(theta):
        return (1 + E @ theta[: len(u)]) * u + E @ theta[len(u) :]

    def loss(theta):
        z, y = moved(theta)[:, None], t[:, None]
        traces = np.trace(P @ rbf(z, z, 1.5)) - 2 * np.trace(Q @ rbf(y, z, 1.5)) + np.trace(C @ rbf(y, y, 1.5))
        return traces + PENALTY * theta @ theta

    model = tm.CDMTransfer(**FIXED, objective=objective, output_kernel="rbf", output_width=1.5)
    module = model.module(Xs, ys, Xt, yt)
    assert module.objective().item() == pytest.approx(loss(np.zeros(2 * len(u))), abs=1e-8)
    z = (model.fit(Xs, ys, Xt, yt).transformed_labels_.numpy() - centre) / ys.std()
    theta = np.linalg.lstsq(np.c_[u[:, None] * E, E], z - u, rcond=1e-7)[0]  # the least penalty that gives z
    assert model.losses_[-1] == pytest.approx(loss(theta), abs=1e-6)
    assert minimize(loss, theta).fun > model.losses_[-1] - 1e-6


def test_the_printed_optimum_is_target_only():
    rows, settings = problem(source=200, labels=6)[:4], {"kernel": FIXED["kernel"], "ridge": 0.01}
    model = tm.CDMTransfer(**settings, objective="printed", penalty=1e-7).fit(*rows)
    assert_allclose(model.predict(X), TargetOnly(**settings).fit(*rows).predict(X), atol=0.02)
    assert model.bound(constant=0).terms["mismatch"] < 0.05


def test_the_default_has_a_quarter_of_the_target_only_error():
    errors = []
    for seed in range(20):
        *rows, X, y = problem(seed, source=100, labels=10)
        errors.append([mse(model.fit(*rows), X, y) for model in (tm.CDMTransfer(), TargetOnly())])
    transfer, alone = np.mean(errors, 0)
    assert transfer < alone / 4


def test_scale_and_shift_give_the_transformed_labels():
    *rows, X, _ = problem(source=100, labels=40)
    model = tm.CDMTransfer().fit(*rows)
    w, b = model.scale_and_shift(rows[0])
    assert_allclose(w.numpy() * rows[1] + b.numpy(), model.transformed_labels_, atol=1e-8)
    w, b = model.scale_and_shift(X)
    assert np.abs(w.numpy() - 1 - 0.2 * X[:, 0]).mean() < 0.15 and np.abs(b.numpy() - 0.5 * X[:, 0]).mean() < 0.15


def test_a_source_in_other_units():
    Xs, ys, Xt, yt, X, y = problem(source=100, labels=12)
    assert mse(tm.CDMTransfer().fit(Xs, 1000 * ys + 5e4, Xt, yt), X, y) < 0.1


def test_kmm_weights_go_into_the_fit():
    beta = KMM(kernel=FIXED["kernel"]).fit(Xs, ys, Xt, yt).weights_
    weighted = tm.CDMTransfer(**FIXED).fit(Xs, ys, Xt, yt, source_sample_weight=beta)
    assert_allclose(tm.CDMTransfer(**FIXED, kmm=True).fit(Xs, ys, Xt, yt).predict(X), weighted.predict(X), atol=1e-6)


@pytest.mark.parametrize("objective", ["pointwise", "printed"])
def test_a_step_is_linear_in_the_source_rows(objective):
    def operations(rows):
        module = tm.CDMTransfer(**FIXED, objective=objective, output_kernel="rbf").module(*problem(source=rows)[:4])
        with FlopCounterMode(display=False) as counter:
            module.objective().backward()
        return counter.get_total_flops(), sum(buffer.numel() for buffer in module.buffers())

    assert (np.divide(operations(1200), operations(300)) < 5.5).all()


def test_logs_its_terms(tmp_path):
    model = tm.CDMTransfer(**FIXED).fit(Xs, ys, Xt, yt, logger=tmp_path)
    events = EventAccumulator(str(tmp_path)).Reload()
    last = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    assert last["cdm/discrepancy"] + last["cdm/penalty"] == pytest.approx(model.losses_[-1], rel=1e-5)
    assert last["cdm/target_risk"] < last["cdm/unmoved_risk"]
    assert last["transfer/empirical_risk"] == pytest.approx(mse(model, Xt, yt), rel=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_runs_and_resumes_in_a_users_trainer(tmp_path):
    model = tm.CDMTransfer(**FIXED, output_kernel="rbf")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": tmp_path}
    saver = ModelCheckpoint(tmp_path, monitor="cdm/objective")
    Trainer(max_epochs=2, callbacks=[saver], **quiet).fit(model.module(Xs, ys, Xt, yt))
    module, trainer = model.module(Xs, ys, Xt, yt), Trainer(max_epochs=500, enable_checkpointing=False, **quiet)
    trainer.fit(module, ckpt_path=saver.best_model_path)
    assert module.converged and trainer.current_epoch < 500
    resumed = model.finish(module).predict(X)
    torch.testing.assert_close(resumed, model.fit(Xs, ys, Xt, yt).predict(X), atol=1e-5, rtol=0)


def test_says_when_it_has_not_converged():
    with pytest.warns(UserWarning, match="not converged"):
        tm.CDMTransfer(optimiser="adam", max_steps=3).fit(Xs, ys, Xt, yt)
