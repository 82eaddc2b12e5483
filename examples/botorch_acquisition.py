"""One step of Bayesian optimisation helped by a related task, in two ways.

`as_model` gives BoTorch a fitted `MultiTaskRegressor`. `MultiTaskKernel` goes into a model that BoTorch fits.

python examples/botorch_acquisition.py
"""

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood

import torchmtl as tm
from torchmtl.botorch import as_model

CHEAP, COSTLY = 0, 1


def objective(x, task):
    """Both tasks peak near x = 7. The costly one's three trials all miss the peak."""
    return (1 + 0.2 * task) * torch.exp(-((x - 7) ** 2) / 2) + 0.4 * torch.sin(x)


def trials():
    x = torch.cat([torch.linspace(0, 10, 15), torch.tensor([1.5, 4.5, 9.5])]).double()
    task = torch.tensor([CHEAP] * 15 + [COSTLY] * 3)
    return x, objective(x, task), task


def propose_with_regressor(x, y, task):
    model = as_model(tm.MultiTaskRegressor().fit(x[:, None], y, task), COSTLY)
    improvement = LogExpectedImprovement(model, best_f=y[task == COSTLY].max())
    bounds = torch.tensor([[0.0], [10.0]], dtype=torch.float64)
    return optimize_acqf(improvement, bounds, q=1, num_restarts=4, raw_samples=32)[0].item()


def propose_with_kernel(x, y, task):
    bounds = torch.tensor([[0.0, 0.0], [10.0, 1.0]], dtype=torch.float64)
    model = SingleTaskGP(
        torch.column_stack([x, task]),
        y[:, None],
        covar_module=tm.MultiTaskKernel(tm.base_kernel("matern52", 0.2), tm.CentralOffset(2, 1.0, 1.0)),
        input_transform=Normalize(2, indices=[0], bounds=bounds[:, :1]),  # the task column is left as it is
    )
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    improvement = LogExpectedImprovement(model, best_f=y[task == COSTLY].max())
    candidate, _ = optimize_acqf(improvement, bounds, q=1, num_restarts=4, raw_samples=32, fixed_features={1: COSTLY})
    return candidate[0, 0].item()


if __name__ == "__main__":
    torch.manual_seed(0)
    for propose in (propose_with_regressor, propose_with_kernel):
        print(f"Next trial of the costly task, by {propose.__name__}: x = {propose(*trials()):.2f}")
