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
from torchmtl.solvers.linalg import cholesky, cholesky_solve
from torchmtl.solvers.memory import Cost
from torchmtl.solvers.posterior import LeaveOneOut, Posterior, Problem
from torchmtl.solvers.team import ALONE, Team

_PANEL = 96  # columns of a symmetric product that are formed at once
_PIECES = 16  # of the rows, for threads and processes to share

Block = tuple[Tensor, list[tuple[int, slice]]]


class FeatureTerm(NamedTuple):
    """One term's features, and M = `factor` `factor`ᵀ + diag(`scale`²), with no scale if it would be all zero.

    A kernel whose features are `basis(x) @ mixing`, such as Nyström's k(x, Z) L⁻ᵀ, may have those two attributes.
    The shared features are then mixed once, in the m × m system, and not in every row, unless it is `delicate`.
    """

    kernel: BaseKernel
    factor: Tensor
    scale: Tensor | None
    mixing: Tensor | None
    width: int  # of the basis

    @property
    def mixes_rows(self) -> bool:
        return getattr(self.kernel, "delicate", False)

    def basis(self, points: Points) -> Tensor:
        return self.kernel.features(points.x) if self.mixing is None else self.kernel.basis(points.x)  # type: ignore


class FeatureMap:
    """The shared and own features of a problem whose kernels all have finite features."""

    def __init__(self, problem: Problem, splits: list[list[Tensor]] | None = None) -> None:
        if not has_features(problem):
            raise ValueError("The primal solver needs linear kernels and a dense X. Use solver='auto'.")
        self.splits = splits or [list(tasks.split()) for _, tasks in problem.covariance.terms]
        self.terms, self.shared, self.own = [], 0, 0
        for (kernel, _), (factor, own) in zip(problem.covariance.terms, self.splits, strict=True):
            mixing = getattr(kernel, "mixing", None)
            width = kernel.features(problem.points.x[:1]).shape[1]  # type: ignore[union-attr]
            basis = width if mixing is None else len(mixing)
            self.terms.append(FeatureTerm(kernel, factor, own.sqrt() if own.any() else None, mixing, basis))
            self.shared += basis * factor.shape[1]
            self.own += width if own.any() else 0

    def __call__(self, points: Points, weight: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The column blocks of the unmixed shared features and of the own ones, each row times its `weight`."""
        shared, own, weight = [], [], weight[:, None]
        for term in self.terms:
            basis = term.basis(points)
            wanted = term.mixes_rows or term.scale is not None
            features = basis @ term.mixing if wanted and term.mixing is not None else basis
            columns = features if term.mixes_rows else basis
            shared.append(((term.factor[points.task] * weight)[:, :, None] * columns[:, None]).flatten(1))
            if term.scale is not None:
                own.append(features * (term.scale[points.task, None] * weight))
        return shared, own or [weight[:, :0]]

    def mixing(self, like: Tensor, *, whole: bool = False) -> Tensor:
        """P, such that the shared features are those that a call gives times P; if `whole`, the bases times P."""
        blocks = [like.new_empty(0, 0)]
        for term in self.terms:
            left = term.mixing if whole or not term.mixes_rows else None
            blocks += [torch.diag(like.new_ones(term.width)) if left is None else left] * term.factor.shape[1]
        return torch.block_diag(*blocks)

    def evaluate(self, points: Points, shared: Tensor, own: Tensor) -> Tensor:
        """f at the points, from the shared weights of the bases and each task's own weights."""
        total = shared.new_zeros(len(points))
        for term in self.terms:
            basis, rank = term.basis(points), term.factor.shape[1]
            weights, shared = shared[: rank * term.width].reshape(rank, term.width), shared[rank * term.width :]
            total = total + (basis @ weights.T * term.factor[points.task]).sum(1)
            if term.scale is not None:
                count = term.width if term.mixing is None else term.mixing.shape[1]
                weights, own = own[:, :count], own[:, count:]
                weights = weights if term.mixing is None else weights @ term.mixing.T
                total = total + (basis * weights[points.task]).sum(1) * term.scale[points.task]
        return total

    def numbers(self, tasks: int) -> int:
        """How many numbers the elimination holds at once."""
        return 5 * self.shared**2 + tasks * self.own * (self.shared + 3 * self.own)


def has_features(problem: Problem) -> bool:
    return all(kernel.features(problem.points.x[:1]) is not None for kernel, _ in problem.covariance.terms)


class Elimination(NamedTuple):
    own_factor: Tensor  # L_t, of I + B_tᵀ W B_t; shape (T, r, r)
    coupling: Tensor  # L_t⁻¹ B_tᵀ W [S_t, y_t], for the unmixed S; shape (T, r, m + 1)
    mixing: Tensor  # P
    factor: Tensor  # of the Schur complement
    right: Tensor  # the right-hand side that goes with it


class PrimalPosterior(Posterior):
    """Exact. The rows may come in any order."""

    name = "primal"

    def __init__(self, problem: Problem, state: dict[str, Any] | None = None, team: Team = ALONE) -> None:
        super().__init__(problem)
        self._team = team  # used once, by the elimination below
        self.features = FeatureMap(problem, state["splits"] if state else None)  # eigenvectors differ by machine
        if state is None:
            own_factor, coupling, mixing, _, _ = self._elimination
            whitened = self._whitened
            self.shared = self.features.mixing(mixing, whole=True) @ whitened
            rest = coupling @ torch.cat([-(mixing @ whitened), mixing.new_ones(1)])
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

    @property
    def _whitened(self) -> Tensor:
        return cholesky_solve(self._elimination.factor, self._elimination.right)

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
        mixing, reduced = self.features.mixing(gram), gram[:-1, :-1].triu() + gram[:-1, :-1].triu(1).T
        if any(term.mixing is not None for term in self.features.terms):
            reduced = mixing.T @ reduced @ mixing
        reduced.diagonal().add_(1)
        factor, jitter = cholesky(reduced.clone)
        self.jitter = max(jitter, own_jitter)
        return Elimination(own_factor, coupling, mixing, factor, mixing.T @ gram[:-1, -1])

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
        for tasks_here, *sums in self._team.map(partial(self._sums, problem), pieces, y):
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
            shared_parts, own_parts = self.features(problem.points[index], weight)
            z, b = torch.cat([*shared_parts, (y[index] * weight)[:, None]], 1), torch.cat(own_parts, 1)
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

    def mean(self, points: Points, team: Team = ALONE) -> Tensor:
        def evaluate(rows: slice) -> Tensor:
            return self.features.evaluate(points[rows], self.shared, self.own)

        return torch.cat(list(team.map(evaluate, list(points.blocks(self._width)), self.shared)))

    @cached_property
    def fitted(self) -> Tensor:
        """The mean at the problem's rows, at O(m + r) a row beyond the kernels' bases."""
        return self.mean(self.problem.points)

    def variance(self, points: Points) -> Tensor:
        own_factor, coupling, mixing, factor, _ = self._elimination
        root = torch.linalg.solve_triangular(factor, mixing.T, upper=False)
        result = self.shared.new_empty(len(points))
        for index, runs in self._blocks(points):
            s, b = (torch.cat(parts, 1) for parts in self.features(points[index], result.new_ones(len(index))))
            halves = [torch.linalg.solve_triangular(own_factor[t], b[rows].T, upper=False).T for t, rows in runs]
            s = s - torch.cat([half @ coupling[t, :, :-1] for half, (t, _) in zip(halves, runs, strict=True)])
            result[index] = torch.cat(halves).square().sum(1) + (s @ root.T).square().sum(1)
        return result

    def leave_one_out(self) -> LeaveOneOut:
        noise = self.problem.noise
        kept = (1 - self.variance(self.problem.points) / noise).clamp_min(torch.finfo(noise.dtype).eps)
        return LeaveOneOut((self.problem.y - self.fitted) / kept, noise / kept)

    def log_evidence(self) -> Tensor:
        noise, (own_factor, _, _, factor, _) = self.problem.noise, self._elimination
        misfit = ((self.problem.y - self.fitted).square() / noise + (2 * math.pi * noise).log()).sum()
        penalty = self._whitened.square().sum() + self.own.square().sum()
        return -(misfit + penalty) / 2 - factor.diagonal().log().sum() - own_factor.diagonal(0, 1, 2).log().sum()

    def state(self) -> dict[str, Any]:
        return {"splits": self.features.splits, "shared": self.shared, "own": self.own, "jitter": self.jitter}


def add_upper_square(total: Tensor, z: Tensor, sign: int) -> None:
    """Add sign·ZᵀZ to the upper triangle of `total`, in about half the operations of the whole product."""
    step = _PANEL if z.is_cpu else max(_PANEL, len(total))
    for start in range(0, len(total), step):
        total[start : start + step, start:].addmm_(z[:, start : start + step].T, z[:, start:], alpha=sign)
