"""From a sample to a solved model: tune, solve, and repeat without gross errors if there are any."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.multitask.holdout import leave_one_out
from torchmtl.multitask.model import Tuned
from torchmtl.multitask.outliers import trust
from torchmtl.multitask.sample import Sample
from torchmtl.multitask.tuning import Tuner
from torchmtl.solvers.choose import solve
from torchmtl.solvers.merge import MergedPosterior
from torchmtl.solvers.posterior import LeaveOneOut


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

    def mean(self, points: Points) -> Tensor:
        return self.tuned.centre[points.task] + self.tuned.scale[points.task] * self.posterior.mean(points)

    def variance(self, points: Points) -> Tensor:
        """Of a new label under the model, noise included."""
        variance = self.posterior.variance(points) + self.tuned.model.noise[points.task]
        return variance * self.tuned.scale[points.task].square()

    def leave_one_out(self) -> LeaveOneOut:
        """At these hyperparameters, with the variance that a new label would have. Copies of a row leave with it."""
        residual, variance = leave_one_out(self.posterior)
        task = self.sample.points.task
        scale = self.tuned.scale[task]
        return LeaveOneOut(residual * scale, (variance + self.tuned.model.noise[task]) * scale.square())


def condition(tuned: Tuned, sample: Sample, trust: Tensor, solver: str) -> Solution:
    """Solve for `sample` with hyperparameters that may come from other rows."""
    return Solution(sample, trust, tuned, solve(tuned.problem(sample.points, sample.y, sample.weight * trust), solver))


def fit(sample: Sample, tuner: Tuner, solver: str) -> Solution:
    def attempt(trusted: Tensor) -> Solution:
        return condition(tuner.tune(replace(sample, weight=sample.weight * trusted)), sample, trusted, solver)

    plain = best = attempt(torch.ones_like(sample.y))
    if not (sample.y - sample.y.median()).abs().median():  # mostly one value: the rest are the signal
        return plain
    residual, variance = plain.leave_one_out()
    allowed = 1.1 * sample.weight @ (residual / plain.tuned.scale[sample.points.task]).square()
    for _ in range(3):
        trusted = trust(residual / variance.sqrt(), sample.points.task, sample.weight, sample.num_tasks)
        if torch.equal(trusted < 1, best.trust < 1) and (trusted / best.trust).log().abs().max() < 3:
            break
        robust = attempt(trusted)
        residual, variance = robust.leave_one_out()
        # Rows that predict each other are a feature of the function, however extreme.
        if sample.weight @ (residual / plain.tuned.scale[sample.points.task]).square() > allowed:
            break
        best = robust
    return best
