"""The analytic tuning objective against NumPy, autograd and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse, special

from tests import reference
from torchmtl.gp import objective
from torchmtl.gp.blocks import Block
from torchmtl.gp.model import Layout
from torchmtl.gp.objective import DefaultEvidence, Evidence
from torchmtl.gp.tuning import Tuner
from torchmtl.gp.units import Units
from torchmtl.kernels.inputs import as_inputs
from torchmtl.rows import Rows

PLAIN = Layout(2, 3)
DATED = Layout(4, 4, [2], time=3, seasons=[0], group=4)


@pytest.fixture(autouse=True)
def double_precision(monkeypatch):
    monkeypatch.setattr(objective, "SINGLE_ROWS", 10**9)


def setup(rows, tasks, *, pieces=1, text=False, share=True, repeats=False, positive=False, own=False, layout=PLAIN):
    X, y, task = reference.related_tasks(rows, tasks, features=layout.linear)
    X, y = X.round() if repeats else X, np.exp(y) if positive else y
    X = X if layout.group is None else np.c_[X, np.arange(len(y)) % 5]
    words = sparse.csr_array(sparse.random(len(y), 9, density=0.3, random_state=0)) if text else None
    weight = torch.linspace(0.5, 2, len(y)).double()
    rows = Rows(as_inputs(torch.tensor(X), words), torch.tensor(y), weight, torch.tensor(task))
    blocks, units = [Block.of(rows)], Units(rows, tasks, y.min(), own=own)
    blocks = [blocks[0][part] for part in torch.arange(len(blocks[0])).tensor_split(pieces)]
    form = Tuner(layout, tasks, share=share)._form(blocks, rows.counts(tasks), units, None)
    prior = replace(form, rank=2 * form.rank, loaded=form.members).prior(torch.arange(tasks))
    analytic, generic = DefaultEvidence(prior, blocks, units, layout), Evidence(prior, blocks, units, layout, {})
    start = 0.3 * torch.randn(len(analytic.coefficients), generator=torch.Generator().manual_seed(0)).double()
    analytic.coefficients.data, generic.coefficients.data = start, start.clone()
    return rows, analytic, generic


@pytest.mark.parametrize(
    "case",
    [
        {"rows": 8, "tasks": 3},
        {"rows": 230, "tasks": 2},
        {"rows": 9, "tasks": 50, "repeats": True},
        {"rows": 70, "tasks": 3, "text": True},
        {"rows": 20, "tasks": 3, "share": False},
        {"rows": 100, "tasks": 3, "layout": DATED},
        {"rows": 30, "tasks": 3, "positive": True, "repeats": True},
        {"rows": 20, "tasks": 3, "positive": True, "own": True},
        {"rows": 25, "tasks": 4, "pieces": 3, "positive": True, "repeats": True, "layout": DATED},
        {"rows": 50, "tasks": 2, "pieces": 3, "text": True},
    ],
)
def test_analytic_gradient_equals_autograd(case):
    _, analytic, generic = setup(**case)
    losses = analytic(), generic()
    sum(losses).backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), abs=1e-8)
    np.testing.assert_allclose(analytic.coefficients.grad, generic.coefficients.grad, atol=1e-5, rtol=1e-6)


def test_single_precision_agrees_and_gives_way_when_the_noise_is_small(monkeypatch):
    _, double, _ = setup(100, 3, positive=True)
    monkeypatch.setattr(objective, "SINGLE_ROWS", 1)
    _, single, _ = setup(100, 3, positive=True)
    sum(losses := (double(), single())).backward()
    assert single.systems()[0][0].dtype == torch.float32 and losses[1].item() == pytest.approx(
        losses[0].item(), abs=0.01
    )
    np.testing.assert_allclose(single.coefficients.grad, double.coefficients.grad, atol=0.01)
    for evidence in (double, single):
        evidence.coefficients.data[:] = 0
        evidence.coefficients.data[0] = -14  # the common log noise
    assert single().item() == double().item()
    with torch.autocast("cpu"):
        assert setup(100, 3)[1].systems()[0][0].dtype == torch.float64


def test_gradcheck():
    _, analytic, _ = setup(6, 3, repeats=True, positive=True)
    assert torch.autograd.gradcheck(lambda _: analytic(), (analytic.coefficients,))


@torch.no_grad()
def test_curvature_is_the_average_information():
    _, analytic, _ = setup(70, 3, text=True)
    (block,), start = analytic.blocks, analytic.coefficients.clone()

    def system(coefficients):
        analytic.coefficients.data = coefficients
        model = analytic.model()
        noise = model.noise_at(block.points) / block.weight
        return model.covariance().cross(block.points, block.points) + torch.diag(noise)

    changes = [(system(start + step) - system(start - step)) / 2e-5 for step in 1e-5 * torch.eye(len(start))]
    A, y = system(start), analytic.latent(analytic.model()).y
    V = torch.stack([change @ torch.linalg.solve(A, y) for change in changes], 1)
    wanted = V.T @ torch.linalg.solve(A, V) / 2 + torch.diag(analytic.precision)
    np.testing.assert_allclose(analytic.curvature(), wanted, atol=1e-5)


@torch.no_grad()
def test_merged_loss_follows_the_numpy_likelihood_of_unmerged_rows():
    rows, analytic, _ = setup(60, 2, repeats=True, positive=True)
    x, task, labels, weight = (part.numpy() for part in (rows.x, rows.task, rows.y, rows.weight))
    assert len(analytic.blocks[0]) < len(labels)

    def difference():
        v = {
            name: value.numpy() if name in ("loadings", "noise.slopes") else value.exp().numpy()
            for name, value in analytic.model().values.items()
        }

        def blend(part):
            r = np.sqrt((((x[:, None, :2] - x[None, :, :2]) * v[f"{part}.scales"]) ** 2).sum(-1))
            curved = v[f"{part}.rough"] * (1 + r) * np.exp(-r) + v[f"{part}.smooth"] * np.exp(
                -v[f"{part}.ratio"] * r**2 / 2
            )
            return (curved + x * v[f"{part}.slopes"] @ x.T) * np.outer(*[v[f"{part}.gain"][task]] * 2)

        w, same = v["loadings"][task], task[:, None] == task
        noise = v["noise"][task] * np.exp(np.tanh(2 * x[:, :2] @ v["noise.slopes"]) / 2) + 1e-8
        A = 1 + w @ w.T * blend("shared") + same * (blend("own") + v["level"]) + np.diag(noise / weight)
        power = analytic.units.warp(analytic.model().power).power.item()
        bent = special.boxcox(labels, power)
        spread = np.sqrt(np.cov(bent, aweights=weight, ddof=0))
        y, jacobian = (bent - np.average(bent, weights=weight)) / spread, np.log(labels ** (power - 1) / spread).sum()
        return analytic._likelihood().item() - (y @ np.linalg.solve(A, y) + np.linalg.slogdet(A)[1]) / 2 + jacobian

    constant = difference()
    analytic.coefficients.data = -analytic.coefficients
    assert difference() == pytest.approx(constant, abs=1e-8)
