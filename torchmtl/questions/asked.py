"""Rows that a fitted regressor is asked about, in the form that is the same for both regressors."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.data.arguments import column_values
from torchmtl.validation.distribution import Joint
from torchmtl.validation.groups import group_ids


class Asked(NamedTuple):
    """Nothing costly has been computed for them yet.

    Attributes:
        who: For each row, an id that only the rows of its task share.
        joint: From the positions of a few thousand rows at most, to what is believed of them.
        shape: That of a prediction.
    """

    who: Tensor
    joint: Callable[[Tensor], Joint]
    shape: tuple[int, ...]

    def one_each(self, method: str) -> Asked:
        """Raise if each row of X stands for every task."""
        if len(self.shape) > 1:
            raise ValueError(f"{method} needs each row's task. Give task, with a label per row or one for all.")
        return self


def new_groups(X: Any, groups: Any, column: str | None, rows: int) -> Tensor:
    """Ids of `groups`, or else of the fit's `column` if X has it. Without either, each row is a group."""
    groups = column_values(X, groups, column)
    return torch.arange(rows, device="cpu") if groups is None else group_ids(groups, rows)


def check_count(count: Any, most: float = float("inf"), why: str = "") -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
        raise ValueError(f"count must be a whole number of at least 1, got {count!r}.")
    if int(count) > most:
        raise ValueError(f"count is {count:,}, but {why} {most:,}. Ask for fewer.")
    return int(count)
