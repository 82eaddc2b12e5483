"""The model of one target: the average of the members and, with many labels, tuned models stacked beside it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchmtl.data.features.time import can_be_time
from torchmtl.gp.predictive import Predictive
from torchmtl.kernels.inputs import SparseRows
from torchmtl.multitask.fitted import Fitted, Recipe
from torchmtl.multitask.held_out import at_own_rows
from torchmtl.multitask.updating import relabelled
from torchmtl.transfer.average import BLOCK_ENTRIES, Average, Mean, Spread
from torchmtl.transfer.domains import points
from torchmtl.transfer.evidence import MOST_LABELS, Evidence
from torchmtl.transfer.view import View
from torchmtl.validation.calibration import Calibration
from torchmtl.validation.holdout import Split

FOLDS = 5
FEW_LABELS = 40  # with more, length-scales are tuned on the target too


@dataclass(frozen=True)
class Target:
    """A weighted sum of up to three models.

    1. The average of the members.
    2. The part of that average which depends on the sources, plus a `MultiTaskRegressor` of what it leaves.
    3. A `MultiTaskRegressor` of the target alone.

    Attributes:
        evidence: Of the labelled rows, or of some if they are many.
        tuned: The two regressors, or none if the labels are few.
        shares: The weight of each model. That of the first is 0 if it could not be given all rows.
        groups: Of the rows, if they come in groups.
    """

    evidence: Evidence
    average: Average
    tuned: list[Fitted]
    shares: Tensor
    groups: Tensor | None
    saved_calibration: Calibration | None = None

    @classmethod
    def fit(cls, evidence: Evidence, time: int | None, groups: Tensor | None, earlier: Target | None = None) -> Target:
        """An `earlier` one that has tuned models lends their hyperparameters."""
        view, rows = evidence.view, evidence.rows
        target = cls(evidence.thinned, Average.fit(evidence.thinned), [], rows.y.new_ones(1), groups)
        if len(rows) <= FEW_LABELS:
            return target
        X, recipe = target._features(view), Recipe(rows.y.device, warp=False, keep_outliers=True)
        timed = time is not None and isinstance(X, Tensor) and can_be_time(X[:, time])
        options: dict[str, Any] = {"time": time if timed else False, "groups": groups, "sample_weight": rows.weight}

        def learn(at: int, y: Tensor) -> Fitted:
            if earlier is None:
                return Fitted.learn(recipe, X, y, **options)
            return relabelled(earlier.tuned[at], X, y, rows.weight, groups)

        tuned = [learn(1, rows.y)] * 2
        if not evidence.alone:
            tuned[0] = learn(0, rows.y - target._average(view).borrowed)
        left, alone = (_left_out(model)[0] for model in tuned)
        share = (rows.mean(alone * (alone - left)) / rows.mean((alone - left).square())).nan_to_num(0.0).clamp(0, 1)
        # Tuning flatters those residuals, so they cannot be compared with the average's. Its share is set instead,
        # starting from 1 so that one more label makes no jump.
        few = FEW_LABELS / len(rows)
        averaged = few * max(few, 2 / 3) if len(rows) <= MOST_LABELS else 0.0
        shares = torch.stack([share.new_tensor(averaged), (1 - averaged) * share, (1 - averaged) * (1 - share)])
        return replace(target, tuned=tuned, shares=shares)

    def mean(self, view: View) -> Tensor:
        average = self._average(view)
        if not self.tuned:
            return average.total
        left, alone = (predictive.mean() for predictive in self._tuned_at(view))
        return self.shares @ torch.stack([average.total, average.borrowed + left, alone])

    def variance(self, view: View) -> Tensor:
        """Of a new label under the model, before calibration."""
        parts = [predictive.std().square() for predictive in self._tuned_at(view)]
        if self.shares[0] > 0:
            parts.insert(0, torch.cat([self._spread.variance(view[rows]) for rows in self._blocks(view)]))
        return self.shares[-len(parts) :] @ torch.stack(parts)

    def covariance(self, view: View, groups: Tensor) -> Tensor:
        """The same of the function, for rows of those new groups."""
        raws, task = [model.read(self._features(view)) for model in self.tuned], points(view.x).task
        parts = [model.joint(raw, task, task, groups).covariance() for model, raw in zip(self.tuned, raws, strict=True)]
        if self.shares[0] > 0:
            parts.insert(0, self._spread.covariance(view))
        return torch.tensordot(self.shares[-len(parts) :], torch.stack(parts), 1)

    @cached_property
    def noise(self) -> Tensor:
        """The variance of a usual label about the function."""
        tuned = [m.solution.noise(m.rows.points).median() * m.solution.tuned.warp.scale[0] ** 2 for m in self.tuned]
        return self.shares @ torch.stack([self.average.covariances[:, -1].sum(), *tuned])

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def left_out(self) -> Tensor:
        """Each label's held-out residual and its variance, shape (2, rows)."""
        parts = [_left_out(model) for model in self.tuned]
        if self.shares[0] > 0:
            parts.insert(0, self._average_left_out())
        return torch.tensordot(self.shares[-len(parts) :], torch.stack(parts), 1)

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def calibration(self) -> Calibration:
        """Unless it was saved, it is computed on first use."""
        if self.saved_calibration is not None:
            return self.saved_calibration
        residual, variance = self.left_out
        scores = (residual / variance.sqrt())[: len(residual) * (len(residual) > 1)]
        usual = float((variance.median() - self.noise).clamp_min(0)) * (len(residual) > FEW_LABELS)
        return Calibration.of(scores, torch.zeros_like(scores, dtype=torch.long), 1, usual)

    def _average_left_out(self) -> Tensor:
        evidence = self.evidence
        if self.groups is None or (self.groups == self.groups[0]).all():
            return torch.stack([evidence.held_out(), self._spread.held_out_variance()])
        result = evidence.rows.y.repeat(2, 1)
        for train, test in Split.by_group(evidence.rows, self.groups, folds=FOLDS).folds(evidence.rows.task):
            rest, view = evidence[train.nonzero()[:, 0]], evidence.view[test.nonzero()[:, 0]]
            average = Average.fit(rest)
            result[0, test] -= average.mean(rest, view).total
            result[1, test] = Spread.of(average, rest).variance(view)
        return result

    def _tuned_at(self, view: View) -> list[Predictive]:
        raws = [model.read(self._features(view)) for model in self.tuned]
        return [model.predictive(raw, points(raw).task) for model, raw in zip(self.tuned, raws, strict=True)]

    @cached_property
    def _spread(self) -> Spread:
        with torch.inference_mode(False), torch.no_grad():
            return Spread.of(self.average, self.evidence)

    def source_shares(self) -> Tensor:
        """Of the variation of the fit over the labelled rows, the share that follows each source linearly."""
        evidence = self.evidence
        columns = evidence.profile.standardised(evidence.view)
        parts = columns * self.average.source_slopes(evidence) * self.shares[:2].sum()
        parts = torch.cat([parts, (self.mean(evidence.view) - parts.sum(1))[:, None]], 1)
        sizes = (
            parts.std(0, correction=0) if len(parts) > 1 else torch.cat([self.average.slopes.abs(), 0 * parts[0, :1]])
        )
        return (sizes / sizes.sum().clamp_min(1e-300))[:-1]

    def _average(self, view: View) -> Mean:
        blocks = (self.average.mean(self.evidence, view[rows]) for rows in self._blocks(view))
        return Mean(*map(torch.cat, zip(*blocks, strict=True)))

    def _blocks(self, view: View) -> list[slice]:
        step = BLOCK_ENTRIES // len(self.evidence.rows)
        return [slice(start, start + step) for start in range(0, len(view), step)]

    def _features(self, view: View) -> Any:
        """X for the tuned models: one dense or one sparse matrix."""
        if isinstance(view.x, Tensor):
            return view.x
        from scipy.sparse import csr_array, hstack

        scaled = self.evidence.scaling(view.x)
        assert isinstance(scaled, SparseRows)
        return hstack([csr_array(scaled.dense.cpu().numpy()), scaled.sparse], format="csr")

    def state(self, *, calibrated: bool) -> dict[str, Any]:
        return {
            "average": vars(self.average),
            "tuned": [model.saved() if calibrated else model.state for model in self.tuned],
            "shares": self.shares,
            "groups": self.groups,
            "calibration": self.calibration.state() if calibrated else None,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], evidence: Evidence) -> Target:
        tuned = [Fitted.restore(Recipe(evidence.rows.y.device), part) for part in state["tuned"]]
        calibration = state["calibration"] and Calibration(**state["calibration"])
        return cls(evidence.thinned, Average(**state["average"]), tuned, state["shares"], state["groups"], calibration)


def _left_out(model: Fitted) -> Tensor:
    """Residuals, widened as far as the model's own tuning flattered them, and their calibrated variances."""
    solution, every = model.solution, torch.ones_like(model.rows.y, dtype=torch.bool)
    predictive = at_own_rows(model, solution, solution.left_out, every)
    return torch.stack([(model.rows.y - predictive.mean()) * solution.tuned.widening[0], predictive.std().square()])
