"""The solver for kernels with finite features: O(n (m + r)²) time, and memory that does not grow with the rows.

With M = F Fᵀ + diag(v) and k = φᵀφ in each term, f_t(x) = s(x, t)ᵀu + b(x, t)ᵀw_t. The m shared features s stack
F[t] ⊗ φ(x), the r own features b stack √v[t]·φ(x), and u and every w_t are standard normal. In the normal equations
w_t meets only u, so each task's r × r block is eliminated and one m × m system remains.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.covariance import BaseKernel, Points
from torchmtl.solvers import memory
from torchmtl.solvers.linalg import add_upper_square, cholesky, cholesky_solve, inverted_factor
from torchmtl.solvers.memory import Cost
from torchmtl.solvers.posterior import LeaveOneOut, Posterior, Problem
from torchmtl.threads import spread

_PIECES = 16  # of the rows, for threads to share

Block = tuple[Tensor, list[tuple[int, slice]]]


class FeatureTerm(NamedTuple):
    """One term's kernel, and M = `factor` `factor`ᵀ + diag(`scale`²), with no scale if it would be all zero."""

    kernel: BaseKernel
    factor: Tensor
    scale: Tensor | None


class FeatureMap:
    """The shared and own features of a problem whose kernels all have finite features."""

    def __init__(self, problem: Problem, splits: list[list[Tensor]] | None = None) -> None:
        if not has_features(problem):
            raise ValueError("The primal solver needs linear kernels and a dense X. Use solver='auto'.")
        self.splits = splits or [list(tasks.split()) for _, tasks in problem.covariance.terms]
        pairs = zip(problem.covariance.terms, self.splits, strict=True)
        self.terms = [FeatureTerm(k, factor, own.sqrt() if own.any() else None) for (k, _), (factor, own) in pairs]
        self.shared, self.own = (part.shape[1] for part in self(problem.points[:1]))

    def __call__(self, points: Points) -> tuple[Tensor, Tensor]:
        """The shared features and the own ones."""
        shared, own = [], []
        for kernel, factor, scale in self.terms:
            features = kernel.features(points.x)
            assert features is not None
            shared.append((factor[points.task, :, None] * features[:, None]).flatten(1))
            own.append(features[:, :0] if scale is None else features * scale[points.task, None])
        return torch.cat(shared, 1), torch.cat(own, 1)

    def numbers(self, tasks: int) -> int:
        """How many numbers the elimination holds at once."""
        return 5 * self.shared**2 + tasks * self.own * (self.shared + 3 * self.own)


def has_features(problem: Problem) -> bool:
    return all(kernel.features(problem.points.x[:1]) is not None for kernel, _ in problem.covariance.terms)


class Elimination(NamedTuple):
    own_factor: Tensor  # L_t, of I + B_tᵀ W B_t; shape (T, r, r)
    coupling: Tensor  # L_t⁻¹ B_tᵀ W [S_t, y_t]; shape (T, r, m + 1)
    factor: Tensor  # of the Schur complement
    right: Tensor  # the right-hand side that goes with it


