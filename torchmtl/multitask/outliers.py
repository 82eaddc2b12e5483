"""Finding gross errors in the labels from held-out residuals."""

from __future__ import annotations

import torch
from torch import Tensor

THRESHOLD = 5.0  # in standard deviations of the other residuals
HARM = 0.25  # extreme rows are left alone unless they hold this share of the squared residuals


def trust(z: Tensor, task: Tensor, weight: Tensor, num_tasks: int) -> Tensor:
    """A factor for each row's weight: 1, or for a gross error what makes it count like an ordinary residual.

    Args:
        z: Held-out residuals over their standard deviations, up to a factor per task.
        task, weight: One per row.
    """
    size = z.abs()
    typical = _quantile(size, weight, 0.5)
    if typical <= 0:
        return torch.ones_like(z)
    # A mean of logarithms is a scale that a few gross errors hardly move. Each task's leans on the common one.
    log = (size / typical).clamp_min(1e-6).log()
    log = log - log @ weight / weight.sum()
    total, mass = (z.new_zeros(num_tasks).index_add(0, task, values) for values in (weight * log, weight))
    size = size / (total / (mass + 5)).exp()[task]
    # Starting from the bulk, the scale grows to take in a tail that merely thins out.
    scale = _quantile(size, weight, 0.9) / 1.645
    for _ in range(20):
        inside = weight * (size <= THRESHOLD * scale)
        scale = torch.maximum(scale, (inside @ size.square() / inside.sum()).sqrt())
    gross = size > THRESHOLD * scale
    if (weight * gross) @ size.square() < HARM * weight @ size.square():
        return torch.ones_like(z)
    return torch.where(gross, (scale / size).square(), 1.0)


def _quantile(values: Tensor, weight: Tensor, level: float) -> Tensor:
    ordered, order = values.sort()
    mass = weight[order].cumsum(0)
    return ordered[torch.searchsorted(mass, level * mass[-1] * (1 - 1e-9))]
