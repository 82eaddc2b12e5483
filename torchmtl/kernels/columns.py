"""Kernels on a column with a meaning of its own: the time, its seasons, or a group. A `BlendKernel` adds them up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

_FAR = 80.0  # exponents stop here: products of smaller values become subnormal, which is very slow


class ColumnKernel(Protocol):
    """Its arguments are dense rows that broadcast against each other, with the columns last."""

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """The kernel's values."""

    def derivatives(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        """Their derivatives, by the name of each hyperparameter as `gp.model.Model` holds it."""


@dataclass(frozen=True)
class Trend:
    """A random walk and a steady drift, which both start from the time `pivot`."""

    column: int
    walk: Tensor
    drift: Tensor
    pivot: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        s, t = a[..., self.column] - self.pivot, b[..., self.column] - self.pivot
        return self.walk / 2 * (s.abs() + t.abs() - (s - t).abs()) + self.drift * s * t

    def derivatives(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        s, t = a[..., self.column] - self.pivot, b[..., self.column] - self.pivot
        left, right = (-self.walk / 2 * u.sign() - self.drift * u for u in (s, t))
        walk = self.walk / 2 * (s.abs() + t.abs() - (s - t).abs())
        return {"walk": walk, "drift": self.drift * s * t, "pivot": left + right}


@dataclass(frozen=True)
class Persistence:
    """Departures that die away: persistence·e^(-rate·|s - t|)."""

    column: int
    persistence: Tensor
    rate: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return self.persistence * self._exponent(a, b).exp()

    def derivatives(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        exponent = self._exponent(a, b)
        values = self.persistence * exponent.exp()
        return {"persistence": values, "rate": values * exponent}

    def _exponent(self, a: Tensor, b: Tensor) -> Tensor:
        return ((a[..., self.column] - b[..., self.column]).abs() * -self.rate).clamp_min(-_FAR)


@dataclass(frozen=True)
class Season:
    """A pattern that recurs: for each cycle, an RBF kernel on its sine and cosine, which start at `columns`."""

    columns: list[int]
    season: Tensor
    detail: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return (self.season * self._exponents(a, b).exp()).sum(-1)

    def derivatives(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        exponents = self._exponents(a, b)
        values = self.season * exponents.exp()
        return {"season": values.sum(-1), "detail": (values * exponents).sum(-1)}

    def _exponents(self, a: Tensor, b: Tensor) -> Tensor:
        apart = [sum((a[..., c] - b[..., c]).square() for c in (sine, sine + 1)) for sine in self.columns]
        return (torch.stack(apart, -1) * -self.detail).clamp_min(-_FAR)  # type: ignore[arg-type]


@dataclass(frozen=True)
class SameGroup:
    """What the rows of one group have in common."""

    column: int
    group: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return self.group * (a[..., self.column] == b[..., self.column])

    def derivatives(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        return {"group": self(a, b)}
