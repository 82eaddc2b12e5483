"""The solver for tasks that share nothing: one dense solve per task, O(Σ n_t³) time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.solvers import memory
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.memory import Cost
from torchmtl.solvers.posterior import LeaveOneOut, Posterior, Problem

_PACK = 200  # rows; a smaller block costs more in calls than in arithmetic


def task_blocks(task: Tensor) -> list[slice]:
    """Cut rows that are sorted by task into blocks of whole tasks: one large task, or several small ones."""
    blocks, start, stop = [], 0, 0
    for count in task.unique_consecutive(return_counts=True)[1].tolist():
        if stop > start and stop + count - start > _PACK:
            blocks.append(slice(start, stop))
            start = stop
        stop += count
    return [*blocks, slice(start, stop)]


def block_sizes(task: Tensor) -> list[int]:
    return [rows.stop - rows.start for rows in task_blocks(task)]


class BlocksPosterior(Posterior):
    """Exact, for rows sorted by task. Factors are kept if all fit in memory, and else made again when needed."""

    name = "blocks"

    def __init__(self, problem: Problem, state: dict[str, Any] | None = None) -> None:
        super().__init__(problem)
        if not _independent(problem):
            raise ValueError("The blocks solver needs independent tasks, a diagonal task matrix. Use solver='auto'.")
        self.blocks = task_blocks(problem.points.task)
        self.keep = memory.fits(2 * sum(size**2 for size in block_sizes(problem.points.task)), problem.y)
        self.parts: list[DensePosterior] = []
        for position, rows in enumerate(self.blocks):
            part = DensePosterior(problem[rows], state and state["parts"][position])
            self.parts.append(part if self.keep else _without_factor(part))
        self.jitter = max(part.jitter for part in self.parts)

    @staticmethod
    def cost(problem: Problem) -> Cost | None:
        sizes = block_sizes(problem.points.task)
        if len(sizes) < 2 or not _independent(problem):
            return None
        return Cost(sum(Cost.dense(size).operations for size in sizes), max(sizes) ** 2)

    def _each(self) -> Iterator[DensePosterior]:
        return iter(self.parts) if self.keep else map(_without_factor, self.parts)

    def _route(self, points: Points, method: Callable[[DensePosterior, Points], Tensor]) -> Tensor:
        """Ask each point's block. A task without rows is independent of every block, so any gives its prior."""
        first_tasks = self.problem.points.task[[rows.start for rows in self.blocks]]
        block = torch.bucketize(points.task.contiguous(), first_tasks[1:], right=True)
        order = block.argsort(stable=True)
        shares = order.split(block.bincount(minlength=len(self.blocks)).tolist())
        values = [method(part, points[rows]) for part, rows in zip(self._each(), shares, strict=True) if len(rows)]
        return torch.cat(values)[order.argsort()]

    def mean(self, points: Points) -> Tensor:
        return self._route(points, DensePosterior.mean)

    def variance(self, points: Points) -> Tensor:
        return self._route(points, DensePosterior.variance)

    def joint(self, points: Points, who: Tensor) -> Tensor:
        return DensePosterior(self.problem).joint(points, who)

    def leave_one_out(self) -> LeaveOneOut:
        return LeaveOneOut(*map(torch.cat, zip(*(part.leave_one_out() for part in self._each()), strict=True)))

    def log_evidence(self) -> Tensor:
        return torch.stack([part.log_evidence() for part in self._each()]).sum()

    def state(self) -> dict[str, Any]:
        return {"parts": [part.state() for part in self.parts]}


def _without_factor(part: DensePosterior) -> DensePosterior:
    return DensePosterior(part.problem, part.state())


def _independent(problem: Problem) -> bool:
    matrices = [tasks.matrix for _, tasks in problem.covariance.terms if not tasks.is_blocks]
    return all(m is not None and m.count_nonzero() == m.diagonal().count_nonzero() for m in matrices)
