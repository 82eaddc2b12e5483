"""Transfer on top of a frozen pretrained network: twelve labels adapt it to a sensor with another gain and a drift.

python examples/frozen_network.py
"""

import torch
from torch import nn

import torchmtl as tm


def source_function(x):
    return torch.sin(2 * x[:, 0]) * x[:, 1] + torch.cos(x[:, 1] + x[:, 2])


def target_function(x):
    return 20 + 3 * source_function(x) + 0.5 * x[:, 2]


def inputs(count):
    return 3 * torch.rand(count, 3) - 1.5


def pretrain():
    """Stands for any trained float32 network."""
    network = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    optimiser = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(400):
        x = inputs(256)
        optimiser.zero_grad()
        nn.functional.mse_loss(network(x)[:, 0], source_function(x)).backward()
        optimiser.step()
    return network


def compare(network):
    """Test RMSE with the network as the source, and from the target's labels alone."""
    x, new = inputs(12), inputs(500)
    y = target_function(x) + 0.05 * torch.randn(len(x))
    models = tm.TransferRegressor(source_model=network).fit_target(x, y), tm.MultiTaskRegressor().fit(x, y)
    return [(model.predict(new) - target_function(new)).square().mean().sqrt().item() for model in models]


if __name__ == "__main__":
    torch.manual_seed(0)
    print("Test RMSE: {:.2f} on top of the network, {:.2f} without it".format(*compare(pretrain())))
