"""Put features and labels on the scales that the default priors assume. Nothing here depends on their units."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmtl.data.schema import Columns

SKEW_LIMIT = 1.5  # a column more skewed than this is compressed
_WARP_ROWS = 20_000  # rows that choose the compression
_LEVEL_REACH = 10.0  # in task scales: how far from a task's own mean its prior level may lie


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


def task_scales(y: Tensor, task: Tensor, weight: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Each task's prior level and its scale, with as much taken from the other tasks as the data support.

    Log scales are shrunk towards their mean by empirical Bayes. All tasks get the common mean as their level, which
    leaves the real level to the model, unless a task lies so many of its own scales away that it needs its own.

    Args:
        y, task, weight: One per row.
        count: The number of independent labels in each task; it may be 0.
    """

    def total(values: Tensor) -> Tensor:
        return torch.zeros_like(count).index_add(0, task, weight * values)

    seen, mass = count > 0, total(torch.ones_like(y)).clamp_min(torch.finfo(y.dtype).tiny)
    mean = total(y) / mass
    variance, freedom = total((y - mean[task]).square()) / mass, (count - 1).clamp_min(0)
    common = mean[seen].mean()
    overall = (variance + (mean - common).square())[seen].mean()
    floor = (1e-12 * y.abs().max()).square().clamp_min(1e-200)  # below this, differences are rounding
    usable = (freedom > 0) & (variance > floor)
    if freedom.sum() < count.sum() / 4 or not usable.any():  # mostly one-row tasks, or constant labels
        scale = (overall * (1e-6 if freedom.sum() >= count.sum() / 4 else 1)).clamp_min(floor).sqrt().expand_as(mean)
    else:
        half = freedom[usable] / 2
        log = (variance * count / freedom)[usable].log() - half.digamma() + half.log()
        error = 2 * half.polygamma(1)  # twice the Gaussian's, for heavier tails
        middle = (log / (error + 1)).sum() / (1 / (error + 1)).sum()
        between = ((((log - middle).square() - error) / (error + 1)).sum() / (1 / (error + 1)).sum()).clamp_min(0)
        scale = middle.repeat(len(mean)).masked_scatter(usable, middle + (log - middle) * between / (between + error))
        scale = (scale / 2).exp()
    reach = _LEVEL_REACH * scale
    return torch.where(seen, common.clamp(mean - reach, mean + reach), common), scale.clone()
