"""The covariance that `MultiTaskRegressor` tuned, in a stock GPyTorch model.

python examples/tuned_kernel.py
"""

import gpytorch
import numpy as np
import pandas as pd
import torch

import torchmtl as tm


class ExactGP(gpytorch.models.ExactGP):
    def __init__(self, regressor, frame, y):
        x = regressor.transform(frame, "site")
        labels, noise = regressor.warp_labels(y, frame["site"]), regressor.noise_at(frame, "site")
        super().__init__(x, labels, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise))
        self.covar_module, self.task_means = regressor.kernel_, regressor.prior_mean_

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.task_means[x[..., -1].long()], self.covar_module(x))


def make_frame(count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"dose": rng.uniform(0, 6, count), "site": rng.choice(["east", "north", "west"], count)})
    return frame.assign(y=np.sin(frame["dose"]) + (frame["site"] == "west") + rng.normal(0, 0.1, count))


@torch.no_grad()
def largest_difference():
    train, new = make_frame(90, seed=0), make_frame(30, seed=1)
    regressor = tm.MultiTaskRegressor().fit(train, "y", "site")
    model = ExactGP(regressor, train, train["y"]).eval()
    # These labels have both signs, so they are not warped, and the latent mean is the prediction.
    return (model(regressor.transform(new, "site")).mean - regressor.predict(new, "site")).abs().max().item()


if __name__ == "__main__":
    print(f"GPyTorch's mean differs from the regressor's by at most {largest_difference():.1e}")
