"""The analytic tuning objective against NumPy, autograd and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse

from tests import reference
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import as_inputs
from torchmtl.multitask.evidence import DefaultEvidence, Evidence
from torchmtl.multitask.sample import Sample
from torchmtl.multitask.tuning import Tuner


def setup(rows, tasks, *, text=False, share=True, repeats=False):
    X, y, task = reference.related_tasks(rows, tasks, features=3)
    X = X.round() if repeats else X
    words = sparse.csr_array(sparse.random(len(y), 9, density=0.3, random_state=0)) if text else None
    points = Points(as_inputs(torch.tensor(X), words), torch.tensor(task))
    sample = Sample.of(points, torch.tensor(y), torch.linspace(0.5, 2, len(y)).double(), tasks)
    blocks, scale = [sample.merged(sample.y)], torch.linspace(1, 2, tasks).double()
    form = Tuner(2, share=share)._form(blocks, sample.counts(), scale)
    prior = replace(form, rank=2 * form.rank).prior(torch.arange(tasks))
    analytic, generic = DefaultEvidence(prior, blocks), Evidence(prior, blocks, {})
    start = 0.3 * torch.randn(len(analytic.coefficients), generator=torch.Generator().manual_seed(0)).double()
    analytic.coefficients.data, generic.coefficients.data = start, start.clone()
    return sample, analytic, generic


@pytest.mark.parametrize(
    "case",
    [
        {"rows": 8, "tasks": 3},
        {"rows": 230, "tasks": 2},
        {"rows": 9, "tasks": 50, "repeats": True},
        {"rows": 70, "tasks": 3, "text": True},
        {"rows": 20, "tasks": 3, "share": False},
    ],
)
def test_analytic_gradient_equals_autograd(case):
    _, analytic, generic = setup(**case)
    losses = analytic(), generic()
    sum(losses).backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), abs=1e-8)
    np.testing.assert_allclose(analytic.coefficients.grad, generic.coefficients.grad, atol=1e-7)


def test_gradcheck():
    _, analytic, _ = setup(6, 3, repeats=True)
    assert torch.autograd.gradcheck(lambda _: analytic(), (analytic.coefficients,))


@torch.no_grad()
def test_curvature_is_the_average_information():
    _, analytic, _ = setup(70, 3, text=True)
    (block,), start = analytic.blocks, analytic.coefficients.clone()

    def system(coefficients):
        analytic.coefficients.data = coefficients
        model = analytic.model()
        noise = model.noise[block.points.task] / block.weight
        return model.covariance().cross(block.points, block.points) + torch.diag(noise)

    changes = [(system(start + step) - system(start - step)) / 2e-5 for step in 1e-5 * torch.eye(len(start))]
    A = system(start)
    V = torch.stack([change @ torch.linalg.solve(A, block.y) for change in changes], 1)
    wanted = V.T @ torch.linalg.solve(A, V) / 2 + torch.diag(analytic.precision)
    np.testing.assert_allclose(analytic.curvature(), wanted, atol=1e-5)


@torch.no_grad()
def test_merged_loss_follows_the_numpy_likelihood_of_unmerged_rows():
    sample, analytic, _ = setup(60, 2, repeats=True)
    x, task, y, weight = (part.numpy() for part in (sample.points.x, sample.points.task, sample.y, sample.weight))
    assert len(analytic.blocks[0]) < len(y)

    def difference():
        v = {
            name: value.numpy() if name == "loadings" else value.exp().numpy()
            for name, value in analytic.model().values.items()
        }

        def blend(part):
            r = np.sqrt((((x[:, None, :2] - x[None, :, :2]) * v[f"{part}.scales"]) ** 2).sum(-1))
            curved = v[f"{part}.rough"] * (1 + r) * np.exp(-r) + v[f"{part}.smooth"] * np.exp(
                -v[f"{part}.ratio"] * r**2 / 2
            )
            return (curved + x * v[f"{part}.slopes"] @ x.T) * np.outer(*[v[f"{part}.gain"][task]] * 2)

        w, same = v["loadings"][task], task[:, None] == task
        A = w @ w.T * blend("shared") + same * (blend("own") + v["level"]) + np.diag((v["noise"][task] + 1e-8) / weight)
        return analytic._likelihood().item() - (y @ np.linalg.solve(A, y) + np.linalg.slogdet(A)[1]) / 2

    constant = difference()
    analytic.coefficients.data = -analytic.coefficients
    assert difference() == pytest.approx(constant, abs=1e-8)
