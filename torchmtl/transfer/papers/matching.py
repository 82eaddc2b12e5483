"""The objective of conditional distribution matching, its closed form and its leave-one-out errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

MOST_FREQUENCIES = 2000


@dataclass(frozen=True)
class Matching:
    """Minimise ‖left·ψ(z) - right·ψ(t)‖² + λ(‖g‖² + ‖h‖²) over g and h, where z = (1 + Eg)∘u + Eh.

    ψ is the feature map of the output kernel. With r rows in `left` and r columns in E, a step costs O(mr).

    Attributes:
        u: The standardised source labels, shape (m,).
        t: The standardised target labels, shape (n,).
        left: Shape (r, m).
        right: Shape (r, n).
        smoother: H, which turns labels at the source rows into their fit at the target rows; shape (n, m).
        basis: E, with m rows; None is the identity.
    """

    u: Tensor
    t: Tensor
    left: Tensor
    right: Tensor
    smoother: Tensor
    basis: Tensor | None

    def through(self, matrix: Tensor) -> Tensor:
        """The derivative of matrix·z in (g, h)."""
        parts = (matrix * self.u, matrix)
        return torch.cat([part if self.basis is None else part @ self.basis for part in parts], 1)

    def moved(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """w and b at the source rows, from (g, h) as one vector."""
        g, h = (part if self.basis is None else self.basis @ part for part in coefficients.chunk(2))
        return 1 + g, h

    def solve(self, goals: Tensor, penalties: Sequence[float]) -> Tensor:
        """The optimal (g, h) for a linear output kernel, for each penalty and each row of `goals` as right·t."""
        left, values, right = torch.linalg.svd(self.through(self.left), full_matrices=False)
        gains = values / (values.square() + values.new_tensor(penalties)[:, None, None])
        return ((goals - self.left @ self.u) @ left * gains) @ right

    def closed_form(self, penalty: float) -> Tensor:
        return self.solve((self.right @ self.t)[None], [penalty])[0, 0]


class MatchingObjective(nn.Module):
    """A `Matching` for an optimiser: `forward()` is its value at the parameter `position`, which starts at z = u.

    `position` is (g, h) in coordinates where the Hessian under a linear output kernel is 2I. In (g, h) themselves the
    condition number reaches 1/λ, and optimisers stall.

    Args:
        matching: The problem.
        penalty: λ.
        width: Of an RBF output kernel; None is the linear one.
        unit: What turns a standardised error into the labels' units, for `metrics`.
    """

    position: nn.Parameter
    directions: Tensor
    stretch: Tensor
    frequencies: Tensor | None
    amplitudes: Tensor | None
    goal: Tensor

    def __init__(self, matching: Matching, penalty: float, width: float | None, unit: float) -> None:
        super().__init__()
        self.penalty, self.unit = penalty, unit
        for name, value in vars(matching).items():
            self.register_buffer(name, value, persistent=False)
        _, values, directions = torch.linalg.svd(matching.through(matching.left) / (width or 1), full_matrices=False)
        self.register_buffer("directions", directions, persistent=False)
        self.register_buffer("stretch", (values.square() + penalty).rsqrt() - penalty**-0.5, persistent=False)
        waves = (None, None) if width is None else _waves(torch.cat([matching.u, matching.t]), width)
        for name, value in zip(("frequencies", "amplitudes"), waves, strict=True):
            self.register_buffer(name, value, persistent=False)
        self.register_buffer("goal", matching.right @ self._features(matching.t), persistent=False)
        self.position = nn.Parameter(directions.new_zeros(directions.shape[1]))

    @property
    def matching(self) -> Matching:
        return Matching(**{name: getattr(self, name) for name in Matching.__dataclass_fields__})

    def coefficients(self) -> Tensor:
        """(g, h) as one vector."""
        return self.position / self.penalty**0.5 + (self.stretch * (self.directions @ self.position)) @ self.directions

    def start_at(self, coefficients: Tensor) -> None:
        """Move `position` to the given (g, h)."""
        shrink = 1 / (self.stretch + self.penalty**-0.5) - self.penalty**0.5
        self.position.data = (
            coefficients * self.penalty**0.5 + (shrink * (self.directions @ coefficients)) @ self.directions
        )

    def forward(self) -> Tensor:
        _, discrepancy, penalty = self._terms()
        return discrepancy + penalty

    def metrics(self) -> dict[str, Tensor]:
        """The two terms, and the target rows' mean squared error under the fits to the moved and unmoved source."""
        z, discrepancy, penalty = self._terms()
        matching = self.matching
        moved, unmoved = ((matching.smoother @ y - matching.t).square().mean() * self.unit**2 for y in (z, matching.u))
        return {"discrepancy": discrepancy, "penalty": penalty, "target_risk": moved, "unmoved_risk": unmoved}

    def _terms(self) -> tuple[Tensor, Tensor, Tensor]:
        matching, coefficients = self.matching, self.coefficients()
        w, b = matching.moved(coefficients)
        z = w * matching.u + b
        discrepancy = (matching.left @ self._features(z) - self.goal).square().sum()
        return z, discrepancy, self.penalty * coefficients.square().sum()

    def _features(self, y: Tensor) -> Tensor:
        if self.frequencies is None or self.amplitudes is None:
            return y[:, None]
        angles = y[:, None] * self.frequencies
        return torch.cat([angles.cos() * self.amplitudes, angles.sin() * self.amplitudes], 1)


def _waves(labels: Tensor, width: float) -> tuple[Tensor, Tensor]:
    """Frequencies and amplitudes whose sines and cosines give the RBF kernel to 1e-10, over twice the labels' range.

    This is the trapezoid rule on the kernel's Fourier integral, which repeats the kernel with the chosen period.
    """
    period = 2 * (labels.max() - labels.min()).item() / width + 7
    count = math.ceil(7 * period / (2 * math.pi))
    if count > MOST_FREQUENCIES:
        raise ValueError("output_width is too small for the range of the labels. Raise it, or use a linear kernel.")
    steps = torch.arange(count, dtype=labels.dtype, device=labels.device) * (2 * math.pi / period)
    mass = (-steps.square() / 2).exp() * torch.where(steps > 0, 2, 1)
    return steps / width, (mass / mass.sum()).sqrt()
