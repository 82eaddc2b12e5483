"""The tuning objective: the negative log of the marginal likelihood times the prior, summed over blocks of rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from torchmtl.gp.blocks import Block, Latent
from torchmtl.gp.derivatives import BlockLikelihood
from torchmtl.gp.model import Layout, Model, Parts
from torchmtl.gp.prior import Prior
from torchmtl.gp.units import Units
from torchmtl.solvers.linalg import cholesky_solve, inverse, try_cholesky
from torchmtl.threads import spread
from torchmtl.training.descent import free_parameters, lbfgs
from torchmtl.training.newton import Newton

_GUESS_WEIGHT = 2  # the first guess at an effect's spread counts as this many coefficients
_MOST_GROWTH = 4  # and the spread grows by no more than this factor
_STEP = 1e-4


class Evidence(nn.Module):
    """For any kernel and relation: autograd pushes ½(A⁻¹ - ααᵀ) through the kernel, and never through Cholesky.

    Attributes:
        precision: The prior precision of each coefficient.
    """

    def __init__(self, prior: Prior, blocks: list[Block], units: Units, layout: Layout, parts: Parts) -> None:
        super().__init__()
        self.units, self.layout = units, layout
        self.prior, self.blocks, self.parts, self.precision = prior, blocks, nn.ModuleDict(parts), prior.precision()
        self.coefficients = nn.Parameter(torch.zeros_like(self.precision))
        self._systems: list[tuple[Tensor, Tensor, Tensor]] = []

    def model(self) -> Model:
        return Model(self.prior.values(self.coefficients), dict(self.parts.items()), self.layout)

    def latent(self, model: Model, step: float = 0.0) -> list[Latent]:
        """Each block's labels under the model's power plus `step`."""
        warp = self.units.warp(None if (power := model.power) is None else power + step)
        return [block.latent(warp) for block in self.blocks]

    @property
    def tolerance(self) -> float:
        """In nats: a smaller gain does not show in the error."""
        return max(0.5, 0.002 * sum(map(len, self.blocks)))

    def optimiser(self) -> Any:
        return lbfgs(free_parameters(self))

    def forward(self) -> Tensor:
        return self._likelihood() + self.coefficients.square() @ self.precision / 2

    @torch.no_grad()
    def systems(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The Cholesky factor and the inverse of each block's covariance, and α, at the present coefficients."""
        self._likelihood()
        return self._systems

    @torch.no_grad()
    def cost(self) -> Tensor:
        """The loss with a charge for the coefficients tuned, by which forms of the model are compared."""
        return self() + len(self.coefficients)

    def freedom(self) -> float:
        """How many of the parameters the labels settle, and not the prior. With no curvature to tell, half."""
        return float(sum(p.numel() for p in free_parameters(self))) / 2

    def _likelihood(self) -> Tensor:
        model, self._systems = self.model(), []
        covariance, total = model.covariance(), self.coefficients.new_zeros(())
        for block, latent in zip(self.blocks, self.latent(model), strict=True):
            noise = model.noise_at(block.points)
            system = covariance.cross(block.points, block.points)
            system = system + torch.diag(noise / block.weight)
            with torch.no_grad():
                if (factor := try_cholesky(system.clone())) is None:
                    return total + torch.inf
                alpha, precision = cholesky_solve(factor, latent.y), inverse(factor)
                loss = latent.y @ alpha / 2 + factor.diagonal().log().sum()
                self._systems.append((factor, precision, alpha))
            surrogate = (torch.addr(precision, alpha, alpha, alpha=-1) * system).sum() / 2 + alpha @ latent.y
            total = total + _with_gradient(loss, surrogate) + block.side_loss(latent, noise)
        return total


class DefaultEvidence(Evidence):
    """For the default kernels: the same value, with analytic gradients and a curvature for Newton steps."""

    def __init__(self, prior: Prior, blocks: list[Block], units: Units, layout: Layout) -> None:
        super().__init__(prior, blocks, units, layout, {})
        self._at: Tensor | None = None
        self._likelihoods: list[BlockLikelihood] = []
        self._expansion: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def _evaluated(self) -> list[BlockLikelihood]:
        if self._at is None or not torch.equal(self._at, self.coefficients):
            self._at, self._expansion = self.coefficients.clone(), None
            model = self.model()
            pairs = zip(self.blocks, self.latent(model), strict=True)
            self._likelihoods = list(spread(lambda pair: BlockLikelihood(model, *pair), pairs, self.precision))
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
            pairs = zip(likelihoods, self._bending(likelihoods[0].model), strict=True)
            shares = zip(*spread(lambda pair: self._expand(*pair), pairs, self.precision), strict=True)
            gradient, information = (torch.stack(parts).sum(0) for parts in shares)
            self._expansion = gradient, information
        return self._expansion

    def _bending(self, model: Model) -> list[Latent | None]:
        """The derivative of each block's labels by the power, as a central difference."""
        if model.power is None:
            return [None] * len(self.blocks)
        sides = zip(self.latent(model, _STEP), self.latent(model, -_STEP), strict=True)
        return [Latent(*((up - down) / (2 * _STEP) for up, down in zip(*pair, strict=True))) for pair in sides]

    def _expand(self, likelihood: BlockLikelihood, bending: Latent | None) -> tuple[Tensor, Tensor]:
        table = self.prior.pull(likelihood.derivatives(bending))
        half = torch.linalg.solve_triangular(likelihood.factor, table[:-1], upper=False)
        twins = self.prior.pull(likelihood.repeat_derivatives(bending))
        return table[-1] / 2, half.T @ half / 2 + twins.T @ twins

    @torch.no_grad()
    def freedom(self) -> float:
        """How many of the coefficients the labels settle, and not the prior."""
        return float((1 - self.precision * torch.linalg.inv(self.curvature()).diagonal()).sum())

    def curvature(self) -> Tensor:
        return self._quadratic()[1] + torch.diag(self.precision)

    def optimiser(self) -> Any:
        return Newton(self.coefficients, value=self, curvature=self.curvature, tolerance=self.tolerance)

    def systems(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        return [(likelihood.factor, likelihood.precision, likelihood.alpha) for likelihood in self._evaluated()]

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
