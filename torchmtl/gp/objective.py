"""The tuning objective: the negative log of the marginal likelihood times the prior, summed over blocks of rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchmtl.gp.batch import Batch
from torchmtl.gp.blocks import Block, Latent
from torchmtl.gp.derivatives import Likelihood
from torchmtl.gp.model import Layout, Model, Parts
from torchmtl.gp.prior import HELD, Prior
from torchmtl.gp.units import Units
from torchmtl.solvers.linalg import cholesky_solve, inverse, keeps_single_precision, try_cholesky
from torchmtl.training.descent import free_parameters, lbfgs
from torchmtl.training.newton import Newton

_GUESS_WEIGHT = 2  # the first guess at an effect's spread counts as this many coefficients
_MOST_GROWTH = 4  # and the spread grows by no more than this factor
_STEP = 1e-7
SINGLE_ROWS = 200  # in a smaller block, single precision saves next to nothing
SINGLE_CONDITION = 1e5  # beyond it, rounding would show in the tuned model
MOST_CONDITION = 1e12  # beyond it, rounding and not the model would set the error on noise-free labels


class _Expansion(NamedTuple):
    """A likelihood, with its gradient and its average information."""

    likelihood: Likelihood
    gradient: Tensor
    information: Tensor


class Evidence(nn.Module):
    """For any kernel and relation: autograd pushes ½(A⁻¹ - ααᵀ) through the kernel, and never through Cholesky.

    Attributes:
        precision: The prior precision of each coefficient.
    """

    def __init__(self, prior: Prior, blocks: list[Block], units: Units, layout: Layout, parts: Parts) -> None:
        super().__init__()
        self.units, self.layout, self.joined = units, layout, Block.joined(blocks)
        self.prior, self.blocks, self.parts, self.precision = prior, blocks, nn.ModuleDict(parts), prior.precision()
        self.coefficients = nn.Parameter(torch.zeros_like(self.precision))
        self._systems: list[tuple[Tensor, Tensor, Tensor]] = []

    def model(self) -> Model:
        return Model(self.prior.values(self.coefficients), dict(self.parts.items()), self.layout)

    def latent(self, model: Model, step: float = 0.0) -> Latent:
        """The labels of `joined`, under the model's power plus `step`."""
        warp = self.units.warp(None if (power := model.power) is None else power + step)
        return self.joined.latent(warp)

    @property
    def tolerance(self) -> float:
        """In nats: a smaller gain does not show in the error."""
        return max(0.5, 0.004 * sum(map(len, self.blocks)))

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
        covariance, latent, noise = model.covariance(), self.latent(model), model.noise_at(self.joined.points)
        total, sizes = self.joined.side_loss(latent, noise), list(map(len, self.blocks))
        for block, y, own in zip(self.blocks, latent.y.split(sizes), noise.split(sizes), strict=True):
            system = covariance.cross(block.points, block.points) + torch.diag(own / block.weight)
            with torch.no_grad():
                if (factor := try_cholesky(system.clone())) is None:
                    return total + torch.inf
                alpha, precision = cholesky_solve(factor, y), inverse(factor)
                loss = y @ alpha / 2 + factor.diagonal().log().sum()
                self._systems.append((factor, precision, alpha))
            surrogate = (torch.addr(precision, alpha, alpha, alpha=-1) * system).sum() / 2 + alpha @ y
            total = total + _with_gradient(loss, surrogate)
        return total


