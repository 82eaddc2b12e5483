"""`MultiTaskKernel` as the covariance of a GPyTorch exact GP and of a variational GP.

python examples/gpytorch_models.py
"""

import gpytorch
import torch
from gpytorch import variational
from gpytorch.distributions import MultivariateNormal

import torchmtl as tm

TASKS = 3


def make_rows(count, seed):
    """Inputs whose last column is the task id, and labels. The third task mirrors the first two."""
    generator = torch.Generator().manual_seed(seed)
    x, task = 6 * torch.rand(count, dtype=torch.float64, generator=generator), torch.arange(count) % TASKS
    noise = 0.1 * torch.randn(count, dtype=torch.float64, generator=generator)
    return torch.column_stack([x, task]), torch.where(task == 2, -x.sin(), x.sin()) + noise


def make_kernel():
    return tm.MultiTaskKernel(tm.base_kernel("matern52"), tm.LearnedRelation(TASKS, rank=1))


class ExactGP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.covar_module = make_kernel()

    def forward(self, x):
        return MultivariateNormal(x.new_zeros(x.shape[:-1]), self.covar_module(x))


class VariationalGP(gpytorch.models.ApproximateGP):
    def __init__(self, inducing):
        # Inducing points hold task ids too, which must stay whole numbers, so their locations are fixed.
        distribution = variational.CholeskyVariationalDistribution(len(inducing))
        super().__init__(variational.VariationalStrategy(self, inducing, distribution, learn_inducing_locations=False))
        self.covar_module = make_kernel()
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()

    def forward(self, x):
        return MultivariateNormal(x.new_zeros(x.shape[:-1]), self.covar_module(x))


def train(model, objective, batches):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for x, y in batches:
        optimiser.zero_grad()
        (-objective(model(x), y)).backward()
        optimiser.step()
    return model.eval()


def fit_exact(x, y):
    model = ExactGP(x, y).double()
    return train(model, gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model), [(x, y)] * 80)


def fit_variational(x, y):
    inducing = torch.cartesian_prod(torch.linspace(0, 6, 8), torch.arange(float(TASKS)))
    model = VariationalGP(inducing).double()
    objective = gpytorch.mlls.VariationalELBO(model.likelihood, model, num_data=len(y))
    return train(model, objective, list(zip(x.split(200), y.split(200), strict=True)) * 20)


@torch.no_grad()
def error(model):
    x, y = make_rows(300, seed=1)
    return (model(x).mean - y).square().mean().sqrt().item()


if __name__ == "__main__":
    print(f"Exact GP, test RMSE: {error(fit_exact(*make_rows(90, seed=0))):.3f}")
    print(f"Variational GP, test RMSE: {error(fit_variational(*make_rows(1000, seed=0))):.3f}")
