"""The default model on large data: the cells solver, with a network as prior mean and a second model in the cells."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmtl.gp.model import Model
from torchmtl.gp.network import Network, train
from torchmtl.rows import Rows
from torchmtl.solvers import trend
from torchmtl.solvers.cells import CellsPosterior, cell_rows
from torchmtl.solvers.local import row_weights
from torchmtl.solvers.partition import neighbourhoods, scaled
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.primal import PrimalPosterior
from torchmtl.solvers.team import ALONE, Team

TUNING_ROWS = (300, 1000)  # the least and the most, of each neighbourhood on which the second model is tuned
_FLATTERED_ROWS = 30_000  # up to here the trend follows its own rows' noise, which hides their fine structure
_LEARNING_ROWS = 2000
_SIGNIFICANCE = 4.0  # standard errors


class LargePosterior(CellsPosterior):
    """For a problem made by `model`. The second model is of the same kind, and finds the fine structure.

    Args:
        templates: A user's kernels and relation. They say what functions are wanted, so there is then no network.
        tune_residuals: From cells of the residuals and `model`, to the second model.
    """

    def __init__(
        self,
        problem: Problem,
        state: dict[str, Any] | None = None,
        team: Team = ALONE,
        *,
        model: Model,
        templates: dict[str, nn.Module],
        tune_residuals: Callable[[list[Rows], Model], Model],
    ) -> None:
        self.model, self.templates, self.tune_residuals = model, templates, tune_residuals
        super().__init__(problem, state, team)
        if not state and self.base.in_episodes:
            self._kept("fading", lambda: self.fits.fading(self.alpha))

    def _plan(self, pilot: trend.Pilot) -> dict[str, Any]:
        layout = self.model.layout
        columns = layout.smooth if layout.time is None else layout.time  # in time, a network could only memorise
        learned = _learned(pilot.problem, pilot.rows, pilot.fit, columns) if pilot.noisy and not self.templates else {}
        return trend.plan(pilot, self._prior_mean(learned)) | learned

    def _prior_mean(self, planned: dict[str, Any]) -> Network | None:
        return Network(**planned["network"]) if "network" in planned else None

    def _local_problem(self, residuals: Problem) -> Problem:
        state = self._kept("refined", lambda: self._tune(residuals))
        local = Model.from_state(state, self.templates, self.model.layout)
        self.noise_factor = factor = local.noise / self.model.noise
        return replace(residuals, covariance=local.covariance(), noise=residuals.noise * factor[residuals.points.task])

    def _tune(self, residuals: Problem) -> dict[str, Any]:
        size = min(max(TUNING_ROWS[0], cell_rows(len(residuals)) // 3), TUNING_ROWS[1])
        count = min(max(4, 8 * TUNING_ROWS[0] // size), max(1, 2 * len(residuals) // 3 // size))
        near = neighbourhoods(scaled(residuals.covariance, residuals.points), size, count)
        chosen = residuals[torch.cat(near)]
        y = self.base.residuals_without(torch.cat(near)) if len(residuals) <= _FLATTERED_ROWS else chosen.y
        rows = Rows(chosen.points.x, y, self.model.noise[chosen.points.task] / chosen.noise, chosen.points.task)
        cells = torch.arange(len(rows), device=y.device).split([len(cell) for cell in near])
        return self.tune_residuals([rows[cell] for cell in cells], self.model).state()


def _learned(problem: Problem, rows: Tensor, pilot: PrimalPosterior, columns: int) -> dict[str, Any]:
    """A network, weighted by how it helps the pilot on `rows` where it has seen no label; empty if by chance.

    "flattery" is how much larger the residuals of the other rows would be had it not seen them either.
    """
    if not isinstance(problem.points.x, Tensor) or len(problem) < _LEARNING_ROWS:
        return {}
    judging = torch.arange(len(rows), device=rows.device) % max(2, 6 * len(rows) // len(problem)) == 0
    seen = torch.ones_like(problem.y, dtype=torch.bool).index_fill_(0, rows[judging], False)
    if (network := train(problem[seen.nonzero()[:, 0]], columns)) is None:
        return {}
    sample, (residual, variance) = pilot.problem, pilot.leave_one_out()
    # The pilot is linear in the labels, so a prior mean lowers its residuals by those of a fit to that mean.
    copy = PrimalPosterior(replace(sample, y=network(sample.points)))
    change, scale = (copy.problem.y - copy.fitted) * variance / sample.noise, row_weights(variance).sqrt()
    residual, change = residual * scale, change * scale
    limit = 6 * residual.abs().median()
    residual = residual.clamp(change.clamp(max=0) - limit, change.clamp(min=0) + limit)  # tames gross errors
    agreement = (residual * change)[judging]
    weight = (agreement.sum() / change[judging].square().sum()).clamp(0, 1)
    left = residual - weight * change
    if not agreement.sum() > _SIGNIFICANCE * (left * change)[judging].norm():
        return {}
    gain = residual.square() - left.square()
    excess = (gain[~judging].mean() - gain[judging].mean()).clamp_min(0) / left[~judging].square().mean()
    return {"network": vars(network.times(weight)), "flattery": (1 + excess).sqrt(), "unseen": rows[judging]}
