"""The distribution of new labels: calibrated on the latent scale, and carried back through the warp."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchmtl.gp.warp import Warp
from torchmtl.validation.calibration import Calibration, normal_nodes
from torchmtl.validation.distribution import Joint

_CHUNK = 2048  # rows whose nodes are held at once


@dataclass(frozen=True)
class Predictive:
    """A `Distribution`. The costly parts are functions, which are called only if they are needed.

    Attributes:
        centre: The latent mean.
        variance: The latent variance of a new label under the model.
        noise: The part of it that more labels would not remove.
    """

    warp: Warp
    task: Tensor
    centre: Tensor
    noise: Tensor
    variance: Callable[[], Tensor]
    calibration: Callable[[], Calibration]

    def mean(self) -> Tensor:
        """Over the scatter of a usual held-out label. Doubt about the function does not raise it."""
        plain = self.median()
        if self.warp.power is None:
            return plain
        return (plain + self.calibration().lift * (self._smeared() - plain)).clamp_min(0)

    def median(self) -> Tensor:
        """Under the model, with no calibration."""
        return self.warp.inverse(self.centre, self.task)

    def std(self) -> Tensor:
        return self._moments(self._spread)[1]

    def quantiles(self, levels: Tensor) -> Tensor:
        likeness = (self._usual_spread / self._spread).square().clamp(max=1)
        scores = self.calibration().quantiles(levels.to(self.centre), self.task, likeness)
        return self.warp.inverse(self.centre + self._spread * scores.T, self.task).T

    def lift(self, y: Tensor, weight: Tensor) -> float:
        """`Calibration.lift`, for held-out labels. Its prior is normal, with mean and variance 1."""
        if self.warp.power is None or (y == y[0]).all():
            return 0.0
        smeared = self._smeared()
        gap, errors = weight @ (smeared - self.median()), weight * (y - smeared)
        change = gap * errors.sum() / (gap.square() + errors.square().sum())
        return float(1 + change.nan_to_num(0.0))

    def plus(self, variance: Callable[[], Tensor]) -> Predictive:
        """With more latent variance."""
        return replace(self, variance=lambda: self.variance() + variance())

    def joint(self, covariance: Tensor, who: Tensor) -> Joint:
        """With that latent covariance of the function. Rows of one `who` are of one task, and depart together."""
        calibration = self.calibration()
        scale, departure = calibration.spread[self.task], calibration.departure[self.task]
        calibrated = covariance * scale * scale[:, None] + departure * (who[:, None] == who)
        return Joint(self, calibrated / self._spread / self._spread[:, None])

    @cached_property
    def _spread(self) -> Tensor:
        calibration = self.calibration()
        return (self.variance() * calibration.spread[self.task].square() + calibration.departure[self.task]).sqrt()

    @cached_property
    def _usual_spread(self) -> Tensor:
        calibration = self.calibration()
        return (self.noise + calibration.usual).sqrt() * calibration.spread[self.task]

    def _smeared(self) -> Tensor:
        return self._moments(self._usual_spread)[0]

    def _moments(self, spread: Tensor) -> Tensor:
        """The mean and the standard deviation, in shape (2, rows)."""
        nodes = self.calibration().shape
        weights, parts = normal_nodes(nodes)[1], []
        nodes = nodes - weights @ nodes
        for centre, size, task in zip(*(part.split(_CHUNK) for part in (self.centre, spread, self.task)), strict=True):
            labels = self.warp.inverse(centre + size * nodes[:, None], task)
            mean = weights @ labels
            parts.append(torch.stack([mean, (weights @ (labels - mean).square()).clamp_min(1e-300).sqrt()]))
        return torch.cat(parts, 1)
