"""The solver for a `Basis`: O(n m²) time for m shared features, however many tasks there are.

f_t(x) = s(x, t)ᵀu + b_t(x)ᵀw_t, with u and every w_t standard normal. In the normal equations w_t meets only u, so the
tasks' blocks are eliminated, a run of tasks at a time, and one m × m system remains.

What the features miss of a row's variance is added to its noise. So is its task's mean of that, if it is more: the
landmarks and anchors, of which nothing is missed, would else outweigh the other rows.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.solvers.basis import Basis, Pieces, Run, Weights, in_order, route
from torchmtl.solvers.linalg import add_upper_square, cholesky, cholesky_solve, inverted_factor
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.team import ALONE, Team
from torchmtl.threads import spread

KEPT_NUMBERS = 2**25  # of the features, and of the tasks' blocks. With more, they are made again when they are needed
_SHARES = 16  # of the runs, for threads and processes
_RIDGE = 1e4  # on the anchors' covariance, in units of its rounding


class Spread(NamedTuple):
    """The variance of the function at some points: within the features' span, and outside it."""

    within: Tensor
    missed: Tensor


class Solved(NamedTuple):
    """A solve for some labels.

    Attributes:
        charge: What the log evidence loses for the weights, misfit aside.
        fitted: The mean at each row; NaN where its features were not at hand.
    """

    weights: Weights
    charge: Tensor
    fitted: Tensor


class _Features(NamedTuple):
    """Of some pieces, with shapes (pieces, length, m), (pieces, anchors, length) and (pieces, length)."""

    pieces: Pieces
    shared: Tensor
    own: Tensor
    missed: Tensor


class _Blocks(NamedTuple):
    """For each task of a run. B and S are its rows' own and shared features, and W their precision."""

    whitening: Tensor  # from the covariance with the anchors to the own features
    factor: Tensor  # L, of I + BᵀWB
    coupling: Tensor  # L⁻¹BᵀWS


class _Reduced(NamedTuple):
    """A run's share of the m × m system, and L⁻¹BᵀWy. There is no `gram` if its blocks were at hand."""

    blocks: _Blocks
    features: list[_Features]  # empty if they are too many to hold
    gram: Tensor | None
    right: Tensor
    half: Tensor


