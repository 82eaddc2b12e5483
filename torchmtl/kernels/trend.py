"""The default model's trend in time, as a GPyTorch kernel."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from torchmtl.kernels.columns import Trend


class TrendKernel(Kernel):
    """On one column: a random walk and a steady drift, which both start from the time `pivot`."""

    def __init__(self, active_dims: tuple[int] | None = None) -> None:
        super().__init__(active_dims=active_dims)
        self.log_walk, self.log_drift, self.pivot = (nn.Parameter(torch.zeros(1)) for _ in range(3))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        trend = Trend(0, self.log_walk.exp(), self.log_drift.exp(), self.pivot)
        return trend(x1, x2) if diag else trend(x1.unsqueeze(-2), x2.unsqueeze(-3))