class PrimalPosterior(Posterior):
    """Exact. The rows may come in any order."""

    name = "primal"

    def __init__(self, problem: Problem, state: dict[str, Any] | None = None) -> None:
        super().__init__(problem)
        self.features = FeatureMap(problem, state["splits"] if state else None)  # eigenvectors differ by machine
        if state is None:
            own_factor, coupling, factor, right = self._elimination
            self.shared = cholesky_solve(factor, right)
            rest = coupling @ torch.cat([-self.shared, right.new_ones(1)])
            self.own = torch.linalg.solve_triangular(own_factor.mT, rest[..., None], upper=True)[..., 0]
        else:
            self.shared, self.own, self.jitter = state["shared"], state["own"], state["jitter"]

    @staticmethod
    def cost(problem: Problem) -> Cost | None:
        if not has_features(problem):
            return None
        features, tasks = FeatureMap(problem), problem.covariance.num_tasks
        m, r = features.shared, features.own
        operations = len(problem) * ((m + r) ** 2 + r**2) + tasks * r * (m**2 + m * r + r**2 / 3) + m**3 / 3
        return Cost(operations, features.numbers(tasks))

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _elimination(self) -> Elimination:
        gram, coupling, own = self._normal_equations()
        unit = torch.diag(own.new_ones(own.shape[-1]))
        own_factor, own_jitter = cholesky(lambda: own + unit)
        step = max(1, 2**20 // max(1, coupling[0].numel()))
        for factors, part in zip(own_factor.split(step), coupling.split(step), strict=True):
            part.copy_(torch.linalg.solve_triangular(factors, part, upper=False))
            add_upper_square(gram, part.flatten(0, 1), -1)
        gram.diagonal().add_(1)
        factor, jitter = cholesky(gram[:-1, :-1].clone)
        self.jitter = max(jitter, own_jitter)
        return Elimination(own_factor, coupling, factor, gram[:-1, -1])

    def _normal_equations(self) -> tuple[Tensor, Tensor, Tensor]:
        """For Z = [S, y]: the upper triangle of ZᵀWZ, and each task's BᵀWZ and BᵀWB."""
        problem, m, r = self.problem, self.features.shared, self.features.own
        y, tasks = problem.y, problem.covariance.num_tasks
        what = f"The primal solver, with {m:,} shared features and {r:,} for each of {tasks:,} tasks,"
        memory.require(self.features.numbers(tasks), y, what, "Use solver='auto', or fewer features.")
        gram, coupling, own = y.new_zeros(m + 1, m + 1), y.new_zeros(tasks, r, m + 1), y.new_zeros(tasks, r, r)
        blocks = list(self._blocks(problem.points))
        count = min(_PIECES, -(-len(blocks) // 8))
        pieces = [blocks[len(blocks) * at // count : len(blocks) * (at + 1) // count] for at in range(count)]
        for tasks_here, *sums in spread(partial(self._sums, problem), pieces, y):
            for total, part in zip((gram, coupling[tasks_here], own[tasks_here]), sums, strict=True):
                total += part
        return gram, coupling, own

    def _sums(self, problem: Problem, blocks: list[Block]) -> tuple[slice, Tensor, Tensor, Tensor]:
        """The range of tasks in some consecutive blocks, and their share of the normal equations."""
        y, m, r = problem.y, self.features.shared + 1, self.features.own
        first, stop = blocks[0][1][0][0], blocks[-1][1][-1][0] + 1
        gram, coupling, own = y.new_zeros(m, m), y.new_zeros(stop - first, r, m), y.new_zeros(stop - first, r, r)
        for index, runs in blocks:
            weight = problem.noise[index].rsqrt()
            s, b = self.features(problem.points[index])
            z, b = torch.cat([s, y[index, None]], 1).mul_(weight[:, None]), b * weight[:, None]
            add_upper_square(gram, z, 1)
            for task, rows in runs if r else ():
                coupling[task - first].addmm_(b[rows].T, z[rows])
                own[task - first].addmm_(b[rows].T, b[rows])
        return slice(first, stop), gram, coupling, own

    def _blocks(self, points: Points) -> Iterator[Block]:
        """Positions of the points in blocks sorted by task, each with the slice that every task takes in it."""
        ordered, order = points.task.sort(stable=True)
        on_host = ordered.cpu()
        for rows in points.blocks(self._width):
            tasks, counts = on_host[rows].unique_consecutive(return_counts=True)
            runs = zip(tasks.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True)
            yield order[rows], [(task, slice(stop - count, stop)) for task, count, stop in runs]

    @property
    def _width(self) -> int:
        return min(1024, max(64, self.features.shared + self.features.own))  # products want a few hundred rows

    def mean(self, points: Points) -> Tensor:
        def evaluate(rows: slice) -> Tensor:
            shared, own = self.features(points[rows])
            return shared @ self.shared + (own * self.own[points.task[rows]]).sum(1)

        return torch.cat(list(spread(evaluate, points.blocks(self._width), self.shared)))

    @cached_property
    def fitted(self) -> Tensor:
        """The mean at the problem's rows."""
        return self.mean(self.problem.points)

    def _errors(self, points: Points) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Positions of the points, and features of the error there: some that all tasks share, and each task's own."""
        own_factor, coupling, factor, _ = self._elimination
        root = inverted_factor(factor)
        for index, runs in self._blocks(points):
            s, b = self.features(points[index])
            halves = [torch.linalg.solve_triangular(own_factor[t], b[rows].T, upper=False).T for t, rows in runs]
            s = s - torch.cat([half @ coupling[t, :, :-1] for half, (t, _) in zip(halves, runs, strict=True)])
            yield index, s @ root.T, torch.cat(halves)

    def variance(self, points: Points) -> Tensor:
        result = self.shared.new_empty(len(points))
        for index, shared, own in self._errors(points):
            result[index] = shared.square().sum(1) + own.square().sum(1)
        return result

    def joint(self, points: Points, who: Tensor) -> Tensor:
        index, shared, own = map(torch.cat, zip(*self._errors(points), strict=True))
        shared, own = shared[index.argsort()], own[index.argsort()]
        return shared @ shared.T + own @ own.T * ((who[:, None] == who) & (points.task[:, None] == points.task))

    def leave_one_out(self) -> LeaveOneOut:
        noise = self.problem.noise
        kept = (1 - self.variance(self.problem.points) / noise).clamp_min(torch.finfo(noise.dtype).eps)
        return LeaveOneOut((self.problem.y - self.fitted) / kept, noise / kept)

    def log_evidence(self) -> Tensor:
        noise, (own_factor, _, factor, _) = self.problem.noise, self._elimination
        misfit = ((self.problem.y - self.fitted).square() / noise + (2 * math.pi * noise).log()).sum()
        penalty = self.shared.square().sum() + self.own.square().sum()
        return -(misfit + penalty) / 2 - factor.diagonal().log().sum() - own_factor.diagonal(0, 1, 2).log().sum()

    def state(self) -> dict[str, Any]:
        return {"splits": self.features.splits, "shared": self.shared, "own": self.own, "jitter": self.jitter}
