"""Rows as cells of a table of distinct inputs by tasks, so that a kernel is evaluated once per pair of inputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchmtl.kernels.covariance import BaseKernel, Covariance, Points
from torchmtl.kernels.inputs import Inputs, dense_part
from torchmtl.solvers.merge import Groups, equal_rows


class Grid:
    """The table of a set of points, no two of which are equal.

    Attributes:
        inputs: One point for each of the table's rows.
        tasks: The task of each column; tasks without points have none.
        cells: The table's row and column for each point.
    """

    def __init__(self, points: Points) -> None:
        groups = equal_rows(points.x)
        self.inputs = points[groups.first]
        self.tasks, column = points.task.unique(return_inverse=True)
        self.cells = groups.of_row, column
        self.shape = len(self.inputs), len(self.tasks)

    def table(self, values: Tensor) -> Tensor:
        """One value per point as a table, with zero in the empty cells. `table[cells]` undoes it."""
        return values.new_zeros(self.shape).index_put_(self.cells, values)

    def times(self, covariance: Covariance, weights: Tensor, points: Points) -> Tensor:
        """`Covariance.times` for the grid's points."""
        table, every = self.table(weights), torch.arange(covariance.num_tasks, device=weights.device)
        mixed = [(kernel, table @ tasks.cross(self.tasks, every)) for kernel, tasks in covariance.terms]
        return self.per_input(points, partial(self._products, mixed), len(every))

    def _products(self, mixed: list[tuple[BaseKernel, Tensor]], x: Inputs) -> Tensor:
        return torch.stack([kernel.gram(self.inputs.x, x).T @ weights for kernel, weights in mixed]).sum(0)

    def per_input(self, points: Points, every_task: Callable[[Inputs], Tensor], width: int) -> Tensor:
        """Each point's entry of `every_task(x)`, of shape (len(x), `width`), called on blocks of distinct inputs."""
        if dense_part(points.x).requires_grad:  # equal inputs still have their own gradients
            groups = Groups(*[torch.arange(len(points), device=points.task.device)] * 2)
        else:
            groups = equal_rows(points.x)
        distinct, order = points[groups.first], groups.of_row.argsort(stable=True)
        starts = torch.nn.functional.pad(groups.of_row.bincount().cumsum(0), (1, 0)).cpu()
        values = []
        for block in distinct.blocks(max(len(self.inputs), width) // 4):  # triangular solves want wide blocks
            rows = order[int(starts[block.start]) : int(starts[min(block.stop, len(distinct))])]
            values.append(every_task(distinct[block].x)[groups.of_row[rows] - block.start, points.task[rows]])
        return torch.cat(values)[order.argsort()]
