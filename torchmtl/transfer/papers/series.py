"""Transfer with cosine series: one series for the source, and a shorter one for the target's difference."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.inputs import Inputs
from torchmtl.risk.rates import series_exponent, transfer_exponent, transfer_wins
from torchmtl.transfer.base import Function, State, Transfer
from torchmtl.transfer.domains import Domains
from torchmtl.transfer.papers.cosines import Series

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger


class Rates(NamedTuple):
    """The squared risk falls as n₁^-`transfer` with the source, and as n₁^-`alone` without it."""

    growth: float
    transfer: float
    alone: float
    transfer_wins: bool


class SeriesTransfer(Transfer):
    """Predicts f₀ + g, where f₀ is a cosine series for the source and g one for the target's residuals.

    Wang, Oliva, Schneider and Póczos (IJCAI 2016), section 4. A series keeps the indices α with Σ_i α_i^(2γ_i) ≤ t²,
    and estimates each coefficient by mean((y - ȳ)·φ_α(u)). That is right for independent uniform inputs, so the method
    suits a few features with little correlation.

    Args:
        smoothness: γ of the source: one number, or one per feature.
        offset_smoothness: γ of g.
        cutoff: t of the source. None, here and below, chooses it by leave-one-out.
        offset_cutoff: t of g.
        domain: (lower, upper), each one number or one per feature, mapped linearly to the unit cube. None maps each
            feature by its ranks among the rows of that series, which makes it uniform. Inputs outside are moved to the
            cube's edge.
    """

    def __init__(
        self,
        *,
        smoothness: Any = 1.0,
        offset_smoothness: Any = 2.0,
        cutoff: float | None = None,
        offset_cutoff: float | None = None,
        domain: Any = None,
    ) -> None:
        super().__init__()
        for name, value in (("cutoff", cutoff), ("offset_cutoff", offset_cutoff)):
            if value is not None and not value >= 0:
                raise ValueError(f"{name} must be 0 or more, got {value!r}.")
        if domain is not None and len(domain) != 2:
            raise ValueError(f"domain must be (lower, upper), got {domain!r}.")
        self.smoothness, self.offset_smoothness, self.domain = smoothness, offset_smoothness, domain
        self.cutoff, self.offset_cutoff = cutoff, offset_cutoff

    def _learn(self, data: Domains, logger: Logger | None) -> State:
        source, target = data.source, data.target
        if not isinstance(source.x, Tensor):
            raise ValueError("SeriesTransfer takes a few dense features, not sparse ones or text. Use OffsetTransfer.")
        gammas = [_per_feature(getattr(self, name), name, source.x) for name in ("smoothness", "offset_smoothness")]
        if not all((gamma > 0).all() for gamma in gammas):
            raise ValueError("smoothness and offset_smoothness must be above 0.")
        box = None if self.domain is None else torch.stack([_per_feature(v, "domain", source.x) for v in self.domain])
        if box is not None and not (box[0] < box[1]).all():
            raise ValueError(f"domain must be (lower, upper) with lower < upper, got {self.domain!r}.")
        base = Series.fit(source, gammas[0].tolist(), self.cutoff, box)
        offset = Series.fit(target.labelled(target.y - base(target.x)), gammas[1].tolist(), self.offset_cutoff, box)
        return {"source": vars(base), "offset": vars(offset)}

    def _function(self, state: State) -> Function:
        base, offset = Series(**state["source"]), Series(**state["offset"])
        return lambda x: base(x) + offset(x)

    def rates(self) -> Rates:
        """Theorem 4.3 for the stated smoothnesses, if the source keeps its present size n₀ = n₁^a as n₁ grows."""
        base, offset = self.source_series_, self.offset_series_
        growth = math.log(max(base.rows, 2)) / math.log(max(offset.rows, 2))
        smoothness = base.smoothness, offset.smoothness
        alone = min(map(series_exponent, smoothness))
        return Rates(growth, transfer_exponent(*smoothness, growth), alone, transfer_wins(*smoothness, growth))

    @property
    def source_series_(self) -> Series:
        """f₀, with its `cutoff`, `indices` and `coefficients`."""
        return Series(**self._learned["source"])

    @property
    def offset_series_(self) -> Series:
        """g, likewise."""
        return Series(**self._learned["offset"])


def _per_feature(value: Any, name: str, x: Inputs) -> Tensor:
    assert isinstance(x, Tensor)
    values = torch.as_tensor(value, dtype=x.dtype, device=x.device)
    if values.shape not in ((), (1,), x.shape[1:]) or not values.isfinite().all():
        raise ValueError(f"{name} must be one finite number, or one for each of {x.shape[1]} features; got {value!r}.")
    return values.expand(x.shape[1])
