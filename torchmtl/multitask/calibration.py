"""Error bars of a solved model, calibrated on its leave-one-out residuals."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.multitask.evidence import DefaultEvidence, Evidence
from torchmtl.multitask.fitting import Solution, condition
from torchmtl.multitask.holdout import Plan, independent_labels, leave_one_out
from torchmtl.multitask.subsample import WHOLE
from torchmtl.multitask.tuning import Tuner
from torchmtl.risk.intervals import FEWEST_TO_RANK, interval_multiplier, std_multiplier
from torchmtl.training.newton import Newton

if TYPE_CHECKING:
    from torchmtl.multitask.regressor import MultiTaskRegressor

RETUNE_ROWS = 2 * WHOLE  # distinct rows; with more, tuning has too few parameters to flatter their residuals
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
    residual, variance = leave_one_out(solution.posterior)
    return residual / (variance + solution.tuned.model.noise[solution.sample.points.task]).sqrt()


def _widening(model: MultiTaskRegressor, scores: Tensor, labels: Tensor) -> float:
    """How much larger the scores of new rows will be than those of rows that the hyperparameters were tuned on.

    With p parameters tuned on n rows, the log-likelihood of a row is p/2n too good if it was among them, p/2n too poor
    if it is new, and p/n too poor under a tuning on the other half. So new rows lie two thirds of the way from the
    first to the last, both of which can be measured.
    """
    solution, smooth = model._fitted.solution, model._fitted.scaler.smooth
    if len(labels) < 2 or len(solution.sample.groups.first) > RETUNE_ROWS:
        return 1.0
    half = Plan.of(solution.posterior, None, model.solver, folds=2).fold
    trusted = replace(solution.sample, weight=solution.sample.weight * solution.trust)
    seen = unseen = 0.0
    for side in range(1 if len(labels) >= 2 * ENOUGH_ROWS else 2):
        tuned = _PlainTuner(smooth, model._templates()).tune(trusted[(half != side).nonzero()[:, 0]])
        rows = labels[half[labels] == side]
        trust = solution.trust[rows].sqrt()  # gross errors are large either way, and would hide the difference
        seen += float(trust @ scores[rows].abs())
        unseen += float(trust @ _scores(condition(tuned, solution.sample, solution.trust, model.solver))[rows].abs())
    return min((unseen / seen) ** (2 / 3), MOST_WIDENING) if unseen > seen > 0 else 1.0


class _PlainTuner(Tuner):
    """Takes the steps in a plain loop, since predicting must not import Lightning."""

    def _descend(self, evidence: Evidence, steps: int) -> None:
        free, start = [p for p in evidence.parameters() if p.requires_grad], evidence().item()

        @torch.enable_grad()
        def closure() -> Tensor:
            evidence.zero_grad()
            if not (loss := evidence()).isfinite():  # line searches recover from a finite penalty only
                return torch.full_like(loss, start + abs(start) + 1)
            loss.backward()
            return loss.detach()

        if not isinstance(evidence, DefaultEvidence):
            torch.optim.LBFGS(free, max_iter=steps, tolerance_change=1e-3, line_search_fn="strong_wolfe").step(closure)
            return
        gain = max(0.5, 0.002 * sum(map(len, evidence.blocks)))
        newton = Newton(free, value=evidence, curvature=evidence.curvature, tolerance=gain)
        for _ in range(steps):
            newton.step(closure)
            if newton.converged:
                break