class DefaultEvidence(Evidence):
    """For the default kernels: the same value, with analytic gradients and a curvature for Newton steps.

    Its matrices are in single precision until they become too ill-conditioned for that. `curvature` and `systems` are
    those of the latest gradient, which may be one last small step behind the coefficients.
    """

    def __init__(self, prior: Prior, blocks: list[Block], units: Units, layout: Layout) -> None:
        super().__init__(prior, blocks, units, layout, {})
        single = len(blocks[0]) >= SINGLE_ROWS and keeps_single_precision(self.precision)
        self._batch = Batch(blocks, self.joined, torch.float32 if single else self.precision.dtype)
        self._repeated = self.joined.repeats.nonzero()[:, 0]
        self._latest: tuple[Tensor, Likelihood] | None = None
        self._expansion: _Expansion | None = None

    @torch.no_grad()
    def _evaluated(self) -> Likelihood:
        if self._latest is None or not torch.equal(self._latest[0], self.coefficients):
            model = self.model()
            likelihood = Likelihood(model, self._batch, self.latent(model))
            if self._batch.dtype != self.precision.dtype and not likelihood.condition < SINGLE_CONDITION:
                self._batch = Batch(self.blocks, self.joined, self.precision.dtype)
                likelihood = Likelihood(model, self._batch, likelihood.latent)
            self._latest = self.coefficients.clone(), likelihood
        return self._latest[1]

    def _likelihood(self) -> Tensor:
        likelihood = self._evaluated()
        if not likelihood.condition < MOST_CONDITION:
            return likelihood.loss + torch.inf
        if not torch.is_grad_enabled() or not likelihood.loss.isfinite():
            return likelihood.loss
        return _with_gradient(likelihood.loss, self._expanded().gradient @ self.coefficients)

    @torch.no_grad()
    def _expanded(self) -> _Expansion:
        likelihood = self._evaluated()
        if self._expansion is not None and self._expansion.likelihood is likelihood:
            return self._expansion
        batch, task, bending = likelihood.batch, self.joined.points.task, self._bending(likelihood)
        table = self.prior.pull(
            likelihood.derivatives(bending, loadings=self.prior.moves("loading.0")), task, batch.dtype
        )
        half = torch.linalg.solve_triangular(likelihood.factor, batch.padded(table[:-1]), upper=False).flatten(0, 1)
        information = half.T @ half / 2
        if len(self._repeated):
            derivatives = likelihood.repeat_derivatives(bending, self._repeated)
            twins = self.prior.pull(derivatives, task[self._repeated], batch.dtype)[:-1]
            information.addmm_(twins.T, twins)
        self._expansion = _Expansion(likelihood, table[-1].to(self.precision) / 2, information.to(self.precision))
        return self._expansion

    def _bending(self, likelihood: Likelihood) -> Latent | None:
        """The derivative of the labels by the power, as a finite difference."""
        if likelihood.model.power is None:
            return None
        pairs = zip(self.latent(likelihood.model, _STEP), likelihood.latent, strict=True)
        return Latent(*((moved - here) / _STEP for moved, here in pairs))

    @torch.no_grad()
    def freedom(self) -> float:
        """How many of the coefficients the labels settle, and not the prior."""
        return float((1 - self.precision * torch.linalg.inv(self.curvature()).diagonal()).sum())

    def curvature(self) -> Tensor:
        return (self._expansion or self._expanded()).information + torch.diag(self.precision)

    def optimiser(self) -> Any:
        return Newton(self.coefficients, value=self, curvature=self.curvature, tolerance=self.tolerance)

    def systems(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        found = (self._expansion or self._expanded()).likelihood
        blocks = zip(found.factor, found.precision, found.alpha, found.batch.sizes, strict=True)
        return [(factor[:n, :n], precision[:n, :n], alpha[:n, 0]) for factor, precision, alpha, n in blocks]

    @torch.no_grad()
    def cost(self) -> Tensor:
        """Laplace's approximation to the negative log evidence, with the coefficients integrated out."""
        return self() + (self.curvature().logdet() - self.precision.log().sum()) / 2

    @torch.no_grad()
    def adapt_prior(self) -> None:
        """Revise the spread of each individual effect by MacKay's rule, on the likelihood's quadratic expansion."""
        _, gradient, information = self._expanded()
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
            held = zip(effects, parts, self.coefficients.split(self.prior.sizes), strict=True)
            self.precision = torch.cat(
                [part.masked_fill(now > 0, HELD) if e.negative else part for e, part, now in held]
            )


def _with_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    return value + (surrogate - surrogate.detach())
