"""The tuning objective: the negative log of the marginal likelihood times the prior, summed over blocks of rows."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchmtl.multitask.derivatives import BlockLikelihood
from torchmtl.multitask.model import Model, Parts
from torchmtl.multitask.prior import Prior
from torchmtl.multitask.sample import Block
from torchmtl.solvers.linalg import cholesky_solve, inverse, try_cholesky
from torchmtl.threads import spread
from torchmtl.training.descent import free_parameters, lbfgs
from torchmtl.training.newton import Newton

_GUESS_WEIGHT = 2  # the first guess at an effect's spread counts as this many coefficients
_MOST_GROWTH = 4  # and the spread grows by no more than this factor


class Evidence(nn.Module):
    """For any kernel and relation: autograd pushes ½(A⁻¹ - ααᵀ) through the kernel, and never through Cholesky.

    Attributes:
        precision: The prior precision of each coefficient.
    """

    def __init__(self, prior: Prior, blocks: list[Block], parts: Parts) -> None:
        super().__init__()
        self.prior, self.blocks, self.parts, self.precision = prior, blocks, nn.ModuleDict(parts), prior.precision()
        self.coefficients = nn.Parameter(torch.zeros_like(self.precision))
        self._systems: list[tuple[Tensor, Tensor]] = []

    def model(self) -> Model:
        return Model(self.prior.values(self.coefficients), dict(self.parts.items()))

    @property
    def tolerance(self) -> float:
        """In nats: a smaller gain does not show in the error."""
        return max(0.5, 0.002 * sum(map(len, self.blocks)))

    def optimiser(self) -> Any:
        return lbfgs(free_parameters(self))

    def forward(self) -> Tensor:
        return self._likelihood() + self.coefficients.square() @ self.precision / 2

    @torch.no_grad()
    def systems(self) -> list[tuple[Tensor, Tensor]]:
        """The Cholesky factor and the inverse of each block's covariance, at the present coefficients."""
        self._likelihood()
        return self._systems

    @torch.no_grad()
    def cost(self) -> Tensor:
        """The loss with a charge for the coefficients tuned, by which forms of the model are compared."""
        return self() + len(self.coefficients)

    def _likelihood(self) -> Tensor:
        model, self._systems = self.model(), []
        covariance, total = model.covariance(), self.coefficients.new_zeros(())
        for block in self.blocks:
            system = covariance.cross(block.points, block.points)
            system = system + torch.diag(model.noise[block.points.task] / block.weight)
            with torch.no_grad():
                if (factor := try_cholesky(system.clone())) is None:
                    return total + torch.inf
                alpha, precision = cholesky_solve(factor, block.y), inverse(factor)
                loss = block.y @ alpha / 2 + factor.diagonal().log().sum()
                self._systems.append((factor, precision))
            surrogate = (torch.addr(precision, alpha, alpha, alpha=-1) * system).sum() / 2
            total = total + _with_gradient(loss, surrogate) + block.scatter_loss(model.noise)
        return total


class DefaultEvidence(Evidence):
    """For the default kernels: the same value, with analytic gradients and a curvature for Newton steps."""

    def __init__(self, prior: Prior, blocks: list[Block]) -> None:
        super().__init__(prior, blocks, {})
        self._at: Tensor | None = None
        self._likelihoods: list[BlockLikelihood] = []
        self._expansion: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def _evaluated(self) -> list[BlockLikelihood]:
        if self._at is None or not torch.equal(self._at, self.coefficients):
            self._at, self._expansion = self.coefficients.clone(), None
            model = self.model()
            self._likelihoods = list(spread(partial(BlockLikelihood, model), self.blocks, self.precision))
        return self._likelihoods

    def _likelihood(self) -> Tensor:
        loss = torch.stack([likelihood.loss for likelihood in self._evaluated()]).sum()
        if not torch.is_grad_enabled() or not loss.isfinite():
            return loss
        return _with_gradient(loss, self._quadratic()[0] @ self.coefficients)

    @torch.no_grad()
    def _quadratic(self) -> tuple[Tensor, Tensor]:
        """The likelihood's gradient and average information."""
        likelihoods = self._evaluated()
        if self._expansion is None:
            shares = zip(*spread(self._expand, likelihoods, self.precision), strict=True)
            gradient, information = (torch.stack(parts).sum(0) for parts in shares)
            if (repeats := torch.stack([part.repeat_information() for part in likelihoods]).sum(0)).any():
                half = self.prior.pull({"noise": torch.diag(repeats.sqrt())})
                information.addmm_(half.T, half)
            self._expansion = gradient, information
        return self._expansion

    def _expand(self, likelihood: BlockLikelihood) -> tuple[Tensor, Tensor]:
        table = self.prior.pull(likelihood.derivatives())
        half = torch.linalg.solve_triangular(likelihood.factor, table[:-1], upper=False)
        return table[-1] / 2, half.T @ half / 2

    def curvature(self) -> Tensor:
        return self._quadratic()[1] + torch.diag(self.precision)

    def optimiser(self) -> Any:
        return Newton(self.coefficients, value=self, curvature=self.curvature, tolerance=self.tolerance)

    def systems(self) -> list[tuple[Tensor, Tensor]]:
        return [(likelihood.factor, likelihood.precision) for likelihood in self._evaluated()]

    @torch.no_grad()
    def cost(self) -> Tensor:
        """Laplace's approximation to the negative log evidence, with the coefficients integrated out."""
        return self() + (self.curvature().logdet() - self.precision.log().sum()) / 2

    @torch.no_grad()
    def adapt_prior(self) -> None:
        """Revise the spread of each individual effect by MacKay's rule, on the likelihood's quadratic expansion."""
        gradient, information = self._quadratic()
        pull, effects = information @ self.coefficients - gradient, self.prior.effects
        for _ in range(4):
            if (factor := try_cholesky(self.curvature())) is None:
                return
            covariance = inverse(factor)
            squares = (covariance @ pull).square().split(self.prior.sizes)
            resolved = (1 - self.precision * covariance.diagonal()).split(self.prior.sizes)
            parts = []
            for effect, square, freedom in zip(effects, squares, resolved, strict=True):
                guess = effect.spread**2
                variance = (square.sum() + _GUESS_WEIGHT * guess) / (freedom.sum() + _GUESS_WEIGHT)
                variance = variance.clamp(max=_MOST_GROWTH**2 * guess) if effect.adapts else guess
                parts.append(torch.ones_like(square) / variance)
            self.precision = torch.cat(parts)


def _with_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    return value + (surrogate - surrogate.detach())
