"""Error bars of a solved model, calibrated on its leave-one-out residuals."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.multitask.fitting import Solution
from torchmtl.multitask.holdout import independent_labels, leave_one_out
from torchmtl.risk.intervals import interval_multiplier, std_multiplier


@dataclass(frozen=True)
class Calibration:
    """Scales the model's standard deviation of a new label, which grows away from the data.

    Attributes:
        scores: For each independent label, its held-out residual over that standard deviation.
    """

    solution: Solution
    scores: Tensor

    @classmethod
    def of(cls, solution: Solution) -> Calibration:
        residual, variance = leave_one_out(solution.posterior)
        scores = residual / (variance + solution.tuned.model.noise[solution.sample.points.task]).sqrt()
        return cls(solution, scores[independent_labels(solution.posterior).unique()])

    def std(self, points: Points) -> Tensor:
        return std_multiplier(self.scores) * self.solution.variance(points).sqrt()

    def interval(self, points: Points, coverage: float) -> tuple[Tensor, Tensor]:
        reach = interval_multiplier(self.scores, coverage) * self.solution.variance(points).sqrt()
        mean = self.solution.mean(points)
        return mean - reach, mean + reach
