"""A tuned model, conditioned on rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torchmtl.gp.large import LargePosterior
from torchmtl.gp.model import Tuned
from torchmtl.gp.predictive import Predictive
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import dense_part
from torchmtl.rows import Rows
from torchmtl.solvers.choose import exact_rows, extend, restore, solve
from torchmtl.solvers.merge import MergedPosterior
from torchmtl.solvers.posterior import LeaveOneOut
from torchmtl.solvers.ragged import shuffled, spaced
from torchmtl.solvers.team import ALONE, Team
from torchmtl.validation.calibration import Calibration
from torchmtl.validation.departure import departure
from torchmtl.validation.distribution import Joint
from torchmtl.validation.holdout import leave_one_out

_OFFSET_ROWS = 8  # of each task
_LIFT_ROWS = 50_000
_VARIATION_ROWS = 3000


@dataclass(frozen=True)
class Solution:
    """Variances and residuals are on the latent scale, and a `Predictive` is in the labels' units.

    Attributes:
        saved_calibration, known: `calibration` and `left_out`, if they are at hand.
    """

    rows: Rows
    tuned: Tuned
    posterior: MergedPosterior
    saved_calibration: Calibration | None = None
    known: LeaveOneOut | None = None

    @classmethod
    def of(cls, tuned: Tuned, rows: Rows, solver: str, team: Team = ALONE, *, approximate: bool = True) -> Solution:
        """The hyperparameters may come from other rows."""
        cells = tuned.cells if approximate else None
        return cls(rows, tuned, solve(tuned.problem(rows), solver, groups=rows.twins, team=team, cells=cells))

    @classmethod
    def restore(cls, tuned: Tuned, rows: Rows, state: dict[str, Any]) -> Solution:
        """`state` has the "solution" and any "calibration"."""
        calibration = state["calibration"] and Calibration(**state["calibration"])
        return cls(rows, tuned, restore(tuned.problem(rows), state["solution"], tuned.cells), calibration)

    def again(self, tuned: Tuned, tasks: Tensor, rows: Rows, solver: str) -> Solution:
        """For other rows, with nothing tuned or trained. The tasks of `tuned` are copies of those `tasks` of this one.

        An exact solution stays exact for twice the rows that a fit would.
        """
        inner = self.posterior.inner
        large = isinstance(inner, LargePosterior)
        carried = inner.carried_on(tasks) if isinstance(inner, LargePosterior) else {}
        approximate = large or (solver == "auto" and len(rows.twins.first) > 2 * exact_rows(rows.x))
        if not approximate and (posterior := extend(self.posterior, tuned.problem(rows), rows.twins)):
            return Solution(rows, tuned, posterior)
        frozen = replace(tuned, cells=partial(tuned.cells, carried=carried))
        return replace(Solution.of(frozen, rows, inner.name if large else solver, approximate=approximate), tuned=tuned)

    def predictive(self, points: Points) -> Predictive:
        centre, noise = self._damped(points, self.posterior.mean(points)), self.noise(points)
        return Predictive(
            self.tuned.warp, points.task, centre, noise, lambda: self.variance(points), lambda: self.calibration
        )

    def joint(self, points: Points, who: Tensor, unknown: Tensor) -> Joint:
        """`unknown` is each label's further variance. For `who`, see `Covariance.among`."""
        covariance = self.posterior.joint(points, who) + self.tuned.doubt[points.task] * (who[:, None] == who)
        variance = covariance.diagonal().clamp_min(0) + self.noise(points) + unknown
        return replace(self.predictive(points), variance=lambda: variance).joint(covariance, who)

    def _damped(self, points: Points, centre: Tensor) -> Tensor:
        """After the last time, a rise on the latent scale would compound in the labels' units. It slows instead."""
        time, warp = self.tuned.model.layout.time, self.tuned.warp
        if time is None or warp.power is None:
            return centre
        last = dense_part(self.rows.x)[:, time].max()
        if not len(later := (dense_part(points.x)[:, time] > last).nonzero()[:, 0]):
            return centre
        then = points[later]  # a copy
        dense_part(then.x)[:, time] = last
        base = self.posterior.mean(then)
        rise = (centre[later] - base).clamp_min(0)
        label, slowed = warp.inverse(base, then.task), rise
        for _ in range(2):  # the first makes it a straight line in the labels' units, and the second bends that over
            slowed = (warp(label + slowed / warp.log_slope(label, then.task).exp(), then.task) - base).clamp_min(0)
        return centre.index_add(0, later, slowed.minimum(rise) - rise)

    def noise(self, points: Points) -> Tensor:
        """The variance of a label of weight 1 about the function."""
        factor = self.posterior.noise_factor
        return self.tuned.model.noise_at(points) * (1 if factor is None else factor[points.task])

    def variance(self, points: Points) -> Tensor:
        """Of a new label."""
        return self.posterior.variance(points) + self.noise(points) + self.tuned.doubt[points.task]

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def left_out(self) -> LeaveOneOut:
        """At these hyperparameters, with the variance of the function alone. Copies of a row leave with it."""
        return self.known or leave_one_out(self.posterior, self.rows.label_ids)

    def scores(self, *, pooled: bool = False) -> Tensor:
        """Each row's leave-one-out residual over its standard deviation; if `pooled`, with the median noise for all."""
        (residual, variance), noise = self.left_out, self.noise(self.rows.points)
        return residual / (variance + (noise.median() if pooled else noise) / self._label_weight).sqrt()

    def new_scores(self, rows: Rows) -> Tensor:
        """The residuals of rows that it has not seen, over their standard deviations."""
        residual = self.tuned.warp(rows.y, rows.task) - self.posterior.mean(rows.points)
        return residual / self.variance(rows.points).sqrt()

    def variation(self) -> Tensor:
        """The shares of the latent labels' variance that any task would have, that are their task's own, and noise."""
        rows = self.rows[shuffled(len(self.rows), self.rows.task)[:_VARIATION_ROWS]]
        fit, shared = self.posterior.mean(rows.points), self._shared(rows)
        parts = [rows.labelled(values).deviation().square() for values in (shared, fit - shared)]
        shares = torch.stack([*parts, rows.mean(self.noise(rows.points) / rows.weight)])
        return shares / shares.sum()

    def _shared(self, rows: Rows) -> Tensor:
        """The latent mean, were the rows of the unseen task."""
        return self.posterior.mean(Points(rows.x, torch.full_like(rows.task, len(self.tuned.doubt) - 1)))

    @cached_property
    def _label_weight(self) -> Tensor:
        """That of each row and its copies."""
        ids = self.rows.label_ids
        return torch.zeros_like(self.rows.weight).index_add(0, ids, self.rows.weight)[ids]

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def calibration(self) -> Calibration:
        """Unless it was saved, it is computed on first use."""
        return self.saved_calibration or self.calibrated_on(torch.ones_like(self.rows.y, dtype=torch.bool))

    def calibrated_on(self, chosen: Tensor) -> Calibration:
        """By those rows, which must be the ones that the hyperparameters were tuned on."""
        ids, tuned = self.rows.label_ids[chosen].unique(), self.tuned
        y, weight = self.posterior.problem.y[ids], self._label_weight[ids]
        rows = replace(self.rows[ids], weight=weight)
        (residual, doubt), noise = (part[ids] for part in self.left_out), self.noise(rows.points)
        variance = doubt + noise / weight
        scores = residual / variance.sqrt()
        found = Calibration.of(scores, rows.task, len(tuned.doubt), float(doubt.median()), tuned.widening)
        calibrated = variance * found.spread.median().square()
        found = replace(found, departure=departure(rows.labelled(y), residual, calibrated, self._offsets(rows)))
        some = slice(None, None, len(y) // _LIFT_ROWS + 1)
        held_out = Predictive(
            tuned.warp, rows.task[some], (y - residual)[some], noise[some], lambda: variance[some], lambda: found
        )
        return replace(found, lift=held_out.lift(rows.y[some], weight[some]))

    def _offsets(self, rows: Rows) -> Tensor:
        """For each task, the mean squared residual of some of its rows as if they were of the unseen task."""
        tuned, order = self.tuned, rows.task.argsort(stable=True)
        rows = rows[order[spaced(rows.task[order], _OFFSET_ROWS)]]
        squares = (tuned.warp(rows.y, rows.task) - self._shared(rows)).square()
        return rows.task_means(squares, len(tuned.doubt))
