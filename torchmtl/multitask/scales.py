"""The level and scale of each task's labels, in which the default priors are stated."""

from __future__ import annotations

import torch
from torch import Tensor

_LEVEL_REACH = 10.0  # in task scales: how far from a task's own mean its prior level may lie


def task_scales(y: Tensor, task: Tensor, weight: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Each task's prior level and its scale, with as much taken from the other tasks as the data support.

    Log scales are shrunk towards their mean by empirical Bayes. All tasks get the common mean as their level, which
    leaves the real level to the model, unless a task lies so many of its own scales away that it needs its own.

    Args:
        y, task, weight: One per row.
        count: The number of independent labels in each task; it may be 0.
    """

    def total(values: Tensor) -> Tensor:
        return torch.zeros_like(count).index_add(0, task, weight * values)

    seen, mass = count > 0, total(torch.ones_like(y)).clamp_min(torch.finfo(y.dtype).tiny)
    mean = total(y) / mass
    variance, freedom = total((y - mean[task]).square()) / mass, (count - 1).clamp_min(0)
    common = mean[seen].mean()
    overall = (variance + (mean - common).square())[seen].mean()
    floor = (1e-12 * y.abs().max()).square().clamp_min(1e-200)  # below this, differences are rounding
    usable = (freedom > 0) & (variance > floor)
    if freedom.sum() < count.sum() / 4 or not usable.any():  # mostly one-row tasks, or constant labels
        scale = (overall * (1e-6 if freedom.sum() >= count.sum() / 4 else 1)).clamp_min(floor).sqrt().expand_as(mean)
    else:
        half = freedom[usable] / 2
        log = (variance * count / freedom)[usable].log() - half.digamma() + half.log()
        error = 2 * half.polygamma(1)  # twice the Gaussian's, for heavier tails
        middle = (log / (error + 1)).sum() / (1 / (error + 1)).sum()
        between = ((((log - middle).square() - error) / (error + 1)).sum() / (1 / (error + 1)).sum()).clamp_min(0)
        scale = middle.repeat(len(mean)).masked_scatter(usable, middle + (log - middle) * between / (between + error))
        scale = (scale / 2).exp()
    reach = _LEVEL_REACH * scale
    return torch.where(seen, common.clamp(mean - reach, mean + reach), common), scale.clone()
