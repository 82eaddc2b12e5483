"""Kernels on a column with a meaning of its own: the time, its seasons, or a group. A `BlendKernel` adds them up."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor

FAR = 40.0  # exponents stop at minus this: products of smaller values become subnormal, which is very slow


def _exp(exponent: Tensor) -> Tensor:
    """exp2 is quicker than exp."""
    return (exponent * math.log2(math.e)).clamp_(min=-FAR * math.log2(math.e)).exp2_()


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
        half = self.walk / 2
        return (half * s.abs() + half * t.abs()).addcmul_((s - t).abs(), -half).addcmul_(self.drift * s, t)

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
        return self.persistence * _exp(self._exponent(a, b))

    def derivatives(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        exponent = self._exponent(a, b)
        values = self.persistence * _exp(exponent)
        return {"persistence": values, "rate": values * exponent}

    def _exponent(self, a: Tensor, b: Tensor) -> Tensor:
        return (a[..., self.column] - b[..., self.column]).abs() * -self.rate


@dataclass(frozen=True)
class Season:
    """A pattern that recurs: for each cycle, an RBF kernel on its sine and cosine, which start at `columns`."""

    columns: list[int]
    season: Tensor
    detail: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return self.season * reduce(torch.add, (_exp(self._exponent(a, b, sine)) for sine in self.columns))

    def derivatives(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        exponents = torch.stack([self._exponent(a, b, sine) for sine in self.columns])
        values = self.season * _exp(exponents)
        return {"season": values.sum(0), "detail": (values * exponents).sum(0)}

    def _exponent(self, a: Tensor, b: Tensor, sine: int) -> Tensor:
        (s, c), (t, d) = ((x[..., sine] * self.detail.sqrt(), x[..., sine + 1] * self.detail.sqrt()) for x in (a, b))
        return (-(s * s + c * c) - (t * t + d * d)).addcmul_(s, t, value=2).addcmul_(c, d, value=2)


@dataclass(frozen=True)
class SameGroup:
    """What the rows of one group have in common."""

    column: int
    group: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return self.group * (a[..., self.column] == b[..., self.column])

    def derivatives(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        return {"group": self(a, b)}
