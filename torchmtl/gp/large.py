"""The default model on large data: the cells solver, with a network as prior mean and a second model in the cells."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchmtl.gp.model import Model
from torchmtl.gp.network import Network, Training
from torchmtl.gp.residuals import Leftover, TuneResiduals
from torchmtl.solvers.cells import CellsPosterior
from torchmtl.solvers.local import row_weights
from torchmtl.solvers.posterior import LeaveOneOut, Problem
from torchmtl.solvers.team import ALONE, Team
from torchmtl.solvers.trend import Pilot

# After each share of its steps, the share of the held-out squared error that the network must remove.
_WORTH_TRAINING = ((0.2, 0.02), (1.0, 0.03))
_MUCH_MISSED = 0.25  # see `AtRows.missed`
_LEARNING_ROWS = 2000
_JUDGING_ROWS = 4000
_SIGNIFICANCE = 4.0  # standard errors


class LargePosterior(CellsPosterior):
    """For a problem made by `model`. The network and the cells are each used only if held-out rows show that they pay.

    Args:
        templates: A user's kernels and relation. They say what functions are wanted, so there is then no network.
        tune_residuals: From cells of the residuals and `model`, to the second model.
        carried: What `carried_on` gave for other rows. Nothing is then trained or tuned.
    """

    def __init__(
        self,
        problem: Problem,
        state: dict[str, Any] | None = None,
        team: Team = ALONE,
        *,
        model: Model,
        templates: dict[str, nn.Module],
        tune_residuals: TuneResiduals,
        carried: dict[str, Any] | None = None,
    ) -> None:
        self._carried = carried
        self.model, self.templates, self.tune_residuals = model, templates, tune_residuals
        self._screened: tuple[Model, float] | None = None
        super().__init__(problem, state, team)
        if not state and self.noise_factor is not None and not team.from_first(self._cells_pay):
            self.fits = self.noise_factor = None
            self._state = {"plan": self._state["plan"], "refined": None, "cells": False}
        if self.noise_factor is None:  # any cells have the first model, which does not describe residuals
            self.spreading = None
        elif not state and self.fits and self.trend.state["inflation"] is not None:
            self._kept("fading", partial(self.fits.fading, self._state["alpha"], self._state["left_out"]))

    def _cells_pay(self) -> bool:
        """Judged on every row, and not only on the few that the second model was tuned on."""
        weight = row_weights(self.left.variance + self.problem.noise) * self.left.growth.square()
        after = self._state["alpha"] * self._state["left_out"]
        return bool(weight @ after.square() < weight @ self.left.residual.square())

    def _plan(self, pilot: Pilot) -> dict[str, Any]:
        layout, problem = self.model.layout, pilot.problem
        columns = layout.smooth if layout.time is None else layout.time  # in time, a network could only memorise
        learned, screened = {} if self._carried is None else self._carried.get("learned", {}), None
        if self._carried is None and pilot.noisy and not self.templates and not pilot.suffices:
            # A network memorises few rows, and hides their fine structure. So there it must beat the cells.
            if pilot.is_whole:
                screened = Leftover.of(problem, pilot.left, self.model).screened(self.tune_residuals)
            learned = _learned(pilot, columns, screened[1] if screened else 0.0)
        trend, left = pilot.plan(self._prior_mean(learned))
        self._screened = screened if left is pilot.left else None
        return {"trend": trend, "left": left and list(left)} | learned

    def _prior_mean(self, planned: dict[str, Any]) -> Network | None:
        return Network(**planned["network"]) if "network" in planned else None

    def _local_problem(self, residuals: Problem) -> Problem | None:
        leftover = Leftover.of(self.problem, self.left, self.model)

        def tune() -> dict[str, Any] | None:
            if self._carried is not None:
                self._state["cells"] = self._carried.get("cells", True)
                return self._carried.get("refined")
            second = leftover.settled(self.tune_residuals, *(self._screened or leftover.screened(self.tune_residuals)))
            return None if second is None else second.state()

        if (state := self._kept("refined", tune)) is None:
            # Small tasks' own parts absorb what the trend misses, so it does not show in their residuals.
            plain = self.prior is None and self.left.missed > _MUCH_MISSED and self._state.get("cells", True)
            return residuals if plain else None
        second = Model.from_state(state, self.templates, self.model.layout)
        self.noise_factor = second.noise / self.model.noise
        return leftover.under(second)

    def leave_one_out(self) -> LeaveOneOut:
        residual, variance = super().leave_one_out()
        if self.prior is not None:
            plan = self._state["plan"]
            residual = residual * plan["flattery"].repeat(len(residual)).index_fill_(0, plan["unseen"], 1)
        return LeaveOneOut(residual, variance)

    def carried_on(self, tasks: Tensor) -> dict[str, Any]:
        """What it has learned, for a problem whose tasks are copies of those."""
        plan, second = self._state["plan"], self._state["refined"]
        second = second and Model.from_state(second, self.templates, self.model.layout).of_tasks(tasks).state()
        carried = {"refined": second, "cells": self._state.get("cells", True)}
        if "network" in plan:
            network = plan["network"] | {name: plan["network"][name][tasks] for name in ("heads", "member")}
            carried["learned"] = {"network": network, "flattery": plan["flattery"], "unseen": plan["unseen"][:0]}
        return carried


def _learned(pilot: Pilot, columns: int, rival: float) -> dict[str, Any]:
    """A network, weighted by how it helps the pilot on rows where it has seen no label; empty if by chance.

    `rival` is the share of the squared error that it must remove in the end, if that is more than usual.
    "flattery" is how much larger the residuals of the other rows would be had it not seen them either.
    """
    problem, rows, sample = pilot.problem, pilot.rows, pilot.sample
    if len(problem) < _LEARNING_ROWS:
        return {}
    judging = torch.arange(len(rows), device=rows.device) % max(6, len(rows) // _JUDGING_ROWS) == 0
    seen = torch.ones_like(problem.y, dtype=torch.bool).index_fill_(0, rows[judging], False)
    if (training := Training.of(problem[seen.nonzero()[:, 0]], columns)) is None:
        return {}
    scale = pilot.left.growth * row_weights(pilot.left.variance + sample.noise).sqrt()
    held_out = pilot.left.residual * scale
    limit = 6 * held_out.abs().median()
    for share, least in _WORTH_TRAINING:
        network = training.until(share)
        # The pilot is linear in the labels, so a prior mean lowers its residuals by those of a fit to that mean.
        change = pilot.trend.solve(network(sample.points)) * scale
        residual = held_out.clamp(change.clamp(max=0) - limit, change.clamp(min=0) + limit)  # tames gross errors
        agreement = (residual * change)[judging].sum()
        weight = (agreement / change[judging].square().sum()).clamp(0, 1)
        left = residual - weight * change
        if not left[judging].square().sum() < (1 - max(least, rival * share**0.5)) * residual[judging].square().sum():
            return {}
    if not agreement > _SIGNIFICANCE * (left * change)[judging].norm():
        return {}
    before, after = residual.square(), left.square()
    covariance = torch.stack([before, after]).cov()
    adjusted = after - covariance[0, 1] / covariance[0, 0] * before  # for how hard each row is, seen or not
    excess = (adjusted[judging].mean() - adjusted[~judging].mean()).clamp_min(0) / after[~judging].mean()
    return {"network": vars(network.times(weight)), "flattery": (1 + excess).sqrt(), "unseen": rows[judging]}
