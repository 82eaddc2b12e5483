"""From a sample to a solved model: tune, solve, and repeat without gross errors if there are any."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.multitask.model import Tuned
from torchmtl.multitask.outliers import trust
from torchmtl.multitask.sample import Sample
from torchmtl.multitask.tuning import Tuner
from torchmtl.solvers.choose import solve
from torchmtl.solvers.merge import MergedPosterior
from torchmtl.solvers.posterior import LeaveOneOut
from torchmtl.solvers.team import ALONE, Team
from torchmtl.validation.holdout import leave_one_out


@dataclass(frozen=True)
class Solution:
    """A tuned model conditioned on a sample, answering in the labels' own units.

    Attributes:
        sample: The rows, with the user's weights.
        trust: Multiplies each row's weight: 1, or less for a gross error.
    """

    sample: Sample
    trust: Tensor
    tuned: Tuned
    posterior: MergedPosterior

    @property
    def noise(self) -> Tensor:
        """Each task's noise variance, in units of its scale."""
        factor = self.posterior.noise_factor
        return self.tuned.model.noise * (1 if factor is None else factor)

    def mean(self, points: Points) -> Tensor:
        return self.tuned.centre[points.task] + self.tuned.scale[points.task] * self.posterior.mean(points)

    def variance(self, points: Points) -> Tensor:
        """Of a new label under the model, noise included."""
        variance = self.posterior.variance(points) + self.noise[points.task]
        return variance * self.tuned.scale[points.task].square()

    def leave_one_out(self) -> LeaveOneOut:
        """At these hyperparameters, with the variance that a new label would have. Copies of a row leave with it."""
        return self._left_out

    def scores(self) -> Tensor:
        """Each row's leave-one-out residual over its standard deviation."""
        residual, variance = self.leave_one_out()
        return residual / variance.sqrt()

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _left_out(self) -> LeaveOneOut:
        residual, variance = leave_one_out(self.posterior)
        task = self.sample.points.task
        scale = self.tuned.scale[task]
        return LeaveOneOut(residual * scale, (variance + self.noise[task]) * scale.square())


def condition(tuned: Tuned, sample: Sample, trust: Tensor, solver: str, team: Team = ALONE) -> Solution:
    """Solve for `sample` with hyperparameters that may come from other rows."""
    problem = tuned.problem(sample.points, sample.y, sample.weight * trust)
    return Solution(sample, trust, tuned, solve(problem, solver, groups=sample.groups, team=team))


def fit(sample: Sample, tuner: Tuner, solver: str, team: Team = ALONE) -> Solution:
    """Every choice is made by the team's first process."""

    def attempt(trusted: Tensor) -> Solution:
        state = team.from_first(lambda: tuner.tune(replace(sample, weight=sample.weight * trusted)).state())
        return condition(tuner.restore(state), sample, trusted, solver, team)

    plain = best = attempt(torch.ones_like(sample.y))
    for _ in range(3):
        if (trusted := team.from_first(partial(_revised_trust, best))) is None:
            break
        robust = attempt(trusted)
        if team.from_first(partial(_predicts_worse, robust, plain)):
            break
        best, before = robust, best
        if team.from_first(partial(_barely_differs, best, before)):
            break
    return best


def _revised_trust(solution: Solution) -> Tensor | None:
    """None if the solution's own is about right."""
    sample, rough = solution.sample, solution.posterior.rough_scores()
    judge = partial(trust, task=sample.points.task, weight=sample.weight, num_tasks=sample.num_tasks)
    if not (sample.y - sample.y.median()).abs().median():  # mostly one value: the rest are the signal
        return None
    if rough is not None and solution.trust.min() == 1 and judge(rough).min() == 1:
        return None
    trusted = judge(solution.scores())
    changed = ((trusted < 1) != (solution.trust < 1)).sum() > 0.1 * (solution.trust < 1).sum()
    return trusted if changed or (trusted / solution.trust).log().abs().max() > 4 else None


def _predicts_worse(robust: Solution, plain: Solution) -> bool:
    """Rows that predict each other are a feature of the function, however extreme they are."""
    return bool(_error(robust, plain) > 1.1 * _error(plain, plain))


def _barely_differs(robust: Solution, before: Solution) -> bool:
    """Whether the trusted rows are predicted no better than before, so that another round would find nothing new."""
    trusted = robust.trust == 1
    return bool(_error(robust, robust, trusted) > 0.95 * _error(before, robust, trusted))


def _error(solution: Solution, unit: Solution, rows: Tensor | bool = True) -> Tensor:
    """The squared leave-one-out residuals of `rows`, in the task scales of `unit`."""
    sample = solution.sample
    weight = sample.weight * rows / unit.tuned.scale[sample.points.task].square()
    return weight @ solution.leave_one_out().residual.square()
