"""Put features on the scales that the default priors assume. Nothing here depends on their units."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmtl.data.schema import Columns

SKEW_LIMIT = 1.5  # a column more skewed than this is compressed
_WARP_ROWS = 20_000  # rows that choose the compression


@dataclass(frozen=True)
class FeatureScaler:
    """Standardises columns, compresses skewed ones, and fills and flags missing values.

    The output has `smooth` columns for any kernel, in the order: kept columns (skewed ones compressed), then a flag
    for each that had missing values. After them come the skewed columns uncompressed, for linear kernels alone.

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
    def fit(cls, columns: Columns, weight: Tensor, *, keep_layout: bool = False) -> FeatureScaler:
        """With `keep_layout`, output column j is input column j standardised, as a user's kernel expects."""
        x, weight = columns.dense.detach(), weight / weight.sum()
        missing = x.isnan()
        low, high = x.nan_to_num(torch.inf).amin(0), x.nan_to_num(-torch.inf).amax(0)
        varies = high - low > 8 * torch.finfo(x.dtype).eps * torch.maximum(low.abs(), high.abs())
        binary = ((x == low) | (x == high) | missing).all(0)
        step = len(x) // _WARP_ROWS + 1
        anchor, width = _compression(x[::step], weight[::step], low, high, varies & ~binary & (not keep_layout))
        partial = missing.any(0) & ~missing.all(0) & (not keep_layout)
        kept, flagged, skewed = (mask.nonzero()[:, 0] for mask in (varies | keep_layout, partial, width != 0))
        source, smooth = torch.cat([kept, flagged, skewed]), len(kept) + len(flagged)
        position = torch.arange(len(source), device=x.device)
        flag = (position >= len(kept)) & (position < smooth)
        anchor, width = anchor[source], width[source] * (position < len(kept))
        centre, variance, _ = _moments(_shape(x, source, anchor, width, flag), weight)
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


def _moments(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Weighted mean, variance and skewness of each column, passing over missing values."""
    total = (weight @ (~x.isnan()).to(x)).clamp_min(torch.finfo(x.dtype).tiny)
    mean = weight @ x.nan_to_num(0.0) / total
    centred = (x - mean).nan_to_num_(0.0)
    squares = centred.square()
    variance = weight @ squares / total
    return mean, variance, (weight @ squares.mul_(centred) / total / variance**1.5).nan_to_num(0.0)


def _compression(x: Tensor, weight: Tensor, low: Tensor, high: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """For each skewed column, the mildest asinh from its short end that leaves it about symmetric."""
    _, variance, skew = _moments(x, weight)
    anchor, width = torch.where(skew > 0, low, high), torch.zeros_like(low)
    # Few rows of a symmetric column can look skewed by chance.
    todo = (allowed & (skew.abs() > SKEW_LIMIT) & (len(x) >= 20)).nonzero()[:, 0]
    for halvings in range(24):
        if not len(todo):
            break
        width[todo] = variance[todo].sqrt() / 2**halvings
        after = _moments(((x[:, todo] - anchor[todo]) / width[todo]).asinh(), weight)[2] * skew[todo].sign()
        # Ties at the anchor, such as dry days, keep a column skewed however hard it is compressed.
        going = (after > 0.2) & (after < 0.9 * skew[todo].abs())
        skew[todo] = after * skew[todo].sign()
        todo = todo[going]
    return anchor, width


def _sparse_scale(columns: Columns, weight: Tensor) -> float:
    if columns.sparse is None:
        return 1.0
    share = weight.cpu().numpy()
    square = float(share @ columns.sparse.power(2).sum(axis=1))
    variance = square - float(((share @ columns.sparse) ** 2).sum())
    return variance**-0.5 if variance > 1e-12 * square else 0.0
