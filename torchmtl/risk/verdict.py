"""Whether sharing helped: a paired comparison of held-out errors."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.risk.intervals import student_t

CONFIDENCE = 0.9  # of the interval, so that each verdict is a one-sided test at 5%
NEGLIGIBLE = 0.01  # a smaller gain or loss is no difference, however certain
FEWEST_TO_COMPARE = 3  # independent rows or groups


class Gain(NamedTuple):
    """1 - (RMSE with sharing) / (RMSE alone), with a 90% confidence interval. NaN where it cannot be told."""

    value: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        if self.low > 0 and self.value > NEGLIGIBLE:
            return "helped"
        return "hurt" if self.high < 0 and self.value < -NEGLIGIBLE else "no clear difference"


def gain(shared: Tensor, alone: Tensor, *, weight: Tensor | None = None, groups: Tensor | None = None) -> Gain:
    """Compare two models by their held-out residuals on the same rows.

    The interval is Student-t on the log of the RMSE ratio, with a jackknife standard error.

    Args:
        shared: Residuals of the model that borrows from other tasks, shape (n,).
        alone: Residuals of the model that does not.
        weight: Each row's weight in the RMSE.
        groups: Integer ids of rows that are not independent. The jackknife then leaves out whole groups.
    """
    losses = torch.stack([shared, alone], 1).square() * (1 if weight is None else weight[:, None])
    if groups is not None:
        names, position = groups.unique(return_inverse=True)
        losses = losses.new_zeros(len(names), 2).index_add(0, position, losses)
    n, total = len(losses), losses.sum(0)
    if not total[1] > 0:
        return Gain(0.0 if n and total[0] == 0 else math.nan, math.nan, math.nan)
    ratio = math.sqrt(total[0] / total[1])
    if n < FEWEST_TO_COMPARE:
        return Gain(1 - ratio, math.nan, math.nan)
    rest = (total - losses).clamp_min(1e-12 * total.sum()).log()
    error = (rest[:, 0] - rest[:, 1]).std(correction=0).item() * math.sqrt(n - 1) / 2
    reach = math.exp(student_t(CONFIDENCE, n - 1) * error)
    return Gain(1 - ratio, 1 - ratio * reach, 1 - ratio / reach)
