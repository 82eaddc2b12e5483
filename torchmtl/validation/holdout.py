"""Holding rows out as a model will be used: by row, by group, as a newcomer, or by time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmtl.rows import Rows
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.linalg import inverse
from torchmtl.solvers.merge import MergedPosterior
from torchmtl.solvers.posterior import LeaveOneOut, Problem
from torchmtl.solvers.ragged import places, shuffled

FOLDS = 3
DENSE_ROWS = 3000  # up to here each group is held out alone; beyond, a fold of the groups at a time
FIRST_LABELS = 2  # that a newcomer has
_PAST = 2 / 3  # the share of the rows that come before the first stretch to be predicted


@dataclass(frozen=True)
class Split:
    """How rows are held out.

    Attributes:
        use: "rows", "inputs", "groups", "newcomer" or "future".
        ids: Rows with the same id are not independent, and leave together.
        fold: Of each row, or -1 if it always stays. Hyperparameters are tuned without the fold.
        whole: Whether the whole fold is missing from a row's prediction, and not only the rows of its id.
    """

    use: str
    ids: Tensor
    fold: Tensor
    whole: bool

    @classmethod
    def by_row(cls, rows: Rows, folds: int = FOLDS) -> Split:
        ids = rows.label_ids.unique(return_inverse=True)[1]
        return cls("rows", ids, _dealt(ids, rows.task, folds), whole=False)

    @classmethod
    def by_group(cls, rows: Rows, groups: Tensor, use: str = "groups", folds: int = FOLDS) -> Split:
        names, ids = groups.to(rows.task).unique(return_inverse=True)
        if len(names) < 2:
            raise ValueError("groups has the same value on every labelled row. At least two groups are needed.")
        return cls(use, ids, _dealt(ids, rows.task, folds), whole=len(ids) > DENSE_ROWS)

    @classmethod
    def by_newcomer(cls, rows: Rows, time: Tensor | None) -> Split | None:
        """Each task in turn keeps only its first labels. None unless a few tasks have more."""
        order = shuffled(len(rows), rows.task) if time is None else time.argsort(stable=True)
        order = order[rows.task[order].argsort(stable=True)]
        task = rows.task[order]
        later = (places(task) >= FIRST_LABELS)[order.argsort()]
        names, ids = rows.task[later].unique(return_inverse=True)
        if len(names) < FOLDS:
            return None
        fold = torch.full_like(task, -1).masked_scatter(later, _dealt(ids, 0 * ids, FOLDS))
        return cls("newcomer", rows.task, fold, whole=True)

    @classmethod
    def by_time(cls, rows: Rows, time: Tensor) -> Split | None:
        """The last rows in a few stretches, each predicted from all before it. None if no task has a past there."""
        known = time[~time.isnan()].sort().values
        shares = _PAST + (1 - _PAST) * torch.arange(FOLDS, device=time.device) / FOLDS
        starts = known[(shares * len(known)).long()].unique() if len(known) else known
        if len(starts) and (late := ~torch.isin(rows.task, rows.task[~(time >= starts[-1])])).any():
            middle = time[late].sort().values[late.sum() // 2]  # so that tasks which have just begun have a past
            starts = torch.cat([starts, middle[None]]).unique()
        fold = torch.bucketize(time.nan_to_num(-torch.inf).contiguous(), starts[starts > known[:1]], right=True) - 1
        split = cls("future", rows.task * (FOLDS + 2) + fold + 1, fold, whole=True)
        return split if any(split.folds(rows.task)) else None

    def folds(self, task: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Masks of the rows to learn from and of those to predict, which are never none."""
        for fold in range(int(self.fold.max()), -1, -1):
            train, test = self.fold != fold, self.fold == fold
            if self.use == "future":
                train = self.fold < fold
                test &= torch.isin(task, task[train])
            if test.any():
                yield train, test

    def description(self) -> str:
        """What is held out, to follow "from holding out"."""
        unit, count = self.use.removesuffix("s"), int(self.ids.max()) + 1
        what = f"one {unit} at a time" if not self.whole or count <= FOLDS else f"a share of the {unit}s at a time"
        return {
            "rows": what,
            "groups": f"{what} (there are {count:,})",
            "inputs": f"{what} (from all tasks at once)",
            "newcomer": f"all but the first {FIRST_LABELS} labels of a task",
            "future": "the last third of the rows in time, in stretches each predicted from the rows before it",
        }[self.use]


def _dealt(ids: Tensor, task: Tensor, folds: int) -> Tensor:
    """Deal each task's ids to the folds, in a pseudo-random order that is always the same."""
    order = shuffled(int(ids.max()) + 1, ids)
    order = order[torch.zeros_like(order).scatter_reduce(0, ids, task, "amax")[order].argsort(stable=True)]
    return (order.argsort() % folds)[ids]


def leave_one_out(posterior: MergedPosterior, ids: Tensor) -> LeaveOneOut:
    """The copies of a row, by `Rows.label_ids`, leave with it. The variance is the function's, without noise."""
    copies, group = ids.bincount()[ids] > 1, posterior.groups.of_row
    residual, variance = posterior.leave_one_out()
    variance = variance - posterior.problem.noise
    if copies.any():
        apart = posterior.inner.leave_one_out()
        residual = torch.where(copies, apart.residual[group], residual)
        variance = torch.where(copies, (apart.variance - posterior.inner.problem.noise)[group], variance)
    return LeaveOneOut(residual, variance.clamp_min(0))


def leave_groups_out(problem: Problem, ids: Tensor, wanted: Tensor) -> LeaveOneOut:
    """The same for any groups, and 0 but in the `wanted` rows. A group's residuals are (A⁻¹_gg)⁻¹α_g."""
    dense, rows = DensePosterior(problem), wanted.nonzero()[:, 0]
    residual, variance = torch.zeros_like(problem.y), torch.zeros_like(problem.y)
    precision, (ordered, order) = inverse(dense.factor), ids[rows].sort()
    for group in rows[order].split(ordered.unique_consecutive(return_counts=True)[1].tolist()):
        covariance = torch.linalg.inv(precision[group[:, None], group])
        residual[group], variance[group] = covariance @ dense.alpha[group], covariance.diagonal() - problem.noise[group]
    return LeaveOneOut(residual, variance.clamp_min(0))
