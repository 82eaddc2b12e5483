"""The chance that a task is unlike the others.

Tasks that agree do not show that the next one will. So with a chance that falls as they grow in number, each has a
further error of any size. Its own labels say how likely each size is.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchmtl.rows import Rows
from torchmtl.validation.calibration import TASK_LABELS

_SIZES = (-3.0, 0.5, 8)  # of that error's variance: powers of ten, times that of a task's labels
_FREEDOM = 4.0  # of a Student-t residual, so that one odd label does not prove a task unlike


def unlike_others(tasks: int) -> float:
    """By Laplace's rule of succession, after so many that are alike."""
    return 1 / (tasks + 2)


def departure(rows: Rows, residual: Tensor, variance: Tensor, offsets: Tensor) -> Tensor:
    """For each task, the mean variance of that error. With many labels it fades, as the task's calibration takes over.

    Args:
        rows, residual, variance: With latent labels; their held-out residuals; and the variances of those.
        offsets: Each task's mean squared distance from the function that all share; NaN if it has no labels.
    """
    y, task = rows.y, rows.task
    unit = rows.mean((y - rows.task_means(y, len(offsets))[task]).square() + residual.square())
    sizes, unlike = torch.cat([y.new_zeros(1), unit * torch.logspace(*_SIZES).to(y)]), unlike_others(len(task.unique()))
    usual = ((offsets.nansum() - offsets) / (offsets.isfinite().sum() - 1))[:, None] + sizes
    log = y.new_tensor([1 - unlike, *[unlike / _SIZES[2]] * _SIZES[2]]).log()
    log = log - (offsets[:, None] / usual + usual.log()).nan_to_num(0.0, 0.0, 0.0) / 2
    for column, size in zip(log.T, sizes, strict=True):
        misfit = (_FREEDOM + 1) * (residual.square() / (variance + size) / _FREEDOM).log1p()
        column.index_add_(0, task, (misfit + (variance + size).log()) / -2)
    return log.softmax(1) @ sizes / (1 + (task.bincount(minlength=len(offsets)) / TASK_LABELS).square())
