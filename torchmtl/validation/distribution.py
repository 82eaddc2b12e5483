"""What a regressor says of new labels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Distribution(Protocol):
    """Of a new label at each of some rows, in the labels' units."""

    def mean(self) -> Tensor: ...

    def std(self) -> Tensor: ...

    def quantiles(self, levels: Tensor) -> Tensor:
        """Shape (rows, len(levels))."""


@dataclass(frozen=True)
class Between:
    """Two distributions' weighted mean, quantile by quantile. The second has the weight `share`."""

    first: Distribution
    second: Distribution
    share: float

    def mean(self) -> Tensor:
        return self._blend(lambda part: part.mean())

    def std(self) -> Tensor:
        return self._blend(lambda part: part.std())

    def quantiles(self, levels: Tensor) -> Tensor:
        return self._blend(lambda part: part.quantiles(levels))

    def _blend(self, ask: Callable[[Distribution], Tensor]) -> Tensor:
        return ask(self.first).lerp(ask(self.second), self.share)


class Joint(NamedTuple):
    """Of new labels at some rows together: each has its own distribution, and their normal scores are correlated.

    Attributes:
        correlation: The part that comes of the function. The rest of each score's variance of 1 is its own noise.
    """

    distribution: Distribution
    correlation: Tensor

    def covariance(self) -> Tensor:
        """Of the function, in the labels' units."""
        std = self.distribution.std()
        return self.correlation * std * std[:, None]

    def blended(self, other: Joint, share: float) -> Joint:
        between = Between(self.distribution, other.distribution, share)
        return Joint(between, self.correlation.lerp(other.correlation, share))


def interval(distribution: Distribution, coverage: float) -> tuple[Tensor, Tensor]:
    """The central one."""
    levels = torch.tensor([1 - coverage, 1 + coverage], dtype=torch.float64, device="cpu") / 2
    lower, upper = distribution.quantiles(levels).T
    return lower, upper
