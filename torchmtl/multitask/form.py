"""Which hyperparameters the default model has for some data, and what is believed about them beforehand.

An effect common to all features, or to all tasks, is loosely held. Individual effects around it are held tightly
enough that a task or feature with little data keeps the common value.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmtl.multitask.prior import Prior

RELEVANCE_COLUMNS = 1000  # with more dense columns, all share one length-scale and one slope
SEPARATE_COLUMNS = 100  # with more, a column's relevance is the same for every part of the kernel


@dataclass(frozen=True)
class Form:
    """The structure of the model.

    Attributes:
        parts: "shared", "own", or both.
        log_scale: Of each task's labels, centred. Each part learns whether it really grows with that scale.
        members: The tasks with enough labels to have effects of their own.
        rank: The number of loadings per task; 0 if a user's relation replaces them.
        scales, slopes: The prior means of these fields of `BlendKernel`, as logarithms; None for a user's kernel.
        smooth, columns: How many dense columns have a length-scale, and how many there are.
        sharp: A part, a column, and the log scale that the column is expected to have in that part alone.
    """

    parts: tuple[str, ...]
    log_scale: Tensor
    members: Tensor
    rank: int
    scales: Tensor | None
    slopes: Tensor | None
    smooth: int
    columns: int
    sharp: tuple[str, int, Tensor] | None = None

    def membership(self, tasks: Tensor) -> Tensor:
        """One-hot, shape (tasks, members)."""
        return (tasks[:, None] == self.members).to(self.log_scale)

    def prior(self, tasks: Tensor) -> Prior:
        """The prior for the given tasks. Its coefficients are the same whichever they are."""
        log_scale, members = self.log_scale[tasks], self.membership(tasks)
        zeros = torch.zeros_like(log_scale)
        prior = Prior({f"{part}.gain": zeros for part in self.parts})
        prior.means |= {"noise": zeros + math.log(0.2), "level": zeros[:1] + math.log(0.2)}
        prior.common(3.0, "noise")
        prior.common(3.0, "level")
        if self.scales is None or self.slopes is None:
            for part in self.parts:
                prior.common(1.5, f"{part}.gain")
        else:
            self._add_blends(prior, self.scales, self.slopes)
        if self.log_scale.any():
            prior.common(1.0, "noise", design=log_scale)
            for part in self.parts:
                prior.common(0.5, f"{part}.gain", design=log_scale)
        prior.each(0.3, {"own.gain": members})
        prior.each(0.4, {"noise": members})
        for rank in range(self.rank):  # last, so that a higher rank only appends coefficients
            prior.means[f"loading.{rank}"] = zeros + (rank == 0)
            prior.each(1.0 if rank else 0.2, {f"loading.{rank}": members})
        return prior

    def _add_blends(self, prior: Prior, scales: Tensor, slopes: Tensor) -> None:
        for part, variance in zip(self.parts, (0.3, 0.05), strict=False):
            size = scales.new_full((1,), math.log(variance))
            means = {"scales": scales, "slopes": slopes + size - 1, "rough": size, "smooth": size}
            means["ratio"] = torch.full_like(size, math.log(1 / 3))  # gives both stationary parts one length-scale
            prior.means |= {f"{part}.{name}": mean for name, mean in means.items()}
            amplitudes = [f"{part}.{name}" for name in ("rough", "smooth", "slopes")]
            prior.common(1.5, *amplitudes)
            for name in amplitudes:
                prior.common(2.0, name)
            prior.common(1.0, f"{part}.ratio")
            prior.common(0.5, f"{part}.scales")
        if self.sharp:
            part, column, scale = self.sharp
            chosen = torch.arange(len(scales), device=scales.device) == column
            prior.means[f"{part}.scales"] = torch.where(chosen, scale, scales - 1)
            prior.common(1.0, f"{part}.scales", design=chosen.to(scales))
        every_scale, every_slope = ([f"{part}.{name}" for part in self.parts] for name in ("scales", "slopes"))
        prior.common(1.0, *every_scale)
        if 0 < self.columns < len(slopes):  # dense columns beside a sparse block
            for names, like in ((every_scale, scales), (every_slope, slopes)):
                prior.common(1.5, *names, design=torch.cat([torch.zeros_like(like[1:]), like.new_ones(1)]))
        if not 1 < self.columns <= RELEVANCE_COLUMNS:
            return
        stationary, linear = (v.new_zeros(len(v), self.columns).fill_diagonal_(1) for v in (scales, slopes))
        stationary[self.smooth :] = 0
        prior.each(
            0.6, dict.fromkeys(every_scale, stationary) | dict.fromkeys(every_slope, 2 * linear), by_feature=True
        )
        if self.columns <= SEPARATE_COLUMNS:
            prior.each(2.0, dict.fromkeys(every_slope, linear), by_feature=True)
            if len(self.parts) > 1:
                prior.each(0.4, {"own.scales": stationary, "own.slopes": 2 * linear}, by_feature=True)
