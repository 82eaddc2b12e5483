"""Which hyperparameters the default model has for some data, and what is believed about them beforehand.

An effect common to all features, or to all tasks, is loosely held. Individual effects around it are held tightly
enough that a task or feature with little data keeps the common value.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchmtl.gp.model import BY_TASK, Layout, Values
from torchmtl.gp.prior import Effect, Prior

RELEVANCE_COLUMNS = 1000  # with more dense columns, all share one length-scale and one slope
SEPARATE_COLUMNS = 100  # with more, a column's relevance is the same for every part of the kernel
_DOUBTED = 3.0  # taken off the log variance of what extrapolates wildly: a skewed column's line, an RBF kernel in time


@dataclass(frozen=True)
class Form:
    """The structure of the model.

    Attributes:
        parts: "shared", "own", or both.
        power: The prior mean of the warp's power; None if it is not tuned.
        members: The tasks with enough labels to have effects of their own.
        rank: The number of loadings per task; 0 if a user's relation replaces them.
        scales, slopes: The prior means of these fields of `BlendKernel`, as logarithms; None for a user's kernel.
        pace: The log of the number of distinct times in a standard deviation of the time.
        loaded: The tasks whose first loading is tuned. For the others it is 1: what is shared is shared in full.
        local: Whether the model is of another's residuals, and so has its noise up to a factor.
        heights: See `Units.heights`. The log of a task's noise has a slope in them, "noise.height". It may only
            fall: a rise comes of tasks whose labels are all zero, and would blow up the means of the highest.
        sharp: A part, a column, and the log scale that the column is expected to have in that part alone.
    """

    parts: tuple[str, ...]
    power: Tensor | None
    members: Tensor
    rank: int
    scales: Tensor | None
    slopes: Tensor | None
    layout: Layout
    pace: Tensor
    loaded: Tensor
    local: bool
    heights: Tensor | None
    sharp: tuple[str, int, Tensor] | None = None

    def membership(self, tasks: Tensor) -> Tensor:
        """One-hot, shape (tasks, members)."""
        return (tasks[:, None] == self.members).to(self.pace)

    def prior(self, tasks: Tensor) -> Prior:
        """The prior for the given tasks. Its coefficients are the same whichever they are."""
        members, zeros = self.membership(tasks), self.pace.new_zeros(len(tasks))
        prior = Prior({f"{part}.gain": zeros for part in self.parts})
        prior.means |= {"noise": zeros + math.log(0.2), "level": zeros[:1] + math.log(0.2)}
        prior.common(3.0, "noise")
        prior.common(3.0, "level")
        if self.heights is not None:
            prior.means["noise.height"] = zeros[:1]
            designs = {"noise": self.heights[tasks, None], "noise.height": zeros[:1, None] + 1}
            prior.effects.append(Effect(designs, 0.5, negative=True))
        if self.scales is None or self.slopes is None:
            for part in self.parts:
                prior.common(1.5, f"{part}.gain")
        else:
            self._add_blends(prior, self.scales, self.slopes)
        if "shared" in self.parts:
            prior.means["mean"] = zeros[:1]
        if self.power is not None:
            prior.means["power"] = self.power
            prior.common(0.6, "power")
        if self.scales is not None and not self.local and self.layout.smooth <= SEPARATE_COLUMNS:
            for name, count, spread in (("gaps", len(self.layout.flags), 4.0), ("slopes", self.layout.smooth, 0.2)):
                prior.means[f"noise.{name}"] = zeros.new_zeros(count)
                prior.each(spread, {f"noise.{name}": torch.diag(zeros.new_ones(count))})
        prior.each(0.3, {"own.gain": members})
        prior.each(0.4, {"noise": members})
        for rank in range(self.rank):  # last, so that a higher rank only appends coefficients
            prior.means[f"loading.{rank}"] = zeros + (rank == 0)
            design = members if rank else (tasks[:, None] == self.loaded).to(zeros)
            prior.each(1.0 if self.rank > 1 else 0.2, {f"loading.{rank}": design})
        return prior

    def values(self, coefficients: Tensor, tasks: int) -> Values:
        """The hyperparameters for so many tasks. The prior of them all would be too large to form."""
        form = self if self.heights is None else replace(self, heights=self.heights.new_zeros(tasks))
        values = form.prior(torch.cat([self.members, self.members.new_tensor([-1])])).values(coefficients)
        place = torch.arange(len(self.members), device=self.members.device)
        place = place.new_full((tasks,), len(place)).index_put_((self.members,), place)
        values |= {name: values[name][place] for name in BY_TASK if name in values}
        return (
            values
            if self.heights is None
            else values | {"noise": values["noise"] + values["noise.height"] * self.heights}
        )

    def _add_columns(self, prior: Prior, part: str) -> None:
        """The kernels on the time, its seasons and the groups. The shared drift is the linear kernel's."""
        own = part == "own"
        terms: dict[str, tuple[float, float]] = {}  # by name, a mean and a spread
        if self.layout.time is not None:
            terms |= {"walk": (-4.0, 2.0), "drift": (-6.0, 2.0) if own else (-10.0, 0.0), "pivot": (0.0, 2.0 * own)}
            terms |= {"persistence": (-3.5, 2.0), "rate": (float(self.pace) / 2, 1.5)}
        if self.layout.seasons:
            terms |= {"season": (-3.5, 2.0), "detail": (-1.0, 1.0)}
        if self.layout.group is not None:
            terms["group"] = (-3.0, 2.0)
        for name, (mean, spread) in terms.items():
            prior.means[f"{part}.{name}"] = self.pace.new_full((1,), mean)
            if spread:
                prior.common(spread, f"{part}.{name}")

    def _add_blends(self, prior: Prior, scales: Tensor, slopes: Tensor) -> None:
        at = torch.arange(len(slopes), device=slopes.device)
        uncompressed = (at >= self.layout.smooth) & (at < self.layout.linear)
        for part, variance in zip(self.parts, (0.3, 0.05), strict=False):
            size = scales.new_full((1,), math.log(variance))
            means = {"scales": scales, "slopes": slopes + size - 1 - _DOUBTED * uncompressed, "rough": size}
            means["smooth"] = size - _DOUBTED * (self.layout.time is not None)
            means["ratio"] = torch.full_like(size, math.log(1 / 3))  # gives both stationary parts one length-scale
            prior.means |= {f"{part}.{name}": mean for name, mean in means.items()}
            amplitudes = [f"{part}.{name}" for name in ("rough", "smooth", "slopes")]
            prior.common(1.5, *amplitudes)
            for name in amplitudes:
                prior.common(2.0, name)
            prior.common(1.0, f"{part}.ratio")
            prior.common(0.5, f"{part}.scales")
            self._add_columns(prior, part)
        if self.sharp:
            part, column, scale = self.sharp
            chosen = torch.arange(len(scales), device=scales.device) == column
            prior.means[f"{part}.scales"] = torch.where(chosen, scale, scales - 1)
            prior.common(1.0, f"{part}.scales", design=chosen.to(scales))
        every_scale, every_slope = ([f"{part}.{name}" for part in self.parts] for name in ("scales", "slopes"))
        prior.common(1.0, *every_scale)
        if 0 < self.layout.linear < len(slopes):  # dense columns beside a sparse block
            for names, like in ((every_scale, scales), (every_slope, slopes)):
                prior.common(1.5, *names, design=torch.cat([torch.zeros_like(like[1:]), like.new_ones(1)]))
        if not 1 < self.layout.linear <= RELEVANCE_COLUMNS:
            return
        stationary, linear = (v.new_zeros(len(v), self.layout.linear).fill_diagonal_(1) for v in (scales, slopes))
        stationary[self.layout.smooth :] = 0
        prior.each(
            0.6, dict.fromkeys(every_scale, stationary) | dict.fromkeys(every_slope, 2 * linear), by_feature=True
        )
        if self.layout.linear <= SEPARATE_COLUMNS:
            prior.each(2.0, dict.fromkeys(every_slope, linear), by_feature=True)
            if len(self.parts) > 1:
                prior.each(0.4, {"own.scales": stationary, "own.slopes": 2 * linear}, by_feature=True)
