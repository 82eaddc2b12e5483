"""The default model's predictions for rows that it has not seen."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchmtl.gp.predictive import Predictive
from torchmtl.gp.solution import Solution
from torchmtl.multitask.fitted import Fitted
from torchmtl.solvers.posterior import LeaveOneOut
from torchmtl.validation.holdout import Split, leave_groups_out

RETUNE_ROWS = 3000  # distinct rows; with more, tuning has too few parameters to flatter their residuals


@dataclass(frozen=True)
class Refits:
    """Of a model for each fold of a split, with sharing or without. Gross errors stay set aside."""

    fitted: Fitted
    split: Split
    share: bool = True

    def __call__(self, train: Tensor, test: Tensor) -> Predictive:
        fitted, trust, rows = self.fitted, self.fitted.state["trust"], test.nonzero()[:, 0]
        train = train if (trust * train).any() else torch.ones_like(train)  # a lone label
        past = fitted.rows.trusted(trust * train)
        tuned = fitted.tuned_again(past, share=self.share) if self.retunes else self._once.tuned
        if self.split.whole:
            solution = Solution.of(tuned, past, "auto")  # they may lack the structure of the whole
            return fitted.predictive(fitted.columns[rows], fitted.rows.task[rows], solution)
        solution = Solution.of(tuned, fitted.solution.rows, fitted.recipe.solver) if self.retunes else self._once
        solution = replace(
            solution, saved_calibration=solution.calibrated_on(train[trust > 0]), known=solution.left_out
        )
        if self.split.use == "rows":
            return at_own_rows(fitted, solution, solution.left_out, test)
        left_out = leave_groups_out(solution.posterior.problem, self.split.ids[trust > 0], test[trust > 0])
        return at_own_rows(fitted, solution, left_out, test)

    @property
    def retunes(self) -> bool:
        return len(self.fitted.rows.twins.first) <= RETUNE_ROWS

    @property
    def _once(self) -> Solution:
        return self.fitted.solution if self.share else self.fitted.alone


def trained_residuals(fitted: Fitted) -> Tensor:
    """The training labels less the model's own predictions."""
    solution, rows = fitted.solution, fitted.rows
    trained = LeaveOneOut(solution.posterior.residuals(), torch.zeros_like(solution.rows.y))
    return rows.y - at_own_rows(fitted, solution, trained, torch.ones_like(rows.y, dtype=torch.bool)).mean()


def at_own_rows(fitted: Fitted, solution: Solution, left_out: LeaveOneOut, wanted: Tensor) -> Predictive:
    """For the `wanted` training rows, from the latent residuals and variances of those that `solution` has."""
    sound, points = fitted.state["trust"] > 0, fitted.rows.points
    centre, variance = (
        torch.zeros_like(fitted.rows.y).masked_scatter(sound, part)
        for part in (solution.posterior.problem.y - left_out.residual, left_out.variance)
    )
    if len(gross := (wanted & ~sound).nonzero()[:, 0]):
        centre[gross], variance[gross] = (
            solution.posterior.mean(points[gross]),
            solution.posterior.variance(points[gross]),
        )
    points = points[wanted.nonzero()[:, 0]]
    noise = solution.noise(points)
    total = variance[wanted] + noise / fitted.rows.weight[wanted] + solution.tuned.doubt[points.task]
    return Predictive(
        solution.tuned.warp, points.task, centre[wanted], noise, lambda: total, lambda: solution.calibration
    )
