"""How much the loss changes when one training row is removed."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.linalg import inverse
from torchmtl.solvers.posterior import Problem

MOST_ROWS = 12_000  # two matrices of this side take 2.3 GB


class Stability(NamedTuple):
    """For each task, the largest change in squared error that removing one of its rows makes. Shapes (T,)."""

    own_task: Tensor  # in the loss on that task
    any_task: Tensor  # in the loss on any task

    @property
    def overall(self) -> float:
        """β: whichever row is removed, and wherever the loss is taken."""
        return self.any_task.max().item()


@torch.no_grad()
def measured_stability(problem: Problem, scale: Tensor | None = None) -> Stability:
    """The real largest changes in loss over the training rows, the removed one included, with no refits.

    With A = G + D and D = diag(noise), removing row i at a fixed ridge adds (I - D A⁻¹)_ji·r_i to the residual of row
    j, where r_i = α_i / A⁻¹_ii is the leave-one-out residual. This takes O(n³) time.

    Args:
        problem: At most 12,000 rows.
        scale: For each task, what one unit of the problem's labels is in the units wanted.
    """
    if len(problem) > MOST_ROWS:
        raise ValueError(
            f"Measured stability compares every pair of rows, so it takes up to {MOST_ROWS:,} rows, not "
            f"{len(problem):,}. Fit on a sample, or use the bounds, which take any number."
        )
    posterior = DensePosterior(problem)
    precision, task = inverse(posterior.factor), problem.points.task
    residual, held_out = problem.noise * posterior.alpha, posterior.alpha / precision.diagonal()
    own, anywhere = problem.y.new_zeros(2, problem.covariance.num_tasks)
    for rows in problem.points.blocks(len(problem)):
        shift = -precision[rows] * problem.noise
        shift.diagonal(rows.start).add_(1)
        shift *= held_out[rows, None]
        change = (shift * (shift + 2 * residual)).abs() * (1 if scale is None else scale[task].square())
        anywhere.scatter_reduce_(0, task[rows], change.amax(1), "amax")
        own.scatter_reduce_(0, task[rows], (change * (task[rows, None] == task)).amax(1), "amax")
    return Stability(own, anywhere)
