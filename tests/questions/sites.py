"""A table of sites whose parts are known, and a Gaussian process in NumPy with a regressor's settings."""

import numpy as np
import pandas as pd
import torch

NOISE = 0.2


def parts(frame):
    return pd.DataFrame(
        {"x": np.sin(frame["x"]), "z": 0.5 * frame["z"], "junk": 0.0, "kind": 1.0 * (frame["kind"] == "v")}
    )


def table(count, seed=0, sites="abcd"):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.uniform(0, 6, count), "z": rng.normal(size=count), "junk": rng.normal(size=count)})
    frame = frame.assign(kind=rng.choice(list("uuvw"), count), site=np.resize(list(sites), count))
    return frame.assign(y=parts(frame).sum(axis=1) + (frame["site"] == "b") - 0.5 + rng.normal(0, NOISE, count))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@torch.no_grad()
def posterior(model, known, new, weight=1.0):
    """The latent mean and covariance at `new` given the rows `known`, from the model's exported parts."""
    x = model.transform(pd.concat([known, new]))
    gram, mean, size = model.kernel_(x).to_dense().numpy(), model.prior_mean_[x[:, -1].long()].numpy(), len(known)
    gain = np.linalg.solve(gram[:size, :size] + np.diag(model.noise_at(known).numpy() / weight), gram[:size, size:]).T
    labels = model.warp_labels(known["y"], known["site"]).numpy()
    return mean[size:] + gain @ (labels - mean[:size]), gram[size:, size:] - gain @ gram[:size, size:]
