import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels

import torchmtl as tm
from tests import reference


def inputs(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(*shape, 2, generator=generator, dtype=torch.float64)
    return torch.cat([x, torch.randint(3, (*shape, 1), generator=generator)], -1)


def expected(kernel, a, b, lengthscale=0.7):
    M, a, b = kernel.relation.task_matrix.detach().numpy(), a.numpy(), b.numpy()
    return reference.rbf(a[:, :-1], b[:, :-1], lengthscale) * M[np.ix_(a[:, -1].astype(int), b[:, -1].astype(int))]


@pytest.fixture
def kernel():
    return tm.MultiTaskKernel(tm.base_kernel("rbf", 0.7), tm.Temporal(3, 0.5, 2.0))


@torch.no_grad()
def test_values_slices_and_diagonal(kernel):
    a, b = inputs(7), inputs(6, seed=1)
    np.testing.assert_allclose(kernel(a, b).to_dense(), expected(kernel, a, b), atol=1e-14)
    np.testing.assert_allclose(kernel(a, b)[:5, 2:].to_dense(), expected(kernel, a, b)[:5, 2:], atol=1e-14)
    np.testing.assert_allclose(kernel(a, diag=True), np.diag(expected(kernel, a, a)), atol=1e-14)


@torch.no_grad()
@pytest.mark.parametrize("rows", [4, 3])
@pytest.mark.parametrize("batched_kernel", [False, True])
def test_batches(kernel, rows, batched_kernel):
    scales = [0.7, 0.7, 0.7]
    if batched_kernel:
        scales = [0.5, 1.0, 2.0]
        kernel.base_kernel = kernels.RBFKernel(batch_shape=torch.Size([3])).double()
        kernel.base_kernel.lengthscale = torch.tensor(scales).double().reshape(3, 1, 1)
    x = inputs(3, rows)
    wanted = np.stack([expected(kernel, part, part, scale) for part, scale in zip(x, scales, strict=True)])
    np.testing.assert_allclose(kernel(x).to_dense(), wanted, atol=1e-14)
    np.testing.assert_allclose(kernel(x)[1].to_dense(), wanted[1], atol=1e-14)
    np.testing.assert_allclose(kernel(x, diag=True), wanted.diagonal(0, 1, 2), atol=1e-14)
    np.testing.assert_allclose(kernel(x).diagonal(), wanted.diagonal(0, 1, 2), atol=1e-14)


@torch.no_grad()
def test_own_active_dims(kernel):
    x = inputs(5)
    wide = torch.cat([x[:, 2:], torch.ones(5, 1), x[:, :2]], 1)
    picked = tm.MultiTaskKernel(kernel.base_kernel, kernel.relation, active_dims=[2, 3, 0])
    np.testing.assert_allclose(picked(wide).to_dense(), expected(kernel, x, x), atol=1e-14)
    np.testing.assert_allclose(picked(wide, diag=True), np.diag(expected(kernel, x, x)), atol=1e-14)


def test_gradcheck(kernel):
    x = inputs(4)
    names = [name for name, _ in kernel.named_parameters()]

    def gram(features, *values):
        full = torch.cat([features, x[:, 2:]], 1)
        with gpytorch.settings.lazily_evaluate_kernels(False):
            return torch.func.functional_call(kernel, dict(zip(names, values, strict=True)), (full, x)).to_dense()

    assert torch.autograd.gradcheck(gram, ((x[:, :2] + 0.1).requires_grad_(), *kernel.parameters()))


@pytest.mark.parametrize("value", [1.9, 3, -1, float("nan")])
def test_bad_ids_are_refused(kernel, value):
    x = inputs(3)
    x[0, -1] = value
    with pytest.raises(ValueError, match="whole numbers from 0 to 2"):
        kernel(x).to_dense()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inside_a_stock_exact_gp(dtype):
    class GP(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.covar_module(x))

    x, new = inputs(20).to(dtype), inputs(6, seed=1).to(dtype)
    y = x[:, 0].sin()
    model = GP(x, y, gpytorch.likelihoods.GaussianLikelihood().to(dtype))
    model.covar_module = tm.MultiTaskKernel(tm.base_kernel("rbf", 0.7).to(dtype), tm.Temporal(3, 0.5, 2.0))
    gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())
    system = expected(model.covar_module, x, x) + model.likelihood.noise.item() * np.eye(20)
    wanted = expected(model.covar_module, new, x) @ np.linalg.solve(system, y.numpy())
    np.testing.assert_allclose(model.eval()(new).mean.detach(), wanted, atol=1e-5 if dtype == torch.float32 else 1e-10)
