"""Training rows, and the merged blocks of them on which the likelihood is tuned."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import SparseRows
from torchmtl.solvers.merge import Groups, equal_rows


@dataclass(frozen=True)
class Sample:
    """Labelled rows with scaled features.

    Attributes:
        points, y: The rows, with labels in the user's units.
        weight: In units of a typical observation.
        groups: Rows with the same input and task.
        repeats: For each group, its independent labels beyond the first. Copies of one row count as weight instead,
            since they would otherwise be evidence of no noise at all.
        num_tasks: Includes the unseen task.
    """

    points: Points
    y: Tensor
    weight: Tensor
    groups: Groups
    repeats: Tensor
    num_tasks: int

    @classmethod
    def of(cls, points: Points, y: Tensor, weight: Tensor, num_tasks: int) -> Sample:
        groups = equal_rows(points.x, points.task)
        mass = groups.sum(weight)
        differ = groups.sum((y != y[groups.first][groups.of_row]).to(y)) > 0
        counts = mass if (weight == weight.round()).all() else groups.sum(torch.ones_like(y))
        repeats = (counts - 1) * differ
        return cls(points, y, weight / (mass / (repeats + 1)).median(), groups, repeats, num_tasks)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: Tensor) -> Sample:
        """Some of the rows, with their weights in the same units."""
        weight = self.weight[index]
        return replace(Sample.of(self.points[index], self.y[index], weight, self.num_tasks), weight=weight)

    def counts(self) -> Tensor:
        """The number of independent labels in each task."""
        return self.y.new_zeros(self.num_tasks).index_add(0, self.points.task[self.groups.first], self.repeats + 1)

    def merged(self, y: Tensor) -> Block:
        """One row per group, sorted by task, for the labels `y`."""
        weight = self.groups.sum(self.weight)
        mean = self.groups.sum(self.weight * y) / weight
        scatter = self.groups.sum(self.weight * (y - mean[self.groups.of_row]).square())
        return Block(self.points[self.groups.first], mean, weight, scatter, self.repeats)


@dataclass(frozen=True)
class Block:
    """Distinct rows sorted by task: each one's mean label, total weight, and the scatter of its repeated labels."""

    points: Points
    y: Tensor
    weight: Tensor
    scatter: Tensor
    repeats: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: Tensor) -> Block:
        return Block(self.points[index], self.y[index], self.weight[index], self.scatter[index], self.repeats[index])

    @cached_property
    def sparse_inner(self) -> Tensor | None:
        x = self.points.x
        return x.inner(x) if isinstance(x, SparseRows) else None

    @cached_property
    def task_runs(self) -> list[slice]:
        """Slices of rows that hold whole tasks: short ones on the CPU, and one where each call is dear."""
        if not self.y.is_cpu:
            return [slice(0, len(self))]
        ends = self.points.task.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        runs, start = [], 0
        for end in ends:
            if end - start >= 160 or end == len(self):
                runs.append(slice(start, end))
                start = end
        return runs

    def scatter_loss(self, noise: Tensor) -> Tensor:
        """The negative log-likelihood of the labels about their groups' means, given each task's noise."""
        noise = noise[self.points.task]
        return (self.repeats * noise.log() + self.scatter / noise).sum() / 2
