"""A damped Newton optimiser, for objectives that know their own curvature."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Newton:
    """Levenberg-Marquardt steps on one parameter vector.

    Args:
        parameter: The vector.
        value: The loss at the present parameters, without a gradient.
        curvature: A positive definite stand-in for the Hessian, at the point of the latest gradient.
        tolerance: `converged` is set once a step gains less than this.
        reach: The most that any parameter moves in one step.
    """

    def __init__(
        self,
        parameter: nn.Parameter,
        *,
        value: Callable[[], Tensor],
        curvature: Callable[[], Tensor],
        tolerance: float,
        reach: float = 2.0,
    ) -> None:
        self.parameter = parameter
        self.value, self.curvature, self.tolerance, self.reach = value, curvature, tolerance, reach
        self.damping, self.converged = 0.0, False

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor]) -> Tensor:
        loss, parameter = closure(), self.parameter
        start, gradient, hessian = parameter.clone(), parameter.grad, self.curvature()
        assert gradient is not None
        for _ in range(6):
            while (move := self._move(gradient, hessian)).abs().max() > self.reach:
                self._damp()
            promised = -(gradient @ move + move @ hessian @ move / 2)
            parameter.copy_(start + move)
            gained = loss - self.value()
            if gained > 0:
                self.converged = bool(max(gained, promised) < self.tolerance)
                self.damping *= 0.25 if gained > 0.5 * promised else 1.0
                if gained < 0.25 * promised:
                    self._damp()
                return loss
            if promised < self.tolerance:
                break
            self.damping = max(4 * self.damping, float(2 * promised / move.square().sum()))
        parameter.copy_(start)
        self.converged = True
        return loss

    def _damp(self) -> None:
        self.damping = max(2 * self.damping, 0.25)

    def _move(self, gradient: Tensor, hessian: Tensor) -> Tensor:
        damped = hessian.clone()
        damped.diagonal().add_(self.damping)
        return -torch.cholesky_solve(gradient[:, None], torch.linalg.cholesky_ex(damped)[0])[:, 0]
