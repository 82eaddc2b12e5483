"""The papers' analysis of a fitted model, as tables. Values are in units of squared error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchmtl.report.text import aligned, number, one_line
from torchmtl.risk.bounds import Bound, problem_bounds
from torchmtl.risk.stability import Stability, measured_stability
from torchmtl.solvers.posterior import Problem


@dataclass(frozen=True, repr=False)
class BoundsTable:
    """Upper bounds on the true risk minus the empirical risk.

    Attributes:
        tasks: The bound of each task that has rows.
        overall: The bound over all rows.
        stability: The bounds on uniform stability that they follow from, by task id.
    """

    tasks: dict[str | int, Bound]
    overall: Bound
    stability: Stability

    @classmethod
    def of(cls, problem: Problem, names: Sequence[Any], scale: Tensor | None = None, **options: Any) -> BoundsTable:
        """Takes the arguments of `problem_bounds`, and the tasks' names."""
        stability, gaps, overall = problem_bounds(problem, scale, **options)
        return cls({names[task]: gap for task, gap in gaps.items()}, overall, stability)

    def __repr__(self) -> str:
        lines = [
            [one_line(name), number(gap.value), number(gap.largest_loss), "vacuous" * gap.vacuous]
            for name, gap in [*self.tasks.items(), ("(all)", self.overall)]
        ]
        table = aligned([["task", "bound on the gap", "largest possible loss", ""], *lines])
        return f"{table}\nA bound above the largest possible loss is vacuous. Use bounds only to rank penalties."


@dataclass(frozen=True, repr=False)
class StabilityTable:
    """The largest change in loss from removing one row of each task: `measured`, and its theoretical `bound`."""

    tasks: list[str | int]
    measured: Stability
    bound: Stability

    @classmethod
    def of(cls, problem: Problem, names: Sequence[Any], scale: Tensor | None = None, **options: Any) -> StabilityTable:
        """Takes the arguments of `problem_bounds`, and the tasks' names."""
        bound = problem_bounds(problem, scale, **options).stability
        pair = (Stability(*(part[: len(names)] for part in s)) for s in (measured_stability(problem, scale), bound))
        return cls(list(names), *pair)

    def __repr__(self) -> str:
        columns = self.measured.own_task, self.bound.own_task, self.measured.any_task, self.bound.any_task
        rows = zip(self.tasks, *(column.tolist() for column in columns), strict=True)
        header = ["row removed from", "change on that task", "bound", "change on any task", "bound"]
        return aligned([header, *([one_line(name), *map(number, values)] for name, *values in rows)])
