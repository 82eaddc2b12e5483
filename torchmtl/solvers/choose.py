"""The one function that picks a solver."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from torchmtl.kernels.inputs import Inputs, SparseRows
from torchmtl.solvers import memory
from torchmtl.solvers.basis import LANDMARKS
from torchmtl.solvers.blocks import BlocksPosterior
from torchmtl.solvers.cells import CellsPosterior
from torchmtl.solvers.conjugate import ConjugatePosterior
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.kronecker import KroneckerPosterior
from torchmtl.solvers.memory import Cost
from torchmtl.solvers.merge import Groups, MergedPosterior, equal_rows
from torchmtl.solvers.posterior import Posterior, Problem
from torchmtl.solvers.primal import PrimalPosterior
from torchmtl.solvers.team import ALONE, Team
from torchmtl.solvers.trend import Pilot

SMALL = 400  # rows; up to here, looking for structure costs about as much as the dense solve
EXACT_ROWS = 3000  # a problem that may be approximated is, once it costs more than a dense solve of this size
ALWAYS_EXACT = 0.5  # of those rows. Above this share it is too, if the trend alone would miss no more than
_LITTLE_MISSED = 0.1  # this; see `trend.AtRows.missed`
EXACT_SPARSE_ROWS = 16_000  # text has little low-rank or local structure
_TEXT_TERMS = 8  # in a row; sparse rows with fewer are taken for categories
EXACT = (DensePosterior, BlocksPosterior, PrimalPosterior, KroneckerPosterior, ConjugatePosterior)
SOLVERS: dict[str, type[Posterior]] = {solver.name: solver for solver in (*EXACT, CellsPosterior)}

Cells: TypeAlias = Callable[..., CellsPosterior]  # called as that class is


def check_solver(solver: str) -> str:
    if solver != "auto" and solver not in SOLVERS:
        raise ValueError(f"Unknown solver {solver!r}. Choose from auto, {', '.join(SOLVERS)}.")
    return solver


def exact_rows(x: Inputs) -> int:
    return EXACT_SPARSE_ROWS if isinstance(x, SparseRows) and x.sparse.nnz > _TEXT_TERMS * len(x) else EXACT_ROWS


def has_many_levels(x: Inputs) -> bool:
    """Whether it has categories, not text, with too many levels for the trend's landmarks to give each a curve."""
    return isinstance(x, SparseRows) and x.sparse.shape[1] > LANDMARKS // 2 and exact_rows(x) == EXACT_ROWS


def costs(problem: Problem, *, mean_only: bool = False) -> dict[str, Cost]:
    """The forecast for each exact solver that applies to a problem without repeated rows, sorted by task.

    Args:
        problem: The problem.
        mean_only: Whether the mean is all that is sure to be needed. Conjugate gradients save nothing otherwise.
    """
    solvers = (solver for solver in EXACT if mean_only or solver is not ConjugatePosterior)
    return {solver.name: cost for solver in solvers if (cost := solver.cost(problem))}


def choose(problem: Problem, *, mean_only: bool = False, approximate: bool = False) -> str:
    """The fastest of `costs` that fits in memory.

    Cells, if it may `approximate` and no exact solver is small enough and worth its time. Otherwise, if none fits,
    the smallest, which will refuse with its size.
    """
    if len(problem) <= SMALL:
        return DensePosterior.name
    found = costs(problem, mean_only=mean_only)
    fitting = [name for name, cost in found.items() if memory.fits(cost.numbers, problem.y)]
    least, rows = min((found[name].operations for name in fitting), default=math.inf), exact_rows(problem.points.x)
    if approximate and least > Cost.dense(round(ALWAYS_EXACT * rows)).operations:
        dear = least > Cost.dense(rows).operations
        if dear or Pilot(problem).left.missed < _LITTLE_MISSED:
            return CellsPosterior.name
    if not fitting:
        return min(found, key=lambda name: found[name].numbers)
    return min(fitting, key=lambda name: found[name].operations)


def solve(
    problem: Problem,
    solver: str = "auto",
    *,
    mean_only: bool = False,
    groups: Groups | None = None,
    team: Team = ALONE,
    cells: Cells | None = None,
) -> MergedPosterior:
    """Merge repeated rows, and solve with the named solver or the one that `choose` picks.

    `groups` are the problem's `equal_rows`, if they are at hand. A `team` shares the cells; any other solver is run
    whole by each process. `cells` replaces the cells solver, and allows "auto" to choose it.
    """
    check_solver(solver)

    def run(merged: Problem) -> Posterior:
        name = (
            team.from_first(lambda: choose(merged, mean_only=mean_only, approximate=bool(cells)))
            if solver == "auto"
            else solver
        )
        return (cells or CellsPosterior)(merged, team=team) if name == CellsPosterior.name else SOLVERS[name](merged)

    return MergedPosterior(problem, groups or equal_rows(problem.points.x, problem.points.task), run)


def extend(earlier: MergedPosterior, problem: Problem, groups: Groups) -> MergedPosterior | None:
    """A dense solution that builds on an `earlier` one. None unless `problem` is that one's, then rows new to it."""
    inner, old, size = earlier.inner, earlier.problem, len(earlier.problem)
    if type(inner) is not DensePosterior or len(problem) <= size:
        return None
    same, added = problem[:size], equal_rows(problem.points.x[size:], problem.points.task[size:])
    before, now = (torch.stack([one.y, one.noise, one.covariance.diagonal(one.points)]) for one in (old, same))
    if len(inner.problem) + len(added.first) != len(groups.first) or not torch.allclose(before, now, 1e-13, 0):
        return None
    of_row, first = earlier.groups
    joined = Groups(torch.cat([of_row, added.of_row + len(first)]), torch.cat([first, added.first + size]))
    return MergedPosterior(problem, joined, inner.extended)


def solution_state(posterior: MergedPosterior) -> dict[str, Any]:
    """What `restore` needs, beside the problem."""
    return {"solver": posterior.name, "groups": list(posterior.groups), "state": posterior.state()}


def restore(problem: Problem, saved: dict[str, Any], cells: Cells | None = None) -> MergedPosterior:
    solver = cells if cells and saved["solver"] == CellsPosterior.name else SOLVERS[saved["solver"]]
    return MergedPosterior(problem, Groups(*saved["groups"]), lambda merged: solver(merged, saved["state"]))
