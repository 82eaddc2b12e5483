"""Error bars of a solved model, calibrated on its leave-one-out residuals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.multitask.fitting import Solution, condition
from torchmtl.multitask.holdout import Plan, independent_labels
from torchmtl.multitask.retuning import RETUNE_ROWS, retune
from torchmtl.risk.intervals import FEWEST_TO_RANK, interval_multiplier, std_multiplier

if TYPE_CHECKING:
    from torchmtl.multitask.regressor import MultiTaskRegressor

ENOUGH_ROWS = 400  # in one half, for the other not to be needed
MOST_WIDENING = 2.0  # a model tuned on two or three labels can be off by any factor


@dataclass(frozen=True)
class Calibration:
    """Scales the model's standard deviation of a new label, which grows away from the data.

    Attributes:
        scores: For each independent label, its leave-one-out residual over that standard deviation, times `_widening`.
        tamed: The same, with gross errors cut down to an ordinary size, since one would swamp a mean of squares.
    """

    solution: Solution
    scores: Tensor
    tamed: Tensor

    @classmethod
    def of(cls, model: MultiTaskRegressor) -> Calibration:
        """Computed on first use, without random numbers, and kept for as long as the model's fit."""
        solution, kept = model._fitted.solution, vars(model._fitted)
        if "calibration" not in kept:
            with torch.inference_mode(False), torch.no_grad():
                scores, labels = _scores(solution), independent_labels(solution.posterior).unique()
                scores = scores[labels] * _widening(model, scores, labels)
                kept["calibration"] = cls(solution, scores, scores * solution.trust[labels].sqrt())
        return kept["calibration"]

    def std(self, points: Points) -> Tensor:
        return std_multiplier(self.tamed) * self.solution.variance(points).sqrt()

    def interval(self, points: Points, coverage: float) -> tuple[Tensor, Tensor]:
        scores = self.tamed if len(self.scores) < FEWEST_TO_RANK else self.scores
        reach = interval_multiplier(scores, coverage) * self.solution.variance(points).sqrt()
        mean = self.solution.mean(points)
        return mean - reach, mean + reach


def _scores(solution: Solution) -> Tensor:
    residual, variance = solution.leave_one_out()
    return residual / variance.sqrt()


def _widening(model: MultiTaskRegressor, scores: Tensor, labels: Tensor) -> float:
    """How much larger the scores of new rows will be than those of rows that the hyperparameters were tuned on.

    With p parameters tuned on n rows, the log-likelihood of a row is p/2n too good if it was among them, p/2n too poor
    if it is new, and p/n too poor under a tuning on the other half. So new rows lie two thirds of the way from the
    first to the last, both of which can be measured.
    """
    solution = model._fitted.solution
    if len(labels) < 2 or len(solution.sample.groups.first) > RETUNE_ROWS:
        return 1.0
    half = Plan.of(solution.posterior, None, model.solver, folds=2).fold
    seen = unseen = 0.0
    for side in range(1 if len(labels) >= 2 * ENOUGH_ROWS else 2):
        tuned = retune(model, (half != side).nonzero()[:, 0])
        rows = labels[half[labels] == side]
        trust = solution.trust[rows].sqrt()  # gross errors are large either way, and would hide the difference
        seen += float(trust @ scores[rows].abs())
        unseen += float(trust @ _scores(condition(tuned, solution.sample, solution.trust, model.solver))[rows].abs())
    return min((unseen / seen) ** (2 / 3), MOST_WIDENING) if unseen > seen > 0 else 1.0
