"""The one function that picks a solver."""

from __future__ import annotations

from typing import Any

from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.merge import Groups, MergedPosterior, equal_rows
from torchmtl.solvers.posterior import Posterior, Problem
from torchmtl.solvers.primal import PrimalPosterior

SOLVERS: dict[str, type[Posterior]] = {solver.name: solver for solver in (DensePosterior, PrimalPosterior)}


def check_solver(solver: str) -> str:
    if solver != "auto" and solver not in SOLVERS:
        raise ValueError(f"Unknown solver {solver!r}. Choose from auto, {', '.join(SOLVERS)}.")
    return solver


def choose(problem: Problem) -> str:
    """The name of the fastest exact solver for a problem without repeated rows, sorted by task."""
    return "dense"


def solve(problem: Problem, solver: str = "auto") -> MergedPosterior:
    """Merge repeated rows, and solve with the named solver or the one that `choose` picks."""
    check_solver(solver)
    groups = equal_rows(problem.points.x, problem.points.task)
    return MergedPosterior(
        problem, groups, lambda merged: SOLVERS[choose(merged) if solver == "auto" else solver](merged)
    )


def solution_state(posterior: MergedPosterior) -> dict[str, Any]:
    """What `restore` needs, beside the problem."""
    return {"solver": posterior.name, "groups": list(posterior.groups), "state": posterior.state()}


def restore(problem: Problem, saved: dict[str, Any]) -> MergedPosterior:
    return MergedPosterior(
        problem, Groups(*saved["groups"]), lambda merged: SOLVERS[saved["solver"]](merged, saved["state"])
    )
