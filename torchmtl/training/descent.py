"""The one loop that minimises a full-batch objective. It needs no Lightning; `driver` runs it under a Trainer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def lbfgs(parameters: list[nn.Parameter]) -> torch.optim.LBFGS:
    """One iteration a step."""
    return torch.optim.LBFGS(
        parameters,
        max_iter=1,
        max_eval=25,  # the default leaves the line search no evaluations
        tolerance_grad=1e-14,
        tolerance_change=1e-18,
        line_search_fn="strong_wolfe",
    )


def free_parameters(objective: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in objective.parameters() if parameter.requires_grad]


class Descent:
    """The steps of one minimisation, and the best point among them.

    Args:
        objective: A module whose `forward()` returns a scalar.
        tolerance, patience: It has converged once `patience` steps in a row each change the loss by no more than
            `tolerance`, or once the optimiser's own `converged` says so.
        backward: Computes a loss's gradients.
    """

    def __init__(
        self, objective: nn.Module, tolerance: float, patience: int, backward: Callable[[Tensor], Any] = Tensor.backward
    ) -> None:
        self.objective, self.tolerance, self.patience, self.backward = objective, tolerance, patience, backward
        self.losses: list[float] = []
        self.converged = False
        self._last: tuple[Tensor, Tensor] | None = None  # parameters and loss of the gradients now held
        self._best: tuple[float, Tensor] | None = None

    def run(self, optimiser: Any, steps: int, record: Callable[[float], None]) -> None:
        """At most that many steps, with the loss after each passed to `record`. It ends on the best point."""
        while len(self.losses) < steps and not self.converged:
            record(self.step(optimiser))
        self.restore_best()

    def step(self, optimiser: Any) -> float:
        """The loss at the point that the optimiser accepts."""
        if self._best is None:
            self._best = self._evaluate().item(), self._point()
        optimiser.step(closure=self._evaluate)
        finished = getattr(optimiser, "converged", False)
        with torch.no_grad():  # the last point needs no gradient
            loss = (self.objective() if finished else self._evaluate()).item()
        self.losses.append(loss)
        if loss <= self._best[0]:
            self._best = loss, self._point()
        recent = self.losses[-self.patience - 1 :]
        settled = len(recent) > self.patience and max(recent) - min(recent) <= self.tolerance * self.patience
        self.converged = settled or finished
        return loss

    @torch.no_grad()
    def restore_best(self) -> None:
        if self._best is not None:
            free = free_parameters(self.objective)
            for parameter, value in zip(free, self._best[1].split([p.numel() for p in free]), strict=True):
                parameter.copy_(value.view_as(parameter))

    def _point(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in free_parameters(self.objective)])

    def _evaluate(self) -> Tensor:
        """The loss, with gradients left on the parameters. Optimisers ask again at an accepted point: that is free."""
        point = self._point()
        if self._last is None or not torch.equal(point, self._last[0]):
            self.objective.zero_grad()
            with torch.enable_grad():
                loss = self.objective()
                if math.isfinite(loss.item()):
                    self.backward(loss)
                elif self._best is None:
                    raise ValueError("The objective is not finite at the start. Check the kernel and the data's scale.")
                else:  # line searches recover from a finite penalty, but not from NaN or infinity
                    loss = torch.full_like(loss, self._best[0] + abs(self._best[0]) + 1)
            self._last = point, loss.detach()
        return self._last[1]
