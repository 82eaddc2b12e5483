"""The one function that picks a solver."""

from __future__ import annotations

from typing import Any

from torchmtl.solvers import memory
from torchmtl.solvers.blocks import BlocksPosterior
from torchmtl.solvers.conjugate import ConjugatePosterior
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.kronecker import KroneckerPosterior
from torchmtl.solvers.memory import Cost
from torchmtl.solvers.merge import Groups, MergedPosterior, equal_rows
from torchmtl.solvers.posterior import Posterior, Problem
from torchmtl.solvers.primal import PrimalPosterior

SMALL = 400  # rows; up to here, looking for structure costs about as much as the dense solve
EXACT = (DensePosterior, BlocksPosterior, PrimalPosterior, KroneckerPosterior, ConjugatePosterior)
SOLVERS: dict[str, type[Posterior]] = {solver.name: solver for solver in EXACT}


def check_solver(solver: str) -> str:
    if solver != "auto" and solver not in SOLVERS:
        raise ValueError(f"Unknown solver {solver!r}. Choose from auto, {', '.join(SOLVERS)}.")
    return solver


def costs(problem: Problem, *, mean_only: bool = False) -> dict[str, Cost]:
    """The forecast for each exact solver that applies to a problem without repeated rows, sorted by task.

    Args:
        problem: The problem.
        mean_only: Whether the mean is all that is sure to be needed. Conjugate gradients save nothing otherwise.
    """
    solvers = (solver for solver in EXACT if mean_only or solver is not ConjugatePosterior)
    return {solver.name: cost for solver in solvers if (cost := solver.cost(problem))}


def choose(problem: Problem, *, mean_only: bool = False) -> str:
    """The fastest of `costs` that fits in memory. If none does, the smallest, which will refuse with its size."""
    if len(problem) <= SMALL:
        return DensePosterior.name
    found = costs(problem, mean_only=mean_only)
    fitting = [name for name, cost in found.items() if memory.fits(cost.numbers, problem.y)]
    if not fitting:
        return min(found, key=lambda name: found[name].numbers)
    return min(fitting, key=lambda name: found[name].operations)


def solve(problem: Problem, solver: str = "auto", *, mean_only: bool = False) -> MergedPosterior:
    """Merge repeated rows, and solve with the named solver or the one that `choose` picks."""
    check_solver(solver)

    def run(merged: Problem) -> Posterior:
        return SOLVERS[choose(merged, mean_only=mean_only) if solver == "auto" else solver](merged)

    return MergedPosterior(problem, equal_rows(problem.points.x, problem.points.task), run)


def solution_state(posterior: MergedPosterior) -> dict[str, Any]:
    """What `restore` needs, beside the problem."""
    return {"solver": posterior.name, "groups": list(posterior.groups), "state": posterior.state()}


def restore(problem: Problem, saved: dict[str, Any]) -> MergedPosterior:
    return MergedPosterior(
        problem, Groups(*saved["groups"]), lambda merged: SOLVERS[saved["solver"]](merged, saved["state"])
    )
