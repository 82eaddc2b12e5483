"""The quadratic programme of kernel mean matching and of `OptDA`'s mixture, by an interior-point method.

Its number of steps hardly depends on the conditioning, which for a smooth kernel defeats gradient descent. Where many
weightings fit equally well, a faint penalty on β² picks the most even, so that the weight does not fall on a few rows.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LARGEST_WEIGHT = 1000.0
TOLERANCE = 1e-11  # on the objective, relative to the size of its coefficients
_STEPS = 200  # 10 to 70 are usual, rising slowly with the rows
_PENALTY = 1e-9  # on half the mean of β², in the same units; far enough above the tolerance to settle ties


@dataclass(frozen=True)
class Whole:
    """A positive semi-definite matrix K."""

    matrix: Tensor

    def diagonal(self) -> Tensor:
        return self.matrix.diagonal()

    def times(self, vector: Tensor) -> Tensor:
        return self.matrix @ vector

    def inverse(self, shift: Tensor) -> Callable[[Tensor], Tensor]:
        """Multiplies by (K + diag(shift))⁻¹."""
        return _inverse(self.matrix.clone(), shift)


@dataclass(frozen=True)
class LowRank:
    """The same for K = FFᵀ, in time linear in the rows of F."""

    factor: Tensor

    def diagonal(self) -> Tensor:
        return self.factor.square().sum(1)

    def times(self, vector: Tensor) -> Tensor:
        return self.factor @ (vector @ self.factor)

    def inverse(self, shift: Tensor) -> Callable[[Tensor], Tensor]:
        divided = self.factor / shift[:, None]
        inner = _inverse(self.factor.T @ divided, 1.0)

        def woodbury(vector: Tensor) -> Tensor:
            return vector / shift - divided @ inner(vector @ divided)

        def refined(vector: Tensor) -> Tensor:  # Woodbury's difference loses digits as the shift gets small
            found = woodbury(vector)
            for _ in range(2):
                found = found + woodbury(vector - self.times(found) - shift * found)
            return found

        return refined


def _inverse(matrix: Tensor, shift: Tensor | float) -> Callable[[Tensor], Tensor]:
    matrix.diagonal().add_(shift)
    root, solve = torch.linalg.cholesky(matrix), torch.linalg.solve_triangular
    return lambda vector: solve(root.T, solve(root, vector[:, None], upper=False), upper=True)[:, 0]


class _Point(NamedTuple):
    """An iterate, or a change to one. The variables are β and then τ, with Σ share·β = 1 + slack·τ and |τ| ≤ 1.

    Attributes:
        room: Shape (2, variables): the distances to the lower and to the upper bounds.
        price: The multipliers of those bounds, per unit of share.
        level: The multiplier of the equation.
    """

    room: Tensor
    price: Tensor
    level: Tensor

    def gap(self, mass: Tensor) -> Tensor:
        """The weighted sum of the products of room and price, which is 0 at the optimum."""
        return (self.room * self.price).mean(0) @ mass

    def reach(self, change: _Point) -> Tensor:
        """The share of `change`, up to all of it, that leaves every room and price at 0 or more."""
        return 1 / torch.maximum(-change.room / self.room, -change.price / self.price).max().clamp_min(1)

    def moved(self, change: _Point, length: Tensor) -> _Point:
        return _Point(*(now + length * by for now, by in zip(self, change, strict=True)))


def best_weights(gram: Whole | LowRank, goal: Tensor, share: Tensor, slack: float) -> Tensor:
    """β that minimises ½pᵀKp - goalᵀp for p = share·β, with 0 ≤ β ≤ 1000 and |Σp - 1| ≤ slack. The shares sum to 1.

    Mehrotra's predictor and corrector, until the duality gap proves the penalised objective within `TOLERANCE`.
    """
    ones = torch.ones_like(share)
    scale = (share @ (gram.diagonal() + goal.abs())).item()
    if not scale:
        return ones
    mass, normal, penalty = _joined(share, 1.0), _joined(ones, -slack), _PENALTY * scale
    room = torch.stack([_joined(ones, 1.0), _joined(ones * (LARGEST_WEIGHT - 1), 1.0)])
    # Equal prices on the two bounds cancel. Unequal ones stall the method when the shares are very uneven.
    point = _Point(room, (scale / (len(mass) * mass)).expand_as(room), share.new_zeros(()))
    for _ in range(_STEPS):
        beta = point.room[0, :-1]
        slope = _joined(gram.times(share * beta) - goal + penalty * beta, 0.0) + point.level * normal
        gap = (mass @ torch.maximum(slope * point.room[0], -slope * point.room[1])).item() / scale
        if gap <= TOLERANCE:
            break
        point = _advanced(point, _newton(gram, point, slope, mass, normal, penalty), mass)
    else:
        warnings.warn(f"The weights may miss their optimum by {gap:.1g} of the objective's scale.", stacklevel=2)
    return point.room[0, :-1].clamp_max(LARGEST_WEIGHT)


def _advanced(point: _Point, newton: Callable[[Tensor], _Point], mass: Tensor) -> _Point:
    """The next iterate. A trial step straight for the optimum shows how far the real one can aim."""
    now, even = point.gap(mass), (1 / (len(mass) * mass)).expand_as(point.room)
    guess = newton(torch.zeros_like(even))
    hoped = point.moved(guess, reach := point.reach(guess)).gap(mass)
    change = newton((hoped / now) ** 3 * now * even - reach * guess.room * guess.price)
    if (moved := point.moved(change, 0.99 * point.reach(change))).gap(mass) < 0.9 * now:
        return moved
    change = newton(0.5 * now * even)  # corrected steps can cycle, which a cautious plain one breaks
    return point.moved(change, 0.9 * point.reach(change))


def _newton(
    gram: Whole | LowRank, point: _Point, slope: Tensor, mass: Tensor, normal: Tensor, penalty: float
) -> Callable[[Tensor], _Point]:
    """From the wanted products of room and price to Newton's step, which keeps to the equation."""
    curvature = ((point.price / point.room).sum(0) + _joined(penalty * normal[:-1], 0.0)) / mass
    inverse = gram.inverse(curvature[:-1])

    def solve(vector: Tensor) -> Tensor:
        return torch.cat([inverse(vector[:-1]), vector[-1:] / curvature[-1:]])

    across = solve(normal)

    def step(products: Tensor) -> _Point:
        push = products / point.room
        free = solve(push[0] - push[1] - slope)
        level = (normal @ free) / (normal @ across)
        move = (free - level * across) / mass
        room = torch.stack([move, -move])
        return _Point(room, push - point.price * (1 + room / point.room), level)

    return step


def _joined(of_weights: Tensor, of_total: float) -> Tensor:
    return torch.cat([of_weights, of_weights.new_full((1,), of_total)])
