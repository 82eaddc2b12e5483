"""The units in which labels are compared: the same for all tasks, or each task's own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchmtl.gp.warp import Warp, WarpChoice
from torchmtl.rows import Rows, weighted_quantile

_ROUNDING = 1e-12  # of a label's size
_SUMMARY = 2000
_HEADROOM = 2.0  # the warp goes straight from so many times the largest label
_LEVELS_APART = 1e3  # the variance of all labels over that within a task


@dataclass(frozen=True)
class Units:
    """Gives the warp that standardises the labels of `rows`, for any power.

    Attributes:
        tasks: How many tasks there are, those without rows included.
        lowest: The least label that the warp must take, which may be of another row.
        own: Whether each task has a centre and a scale of its own.
    """

    rows: Rows
    tasks: int
    lowest: float
    warp_choice: WarpChoice = "auto"
    own: bool = False

    @cached_property
    def tunes_power(self) -> bool:
        """Whether it is left open and matters: no label is negative, and they take over two values."""
        y = self.rows.y
        return self.warp_choice == "auto" and self.lowest >= 0 and bool(((y > y.min()) & (y < y.max())).any())

    def warp(self, power: Tensor | None) -> Warp:
        """Without a tuned `power`, that of the user's choice. By default 1, which only keeps labels from below 0."""
        if power is None and self.warp_choice is not False and self.lowest >= 0 and self.rows.y.max() > 0:
            power = self.rows.y.new_tensor(1.0 if self.warp_choice == "auto" else self.warp_choice)
        elif power is not None:
            power = torch.nn.functional.softplus(power, 10.0)  # below 0, a trend would soon reach infinity
        ones = self.rows.y.new_ones(self.tasks)
        warp = Warp(0 * ones, ones) if power is None else Warp(0 * ones, ones, power, *self._anchors)
        centre, scale = self._own(warp.bend(self.rows.y, self.rows.task)) if self.own else self._common(warp)
        return replace(warp, centre=centre * ones, scale=scale * ones)

    @cached_property
    def _anchors(self) -> tuple[Tensor, Tensor, Tensor]:
        """`Warp.shift`, `unit` and `top`. Zeros are put a small label away from the origin."""
        y, weight, task = self.rows.y, self.rows.weight, self.rows.task
        positive = y > 0
        unit = self._means(y.log().where(positive, 0), weight * positive).exp()
        top = y.new_zeros(self.tasks).scatter_reduce(0, task, y, "amax")
        top = top.where((top > 0) & self.own, y.max())
        small = weighted_quantile((y / unit[task])[positive], weight[positive], 0.1)
        shift = small * unit * (self.lowest == 0)
        return shift, unit + shift, top * _HEADROOM

    @cached_property
    def heights(self) -> Tensor | None:
        """Where the power is tuned, each task's mean log label, standardised.

        Counts are noisier where they are small, on the scale on which their effects add up.
        """
        if not self.tunes_power or self.own:
            return None
        y = replace(self, warp_choice=0.0).warp(None)(self.rows.y, self.rows.task)
        return self.rows.task_means(y, self.tasks).nan_to_num(0.0).clamp(-6, 6)

    def _means(self, values: Tensor, weight: Tensor) -> Tensor:
        """For each task: the mean of all rows, or in own units that of its own if it has any."""
        total, mass = self._sums(values * weight), self._sums(weight)
        own = (mass > 0) & self.own
        return total.where(own, total.sum()) / mass.where(own, mass.sum())

    def _sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.tasks).index_add(0, self.rows.task, values)

    @cached_property
    def _summary(self) -> tuple[Tensor, Tensor]:
        """Labels, and weights that sum to 1. Of many, the largest and least stay and the others are pooled in order."""
        y, weight = self.rows.y, self.rows.weight / self.rows.weight.sum()
        if len(y) <= 3 * _SUMMARY:
            return y, weight
        (y, order), rank = y.sort(), torch.arange(len(y), device=y.device)
        inner = rank.clamp(_SUMMARY, len(y) - _SUMMARY)
        pool = rank - inner + _SUMMARY + (inner - _SUMMARY) * _SUMMARY // (len(y) - 2 * _SUMMARY)
        mass, total = (y.new_zeros(3 * _SUMMARY).index_add_(0, pool, v) for v in (weight[order], weight[order] * y))
        return total / mass, mass

    def _common(self, warp: Warp) -> tuple[Tensor, Tensor]:
        """Labels that are all equal say nothing of their spread, which is then taken to be their size."""
        labels, weight = self._summary
        y = warp.bend(labels, self.rows.task[:1])
        centre, size = y @ weight, y.abs().max()
        scale = ((y - centre).square() @ weight).sqrt()
        return centre, scale if scale > _ROUNDING * size else size + (size == 0)

    def _own(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Log scales are shrunk towards their mean by empirical Bayes."""
        centre, usable, log, error = self._spreads(y)
        middle, between = _middle_and_variance(log, error)
        shrunk = middle + (log - middle) * between / (between + error)
        return centre, (middle.repeat(self.tasks).masked_scatter(usable, shrunk) / 2).exp()

    def _spreads(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each task's mean; whether its labels vary; and for those that do, the log variance and its squared error."""
        centre, count = self._means(y, self.rows.weight), self.rows.counts(self.tasks)
        variance = self._means((y - centre[self.rows.task]).square(), self.rows.weight)
        usable = (count > 1) & (variance > (_ROUNDING * centre).square())
        half = (count[usable] - 1) / 2
        log = (variance[usable] * count[usable] / 2).log() - half.digamma()
        return centre, usable, log, 2 * half.polygamma(1)  # twice the Gaussian's error, for heavier tails

    def charge(self, power: Tensor | None) -> float:
        """The nats that own units must gain, since the tasks' centres and scales were read from the labels."""
        if not self.own:
            return 0.0
        warp = self.warp(power)
        centre, usable, log, error = self._spreads(warp.bend(self.rows.y, self.rows.task))
        count = self.rows.counts(self.tasks)
        seen = count > 0
        places = ((centre - centre[seen].median()).square() * count / warp.scale.square()).log1p()[seen]
        return float(places.sum() + (_middle_and_variance(log, error)[1] / error).log1p().sum()) / 2

    def may_differ(self, power: Tensor | None) -> bool:
        """Whether own units are worth a try: the tasks' spreads differ widely, or their levels dwarf them."""
        warp = self.warp(power)
        _, _, log, error = replace(self, own=True)._spreads(warp.bend(self.rows.y, self.rows.task))
        if len(log) < 2:
            return False
        middle, between = _middle_and_variance(log, error)
        return bool(between > 2 or warp.scale[0] ** 2 > _LEVELS_APART * middle.exp())

    def widening(self, power: Tensor | None) -> Tensor:
        """For each task, the factor on its errors for not knowing its own scale well."""
        if not self.own:
            return self.rows.y.new_ones(self.tasks)
        _, usable, log, error = self._spreads(self.warp(power).bend(self.rows.y, self.rows.task))
        between = _middle_and_variance(log, error)[1]
        variance = between.clamp(max=error.max()).repeat(self.tasks)
        return (variance.masked_scatter(usable, between * error / (between + error)) / 4).exp()

    def doubt(self, warp: Warp) -> Tensor:
        """The latent variance of each task for want of units of its own: it has no label, or one that shows a size."""
        counts = self.rows.counts(self.tasks)
        spread = ((warp.centre - warp.centre[-1]).square() + (warp.scale - warp.scale[-1]).square())[counts > 0].mean()
        size = (warp.centre - warp.centre[counts > 0].median()).square()
        return ((counts == 0) * spread + (counts == 1) * size) / warp.scale.square()


def _middle_and_variance(values: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """Of the true values behind estimates that have those squared errors."""
    weight = 1 / (error + 1)
    middle = weight @ values / weight.sum()
    return middle, (weight @ ((values - middle).square() - error) / weight.sum()).clamp_min(0)
