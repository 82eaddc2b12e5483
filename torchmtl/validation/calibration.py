"""Error bars for both regressors: the model's standard deviation of a new label, scaled to fit held-out labels."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from torchmtl.risk.intervals import interval_multiplier, std_multiplier


class Calibration(NamedTuple):
    """It is part of a saved model.

    Attributes:
        scores: For each independent label, its held-out residual over its standard deviation under the model.
        spread: Their root mean square, with gross errors cut down to an ordinary size, since one would swamp it.
    """

    scores: Tensor
    spread: float

    @classmethod
    def of(cls, scores: Tensor, trust: Tensor | None = None) -> Calibration:
        """`trust` is each label's weight in the fit, which is below 1 for a gross error."""
        return cls(scores, std_multiplier(scores if trust is None else scores * trust.sqrt()))

    def std(self, variance: Tensor) -> Tensor:
        return self.spread * variance.sqrt()

    def interval(self, mean: Tensor, variance: Tensor, coverage: float) -> tuple[Tensor, Tensor]:
        reach = interval_multiplier(self.scores, coverage, spread=self.spread) * variance.sqrt()
        return mean - reach, mean + reach