class LowRank:
    """The equations of some rows. If the rows are few, they are solved again for other labels at little cost.

    Args:
        inflation: For each task, a factor on its rows' noise.
        factor: That of an earlier solve of the same equations.

    Attributes:
        factor: The Cholesky factor of the m × m system, once there has been a solve.
    """

    def __init__(
        self, basis: Basis, rows: Problem, inflation: Tensor | None = None, factor: Tensor | None = None
    ) -> None:
        self.basis, self.rows, self.inflation, self.factor, self.jitter = basis, rows, inflation, factor, 0.0
        self._runs = basis.runs(rows.points.task)
        self._members, self._slot = route(self._runs, rows.points.task, basis.covariance.num_tasks)
        width = basis.width + max(run.anchors.shape[1] for run in self._runs)
        self._keeps_rows, self._keeps_blocks = (len(part) * width <= KEPT_NUMBERS for part in (rows, basis.anchors))
        self._kept_rows: dict[int, list[_Features]] = {}
        self._kept_blocks: dict[int, _Blocks] = {}
        self._at_rows = rows.y.new_full((len(rows), 3), torch.nan)  # the two parts of the spread, and the noise taken

    def solve(self, y: Tensor, team: Team = ALONE) -> Solved:
        count, width, first = min(_SHARES, len(self._runs)), self.basis.width, self.factor is None
        shares = [range(start, len(self._runs), count) for start in range(count)]

        # A share's results are joined at once: many small tensors among large freed ones would fragment the memory.
        def reduce(share: range) -> tuple[Tensor, Tensor, Tensor]:
            gram, right, halves = y.new_zeros(width, width), y.new_zeros(width), []
            for at in share:
                found = self._reduce(at, y)
                gram, right = gram if found.gram is None else gram.add_(found.gram), right + found.right
                halves.append(found.half.flatten())
            return gram, right, torch.cat(halves)

        grams, rights, halves = zip(*team.map(reduce, shares, y), strict=True)
        if self.factor is None:
            self.factor, self.jitter = cholesky(sum(grams, torch.diag(y.new_ones(width))).clone)
        shared, root = cholesky_solve(self.factor, torch.stack(rights).sum(0)), inverted_factor(self.factor).T

        def substitute(index: int) -> list[Tensor]:
            share = shares[index]
            pairs = zip(share, halves[index].split([self._runs[at].anchors.numel() for at in share]), strict=True)
            found = [self._substitute(at, half, shared, root if first else None) for at, half in pairs]
            return [torch.cat(column) for column in zip(*found, strict=True)]

        own, charges, values = zip(*team.map(substitute, range(count), y), strict=True)
        runs = list(chain(*shares))
        at_rows = in_order([self._members[at] for at in runs], values)
        if first:
            self._at_rows = at_rows[:, 1:]
        anchors = in_order([self._runs[at].anchors[self._runs[at].real] for at in runs], own)
        charge = torch.cat(charges).sum() + shared.square().sum() / 2 + self.factor.diagonal().log().sum()
        return Solved(Weights(self.basis.unmixed(shared), anchors), charge, at_rows[:, 0])

    def _substitute(self, at: int, half: Tensor, shared: Tensor, root: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """A run's anchors' weights and charge; and for its rows, the mean and then, with a `root`, their `at_rows`."""
        blocks, features = self._held(at)
        rest = half.view(len(blocks.factor), -1, 1) - blocks.coupling @ shared[:, None]
        own = torch.linalg.solve_triangular(blocks.factor.mT, rest, upper=True)
        values = shared.new_full((len(self._members[at]), 4), torch.nan)
        values[:, 3] = self._at_rows[self._members[at], 2]
        for part, rows in zip(
            features, values.split([len(f.pieces.rows) for f in features]) if features else (), strict=True
        ):
            rows[:, 0] = part.pieces.by_row((own[part.pieces.slot].mT @ part.own)[:, 0] + part.shared @ shared)
            if root is not None:
                rows[:, 1:3] = _spread(blocks, part, root)
        charge = own.square().sum() / 2 + blocks.factor.diagonal(0, 1, 2).log().sum()
        return (blocks.whitening.mT @ own)[self._runs[at].real], charge[None], values

    def at_rows(self) -> tuple[Spread, Tensor]:
        """After a solve: the spread at each row whose features were at hand, else NaN; and the noise taken for it."""
        within, missed, noise = self._at_rows.T
        return Spread(within, missed), noise

    def forget_rows(self) -> None:
        """Free the memory that serves further solves."""
        self._keeps_rows, self._kept_rows = False, {}

    def spread(self, points: Points) -> Spread:
        """There must have been a solve."""
        assert self.factor is not None
        root = inverted_factor(self.factor).T
        rows, slot = route(self._runs, points.task, self.basis.covariance.num_tasks)

        def of_run(at: int) -> Tensor:
            blocks = self._held(at)[0]
            features = self._features(at, blocks.whitening, points, rows[at], slot)
            return torch.cat([_spread(blocks, part, root) for part in features])

        asked, found = [at for at, some in enumerate(rows[:-1]) if len(some)], root.new_empty(len(points), 2)
        for at, values in zip(asked, spread(of_run, asked, root), strict=True):
            found[rows[at]] = values
        for some in self.basis.chunks(rows[-1]):  # of tasks without rows
            shared = self.basis.shared(points[some])
            missed = self.basis.covariance.diagonal(points[some]) - shared.square().sum(1)
            found[some] = torch.stack([(shared @ root).square().sum(1), missed.clamp_min(0)], 1)
        return Spread(*found.T)

    def joint(self, points: Points, who: Tensor) -> Tensor:
        """The covariance matrix whose diagonal is the sum of the `spread`."""
        assert self.factor is not None
        rows, slot = route(self._runs, points.task, self.basis.covariance.num_tasks)
        shared, anchors = self.basis.shared(points), max(run.anchors.shape[1] for run in self._runs)
        left, own = shared.clone(), shared.new_zeros(len(points), 2, anchors)
        for at in (at for at, some in enumerate(rows[:-1]) if len(some)):
            blocks = self._held(at)[0]
            for part in self._features(at, blocks.whitening, points, rows[at], slot):
                left[part.pieces.rows], half = _errors(blocks, part)
                own[part.pieces.rows, :, : half.shape[1]] = torch.stack([part.pieces.by_row(part.own.mT), half], 1)
        left, (before, after) = left @ inverted_factor(self.factor).T, own.unbind(1)
        within_tasks = (after @ after.T - before @ before.T) * (points.task[:, None] == points.task)
        return self.basis.covariance.among(points, who) - shared @ shared.T + left @ left.T + within_tasks

    def _features(self, at: int, whitening: Tensor, points: Points, rows: Tensor, slot: Tensor) -> Iterable[_Features]:
        for some in self.basis.chunks(rows):
            pieces, here = Pieces.of(some, slot), points[some]
            shared = self.basis.shared(here)
            own = whitening[pieces.slot] @ self.basis.own(self._runs[at], pieces.slot, points.x[pieces.padded])
            missed = (self.basis.covariance.diagonal(here) - shared.square().sum(1))[pieces.padding.entry]
            padded = shared.index_select(0, pieces.padding.entry.flatten()).unflatten(0, missed.shape)
            yield _Features(pieces, padded, own, (missed - own.square().sum(1)).clamp_min(0))

    @torch.inference_mode(False)
    @torch.no_grad()
    def _held(self, at: int) -> tuple[_Blocks, list[_Features]]:
        """A run's blocks, and its rows' features if they come at no further cost."""
        if at in self._kept_blocks:
            return self._kept_blocks[at], self._kept_rows.get(at, [])
        return self._reduce(at, self.rows.y)[:2]

    def _reduce(self, at: int, y: Tensor) -> _Reduced:
        run, rows, known, width = self._runs[at], self._members[at], self._kept_blocks.get(at), self.basis.width
        whitening = known.whitening if known else self._whitening(run)
        features = self._kept_rows.get(at) or self._features(at, whitening, self.rows.points, rows, self._slot)
        if self._keeps_rows or len(self.basis.chunks(rows)) == 1:
            features = list(features)
            if self._keeps_rows:
                self._kept_rows[at] = features
        tasks, size = run.anchors.shape
        right, pulled = y.new_zeros(width), y.new_zeros(tasks, size, 1)
        gram, coupling = (None, None) if known else (y.new_zeros(width, width), y.new_zeros(tasks, size, width))
        own = torch.diag(y.new_ones(size)).repeat(tasks, 1, 1)
        for pieces, shared, b, missed in features:
            noise = self.rows.noise[pieces.padded] + missed.maximum(missed.mean(1, keepdim=True))
            if self.inflation is not None:
                noise = noise * self.inflation[run.tasks[pieces.slot], None]
            self._at_rows[pieces.rows, 2], precision = pieces.by_row(noise), pieces.padding.real / noise
            labels = y[pieces.padded] * precision
            right += labels.flatten() @ shared.flatten(0, 1)
            pulled.index_add_(0, pieces.slot, b @ labels[..., None])
            if gram is not None and coupling is not None:
                weighted = b * precision[:, None]
                add_upper_square(gram, pieces.by_row(shared).mul_(pieces.by_row(precision).sqrt()[:, None]), 1)
                coupling.index_add_(0, pieces.slot, weighted @ shared)
                own.index_add_(0, pieces.slot, weighted @ b.mT)
        if known is None:
            assert gram is not None and coupling is not None
            factor, _ = cholesky(own.clone)
            known = _Blocks(whitening, factor, inverted_factor(factor) @ coupling)
            add_upper_square(gram, known.coupling[run.real], -1)
            if self._keeps_blocks:
                self._kept_blocks[at] = known
        half = torch.linalg.solve_triangular(known.factor, pulled, upper=False)
        right -= half.flatten() @ known.coupling.flatten(0, 1)
        return _Reduced(known, features if isinstance(features, list) else [], gram, right, half)

    def _whitening(self, run: Run) -> Tensor:
        slots = torch.arange(len(run.tasks), device=run.tasks.device)
        gram = self.basis.own(run, slots, self.basis.anchors[run.anchors]) * run.real[:, None]
        diagonal = gram.diagonal(0, 1, 2)
        ridge = _RIDGE * torch.finfo(gram.dtype).eps * diagonal.sum(1, keepdim=True)
        diagonal.add_(ridge.where(run.real & (ridge > 0), 1))
        return inverted_factor(cholesky(gram.clone)[0])


def _errors(blocks: _Blocks, part: _Features) -> tuple[Tensor, Tensor]:
    """For each row, its error's weights on those of the shared features, and on independent ones of its task."""
    pieces = part.pieces
    half = inverted_factor(blocks.factor)[pieces.slot] @ part.own
    return pieces.by_row(part.shared.baddbmm(half.mT, blocks.coupling[pieces.slot], alpha=-1)), pieces.by_row(half.mT)


def _spread(blocks: _Blocks, part: _Features, root: Tensor) -> Tensor:
    """Its two parts as columns. `root` is the inverse of the transposed m × m factor."""
    left, half = _errors(blocks, part)
    return torch.stack([half.square().sum(1) + (left @ root).square().sum(1), part.pieces.by_row(part.missed)], 1)
