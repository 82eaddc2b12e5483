"""Put features on the scales that the default priors assume. Nothing here depends on their units."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmtl.data.schema import Columns
from torchmtl.rows import weighted_quantile

LOG_SKEW = 1.0  # a column that starts near 0 and is more skewed than this is logged
HEAVY_TAILS = 8.0  # any other with a larger kurtosis is compressed about its median
_ROUNDING = 2.0**-22  # of a value that has been held in single precision
_WARP_ROWS = 20_000  # rows that choose the compression


@dataclass(frozen=True)
class FeatureScaler:
    """Standardises columns, compresses skewed ones, and fills and flags missing values.

    The output has `smooth` columns for any kernel, in the order: kept columns (skewed ones compressed), a flag for
    each that had missing values, and the time. After them come the skewed columns as they were, for linear kernels.

    Attributes:
        source: For each output column, the input column that it comes from.
        smooth: See above.
        anchor, width: A compressed column is asinh((x - anchor)/width); `width` is 0 for the others.
        flag: Which output columns mark missing values.
        centre, scale: Applied last.
        sparse_scale: Gives the sparse block a total variance of 1.
    """

    source: Tensor
    smooth: int
    anchor: Tensor
    width: Tensor
    flag: Tensor
    centre: Tensor
    scale: Tensor
    sparse_scale: float

    @classmethod
    def fit(
        cls, columns: Columns, weight: Tensor, *, time: int | None = None, keep_layout: bool = False
    ) -> FeatureScaler:
        """With `keep_layout`, output column j is input column j standardised, as a user's kernel expects."""
        x, weight = columns.dense.detach(), weight / weight.sum()
        missing = x.isnan()
        low, high = x.nan_to_num(torch.inf).amin(0), x.nan_to_num(-torch.inf).amax(0)
        binary = ((x == low) | (x == high) | missing).all(0)
        is_time = torch.arange(x.shape[1], device=x.device) == (-1 if time is None or keep_layout else time)
        varies = _varies(x, low, high, binary) | is_time
        step = len(x) // _WARP_ROWS + 1
        anchor, width = _compression(x[::step], weight[::step], low, varies & ~binary & ~is_time & (not keep_layout))
        partial = missing.any(0) & ~missing.all(0) & (not keep_layout)
        masks = (varies | keep_layout) & ~is_time, partial, is_time, width != 0
        kept, flagged, *rest = (mask.nonzero()[:, 0] for mask in masks)
        source = torch.cat([kept, flagged, *rest])
        smooth, position = len(source) - len(rest[1]), torch.arange(len(source), device=x.device)
        flag = (position >= len(kept)) & (position < len(kept) + len(flagged))
        anchor, width = anchor[source], width[source] * (position < len(kept))
        centre, variance = _moments(_shape(x, source, anchor, width, flag), weight)
        # A rare category is no further from the others than a common one.
        scale = torch.where(binary[source], (high - low)[source] / 2, variance.sqrt())
        scale = torch.where(flag, 1.0, torch.where(varies[source], scale, torch.inf))
        return cls(source, smooth, anchor, width, flag, centre, scale, _sparse_scale(columns, weight))

    def __call__(self, columns: Columns) -> Columns:
        x = _shape(columns.dense.to(self.centre), self.source, self.anchor, self.width, self.flag)
        x = x.sub_(self.centre).nan_to_num_(0.0).div_(self.scale)
        return Columns(x, None if columns.sparse is None else columns.sparse * self.sparse_scale)

    def state(self) -> dict[str, Any]:
        return dict(vars(self))


def _shape(x: Tensor, source: Tensor, anchor: Tensor, width: Tensor, flag: Tensor) -> Tensor:
    out, skewed = x[:, source], width != 0
    out[:, skewed] = ((out[:, skewed] - anchor[skewed]) / width[skewed]).asinh()
    out[:, flag] = out[:, flag].isnan().to(out)
    return out


def _varies(x: Tensor, low: Tensor, high: Tensor, binary: Tensor) -> Tensor:
    """Whether each column's values differ by more than rounding would make them.

    Only a few values can come of rounding one. Many that are as close, such as the seconds of a clock, do vary.
    """
    gap, size = high - low, torch.maximum(low.abs(), high.abs())
    close = ((gap <= _ROUNDING * size) & (gap > 0)).nonzero()[:, 0]
    rounded = torch.zeros_like(binary)
    rounded[close] = ((x[:, close].sort(0).values.diff(dim=0) > 0).sum(0) < 4) & (gap[close] % 1 != 0)
    return (gap > 8 * torch.finfo(x.dtype).eps * size) & ~rounded


def _moments(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean and variance of each column, passing over missing values."""
    total = (weight @ (~x.isnan()).to(x)).clamp_min(torch.finfo(x.dtype).tiny)
    mean = weight @ x.nan_to_num(0.0) / total
    return mean, weight @ (x - mean).nan_to_num_(0.0).square_() / total


def _compression(x: Tensor, weight: Tensor, low: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """`FeatureScaler.anchor` and `width`. Few rows of a symmetric column can look skewed by chance."""
    anchor, width = torch.zeros_like(low), torch.zeros_like(low)
    mean, variance = _moments(x, weight)
    standard = ((x - mean) / variance.sqrt()).nan_to_num(torch.nan, 0.0, 0.0)
    skew, kurtosis = (_moments(standard**power, weight)[0] for power in (3, 4))
    chosen = (allowed & ((skew > LOG_SKEW) | (kurtosis > HEAVY_TAILS)) & (len(x) >= 20)).nonzero()[:, 0]
    x, low = x.T[chosen], low[chosen]
    median = weighted_quantile(x, weight * ~x.isnan(), 0.5)
    apart = (x - median[:, None]).abs()
    logged = (skew[chosen] > LOG_SKEW) & (low >= 0) & (low <= 0.8 * median)
    small = weighted_quantile(x, weight * (x > 0), 0.03)  # below it, the logarithm gives way to a line
    usual = weighted_quantile(apart, weight * (apart > 0), 0.5) * (kurtosis[chosen] > HEAVY_TAILS)
    anchor[chosen], width[chosen] = median * ~logged, small.where(logged, 2 * usual)
    return anchor, width


def _sparse_scale(columns: Columns, weight: Tensor) -> float:
    if columns.sparse is None:
        return 1.0
    share = weight.cpu().numpy()
    square = float(share @ columns.sparse.power(2).sum(axis=1))
    variance = square - float(((share @ columns.sparse) ** 2).sum())
    return variance**-0.5 if variance > 1e-12 * square else 0.0
