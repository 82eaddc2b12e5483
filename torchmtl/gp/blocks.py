"""Rows as the likelihood sees them: twins merged, sorted by task, and warped as the tuning goes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.gp.warp import Warp
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import SparseRows
from torchmtl.rows import Rows

_RUN_ROWS = 160  # fewer cost more in calls than in arithmetic


class Latent(NamedTuple):
    """A block's warped labels: each set of twins' mean and scatter, and the log Jacobian of them all."""

    y: Tensor
    scatter: Tensor
    log_jacobian: Tensor


@dataclass(frozen=True)
class Block:
    """One point for each set of twins among `rows`. The points' task ids may be renumbered; the rows' are not."""

    rows: Rows
    points: Points

    @classmethod
    def of(cls, rows: Rows) -> Block:
        return cls(rows, rows.points[rows.twins.first])

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: Tensor) -> Block:
        """The points at those ascending positions."""
        return Block(self.rows[torch.isin(self.rows.twins.of_row, index).nonzero()[:, 0]], self.points[index])

    @cached_property
    def weight(self) -> Tensor:
        return self.rows.twins.sum(self.rows.weight)

    @property
    def repeats(self) -> Tensor:
        return self.rows.repeats

    def latent(self, warp: Warp) -> Latent:
        rows, twins = self.rows, self.rows.twins
        y = warp(rows.y, rows.task)
        mean = twins.sum(rows.weight * y) / self.weight
        scatter = twins.sum(rows.weight * (y - mean[twins.of_row]).square())
        return Latent(mean, scatter, rows.independence @ warp.log_slope(rows.y, rows.task))

    def side_loss(self, latent: Latent, noise: Tensor) -> Tensor:
        """The negative log-likelihood of the labels given their means on the latent scale, for each point's noise."""
        return (self.repeats * noise.log() + latent.scatter / noise).sum() / 2 - latent.log_jacobian

    @cached_property
    def sparse_inner(self) -> Tensor | None:
        x = self.points.x
        return x.inner(x) if isinstance(x, SparseRows) else None

    @cached_property
    def task_runs(self) -> list[slice]:
        """Slices of rows that hold whole tasks: short ones on the CPU, and one where each call is dear."""
        if not self.weight.is_cpu:
            return [slice(0, len(self))]
        ends = self.points.task.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        runs, start = [], 0
        for end in ends:
            if end - start >= _RUN_ROWS or end == len(self):
                runs.append(slice(start, end))
                start = end
        return runs
