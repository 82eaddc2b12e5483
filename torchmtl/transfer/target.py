"""The model of one target: the average of the members and, with many labels, tuned models stacked beside it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.inputs import SparseRows
from torchmtl.multitask.fitted import Fitted, Recipe
from torchmtl.risk.intervals import reliance, std_multiplier
from torchmtl.transfer.average import Average, Mean, Spread
from torchmtl.transfer.components import Scaling
from torchmtl.transfer.domains import Sample, points
from torchmtl.transfer.evidence import MOST_LABELS, Evidence, HeldOut
from torchmtl.transfer.view import Profile, View
from torchmtl.validation.calibration import Calibration

FEW_LABELS = 40  # with more, length-scales are tuned on the target too
_BLOCK_ENTRIES = 2**16  # pairs of a label and a query, each of which takes a number per component


@dataclass(frozen=True)
class Target:
    """A weighted sum of up to three models.

    1. The average of the members.
    2. The part of that average which depends on the sources, plus a `MultiTaskRegressor` of what it leaves.
    3. A `MultiTaskRegressor` of the target alone.

    Attributes:
        view, rows: The distinct labelled rows.
        tuned: The two regressors, or none if the labels are few.
        shares: The weight of each model. That of the first is 0 if it could not be given all rows.
    """

    view: View
    rows: Sample
    evidence: Evidence
    average: Average
    tuned: list[Fitted]
    shares: Tensor
    saved_calibration: list[Any] | None = None

    @classmethod
    def fit(cls, view: View, rows: Sample, profile: Profile, scaling: Scaling, logger: Any = None) -> Target:
        evidence = Evidence(view, rows, profile, scaling).thinned()
        target = cls(view, rows, evidence, Average.fit(evidence), [], rows.y.new_ones(1))
        if len(rows) <= FEW_LABELS:
            return target
        X, labels = target._features(view), (rows.y - target._average(view).borrowed, rows.y)
        tuned = [
            Fitted.learn(Recipe(y.device), X, y, sample_weight=rows.weight, logger=log)
            for y, log in zip(labels, (logger, None), strict=True)
        ]
        left, alone = (model.solution.leave_one_out().residual for model in tuned)
        share = (rows.mean(alone * (alone - left)) / rows.mean((alone - left).square())).nan_to_num(1.0).clamp(0, 1)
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
        left, alone = (model.solution.mean(points(model.inputs(self._features(view)))) for model in self.tuned)
        return self.shares @ torch.stack([average.total, average.borrowed + left, alone])

    def variance(self, view: View) -> Tensor:
        """Of a new label under the model, before calibration."""
        parts = [m.solution.variance(points(m.inputs(self._features(view)))) for m in self.tuned]
        if self.shares[0] > 0:
            parts.insert(0, torch.cat([self._spread.variance(view[rows]) for rows in self._blocks(view)]))
        return self.shares[-len(parts) :] @ torch.stack(parts)

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def calibration(self) -> Calibration:
        """From each label's held-out residual. Unless it was saved, it is computed on first use."""
        if self.saved_calibration is not None:
            return Calibration(*self.saved_calibration)
        parts = [_leave_one_out(model) for model in self.tuned]
        if self.shares[0] > 0:
            parts.insert(0, torch.stack([self.held_out_members.residual, self._spread.held_out_variance()]))
        residual, variance = torch.tensordot(self.shares[-len(parts) :], torch.stack(parts), 1)
        scores = (residual / variance.sqrt())[: len(residual) * (len(residual) > 1)]
        # A few small residuals are more often luck than proof, so they may widen the model's error bars but no more.
        size = std_multiplier(scores)
        return Calibration.of(scores / min(size, 1) ** (1 - reliance(len(scores))) if size else torch.ones_like(scores))

    def interval(self, view: View, coverage: float) -> tuple[Tensor, Tensor]:
        return self.calibration.interval(self.mean(view), self.variance(view), coverage)

    @cached_property
    def held_out_members(self) -> HeldOut:
        return self.evidence.held_out()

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
        step = _BLOCK_ENTRIES // len(self.evidence.rows)
        return [slice(start, start + step) for start in range(0, len(view), step)]

    def _features(self, view: View) -> Any:
        """X for the tuned models: one dense or one sparse matrix."""
        if isinstance(view.x, Tensor):
            return view.x
        from scipy.sparse import csr_array, hstack

        scaled = self.evidence.scaling(view.x)
        assert isinstance(scaled, SparseRows)
        return hstack([csr_array(scaled.dense.cpu().numpy()), scaled.sparse], format="csr")

    def state(self) -> dict[str, Any]:
        return {
            "view": self.view.state(),
            "y": self.rows.y,
            "weight": self.rows.weight,
            "scaling": vars(self.evidence.scaling),
            "average": vars(self.average),
            "tuned": [model.state for model in self.tuned],
            "shares": self.shares,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], profile: Callable[[View, Tensor], Profile], calibration: Any) -> Target:
        view, y = View.from_state(state["view"]), state["y"]
        rows = Sample(view.x, y, state["weight"])
        evidence = Evidence(view, rows, profile(view, y), Scaling(**state["scaling"])).thinned()
        tuned = [Fitted.restore(Recipe(y.device), part) for part in state["tuned"]]
        return cls(view, rows, evidence, Average(**state["average"]), tuned, state["shares"], calibration)


def _leave_one_out(model: Fitted) -> Tensor:
    """Residuals and their variances. The residuals are widened as far as the model's own tuning flattered them."""
    residual, variance = model.solution.leave_one_out()
    widening = model.calibration.scores.abs().mean() / (residual.abs() / variance.sqrt()).mean()
    return torch.stack([residual * widening.nan_to_num(1.0), variance])
