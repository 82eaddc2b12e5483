"""GPyTorch's own multi-task models as peers, and the timing of a method on a device.

The tuned peers follow GPyTorch's tutorials: an ARD kernel times an `IndexKernel`, single precision, Adam, and the
default solver settings.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch import kernels, variational
from torch import Tensor

from experiments.benchmarks.ours import LAMBDA_P, LAMBDA_S
from experiments.benchmarks.rows import Rows
from experiments.benchmarks.scores import rmse
from experiments.benchmarks.worker import WARM_BELOW

EXACT_STEPS = 50
INDUCING, BATCH, VARIATIONAL_STEPS = 1024, 4096, 1000


def race(case: str, parts: Any, *entries: tuple[Callable[..., Any], str]) -> Iterator[dict[str, Any]]:
    """Each method on its device, in this process: the best of up to three runs, and of two or more for the first."""
    (train, test), first = (Rows(*part) for part in parts), None
    for method, device in entries:
        times: list[float] = []
        gc.collect()  # GPyTorch's models hold their matrices in cycles
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        while len(times) < 2 - (first is not None) or (len(times) < 3 and sum(times) < WARM_BELOW / 2):
            start = time.perf_counter()
            prediction = method(train, test, device=device).cpu().numpy()  # the copy waits for the device
            times.append(time.perf_counter() - start)
        first = first or (min(times), prediction)
        yield {
            "case": f"{case}, {len(train.y):,} rows",
            "method": f"{method.__name__}, {device}",
            "rmse": rmse(test.y, prediction),
            "seconds": min(times),
            "times": min(times) / first[0],
            "GB on the card": torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else np.nan,
            "difference": np.abs(prediction - first[1]).max(),
        }


class _Exact(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: kernels.Kernel, mean: gpytorch.means.Mean) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = mean, kernel

    def forward(self, x: Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class _Variational(gpytorch.models.ApproximateGP):
    """A shared function with learned inducing points, plus a level and a plane for each task."""

    def __init__(self, inducing: Tensor, tasks: int) -> None:
        posterior, columns = variational.NaturalVariationalDistribution(len(inducing)), inducing.shape[1]
        super().__init__(variational.VariationalStrategy(self, inducing, posterior))
        self.kernel = kernels.ScaleKernel(kernels.MaternKernel(1.5, ard_num_dims=columns))
        self.planes = torch.nn.Parameter(torch.zeros(tasks, columns + 1))

    def forward(self, x: Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    def with_tasks(self, rows: Tensor) -> Any:
        shared, planes = self(rows[:, :-1]), self.planes[rows[:, -1].long()]
        mean = shared.mean + (planes[:, :-1] * rows[:, :-1]).sum(1) + planes[:, -1]
        return gpytorch.distributions.MultivariateNormal(mean, shared.lazy_covariance_matrix)


def exact_gp(train: Rows, test: Rows, device: str) -> Tensor:
    x, y, new = _standardised(train, test, device)
    base = kernels.MaternKernel(1.5, ard_num_dims=x.shape[1] - 1, active_dims=range(x.shape[1] - 1))
    tasks = kernels.IndexKernel(int(train.task.max()) + 1, rank=1, active_dims=[x.shape[1] - 1])
    tasks.covar_factor.data.fill_(1)  # a random start leaves tasks opposed
    tasks.var = torch.full_like(tasks.var, 0.1)
    model = _Exact(x, y, base * tasks, gpytorch.means.ConstantMean()).to(device)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    _descend(lambda: -evidence(model(x), y), [torch.optim.Adam(model.parameters(), 0.1)], EXACT_STEPS)
    return _mean(model.eval(), new) * train.y.std() + train.y.mean()


def variational_gp(train: Rows, test: Rows, device: str) -> Tensor:
    """With natural gradients for the variational distribution, which GPyTorch recommends for speed."""
    x, y, new = _standardised(train, test, device)
    model = _Variational(x[torch.randperm(len(x))[:INDUCING], :-1], int(train.task.max()) + 1).to(device)
    likelihood = gpytorch.likelihoods.GaussianLikelihood().to(device)
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(x))

    def loss() -> Tensor:
        rows = torch.randint(len(x), (BATCH,), device=device)
        return -bound(model.with_tasks(x[rows]), y[rows])

    natural = gpytorch.optim.NGD(model.variational_parameters(), len(x), 0.1)
    adam = torch.optim.Adam([*model.hyperparameters(), *likelihood.parameters()], 0.01)
    _descend(loss, [natural, adam], VARIATIONAL_STEPS)
    return _mean(model.eval().with_tasks, new) * train.y.std() + train.y.mean()


def fixed_by_default(train: Rows, test: Rows, device: str) -> Tensor:
    """The same model as `ours.krr`, in double precision. GPyTorch's default is conjugate gradients, stopped early."""
    x, y, new = (
        torch.tensor(v, device=device) for v in (np.c_[train.X, train.task], train.y, np.c_[test.X, test.task])
    )
    count, columns = int(train.task.max()) + 1, train.X.shape[1]
    base = kernels.RBFKernel(active_dims=range(columns))
    tasks = kernels.IndexKernel(count, rank=1, active_dims=[columns])
    model = _Exact(x, y, base * tasks, gpytorch.means.ZeroMean()).to(x)
    own = 1 / (LAMBDA_S + LAMBDA_P)
    tasks.covar_factor.data.fill_(((1 / LAMBDA_S - own) / count / len(y)) ** 0.5)
    tasks.var, base.lengthscale, model.likelihood.noise = x.new_tensor(own / len(y)), x.new_tensor(columns**0.5), 1.0
    return _mean(model.eval(), new)


def fixed_by_cholesky(train: Rows, test: Rows, device: str) -> Tensor:
    with gpytorch.settings.max_cholesky_size(len(train.y)):
        return fixed_by_default(train, test, device)


def _standardised(train: Rows, test: Rows, device: str) -> list[Tensor]:
    """Training inputs with the task last, their labels, and test inputs."""
    torch.manual_seed(0)
    x, new = (np.c_[(rows.X - train.X.mean(0)) / train.X.std(0), rows.task] for rows in (train, test))
    y = (train.y - train.y.mean()) / train.y.std()
    return [torch.tensor(values, dtype=torch.float32, device=device) for values in (x, y, new)]


def _descend(loss: Callable[[], Tensor], optimisers: list[torch.optim.Optimizer], steps: int) -> None:
    for _ in range(steps):
        loss().backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


@torch.no_grad()
def _mean(model: Callable[[Tensor], Any], new: Tensor) -> Tensor:
    with gpytorch.settings.skip_posterior_variances():
        return torch.cat([model(part).mean for part in new.split(BATCH)])
