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
from torchmtl.solvers.merge import Groups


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

    @classmethod
    def joined(cls, blocks: list[Block]) -> Block:
        """Their points in order. It is sorted by task only within each."""
        rows = sum((block.rows for block in blocks[1:]), blocks[0].rows)
        of_row, first, points, start = [], [], 0, 0
        for block in blocks:
            of_row.append(block.rows.twins.of_row + points)
            first.append(block.rows.twins.first + start)
            points, start = points + len(block), start + len(block.rows)
        rows = rows.with_twins(Groups(torch.cat(of_row), torch.cat(first)))
        return cls(rows, Points(rows.x[rows.twins.first], torch.cat([block.points.task for block in blocks])))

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
