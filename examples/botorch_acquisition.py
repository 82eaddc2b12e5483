"""`MultiTaskKernel` as a BoTorch model's `covar_module`: one step of Bayesian optimisation helped by a related task.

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

CHEAP, COSTLY = 0, 1


def objective(x, task):
    """Both tasks peak near x = 7. The costly one's three trials all miss the peak."""
    return (1 + 0.2 * task) * torch.exp(-((x - 7) ** 2) / 2) + 0.4 * torch.sin(x)


def propose():
    x = torch.cat([torch.linspace(0, 10, 15), torch.tensor([1.5, 4.5, 9.5])]).double()
    task = torch.tensor([CHEAP] * 15 + [COSTLY] * 3)
    y, bounds = objective(x, task), torch.tensor([[0.0, 0.0], [10.0, 1.0]], dtype=torch.float64)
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
    print(f"Next trial of the costly task: x = {propose():.2f}")
