"""How a model's predictions for held-out rows came out, in the same way for both regressors."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.progress import counted, stage
from torchmtl.rows import Rows
from torchmtl.validation.distribution import Distribution, interval
from torchmtl.validation.holdout import Split

COVERAGE = 0.9
ENOUGH_ROWS = 400  # to judge a use that is not the report's headline


class Outcome(NamedTuple):
    """For each row, its label less the mean, and 1 or 0 for whether the interval held it. NaN if it was not tried."""

    residual: Tensor
    covered: Tensor

    @classmethod
    def untried(cls, rows: Rows) -> Outcome:
        return cls(torch.full_like(rows.y, torch.nan), torch.full_like(rows.y, torch.nan))

    @classmethod
    @stage("holding out")
    def of(
        cls,
        rows: Rows,
        split: Split,
        predict: Callable[[Tensor, Tensor], Distribution],
        *,
        intervals: bool = True,
        every_fold: bool = True,
    ) -> Outcome:
        """`predict` takes the masks of `Split.folds`, and answers for the rows of the second."""
        residual, covered = cls.untried(rows)
        for train, test in counted(folds := list(split.folds(rows.task)), len(folds)):
            distribution, y = predict(train, test), rows.y[test]
            residual[test] = y - distribution.mean()
            if intervals:
                lower, upper = interval(distribution, COVERAGE)
                covered[test] = ((lower <= y) & (y <= upper)).to(y)
            if not every_fold and residual.isfinite().sum() >= ENOUGH_ROWS:
                break
        return cls(residual, covered)
