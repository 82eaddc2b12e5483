"""Exact fits in the cells of a partition, a batch of cells at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.progress import stage
from torchmtl.solvers import closeness
from torchmtl.solvers.closeness import Answers
from torchmtl.solvers.linalg import cholesky, cholesky_or_nan, cholesky_solve, inverse_diagonal
from torchmtl.solvers.partition import Partition, scaled
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.team import ALONE, Team
from torchmtl.threads import spread

BATCH_ENTRIES = {"cpu": 2**20}  # of the matrices of one batch, by device type; on any other, 2**25
_QUERIES = 2**17  # routed at once
_VARIANCE_WIDTH = 0.25  # of the bands: a variance gains nothing from more cells, and each costs a solve
_JUDGING = (3000, 40)  # the most rows that choose the fading, and from how many cells

Factorise = Callable[[Tensor], Tensor]


class Batch(NamedTuple):
    """Cells of one size. A cell alone has no leading dimension in `ids` and `rows`."""

    cells: list[int]
    ids: Tensor  # the same on the device, shape (cells, 1)
    rows: Tensor


class LocalFits:
    """A problem whose rows meet only within a cell. No loop over batches waits for the device."""

    def __init__(self, problem: Problem, partition: Partition) -> None:
        self.problem, self.partition, self.jitter = problem, partition, 0.0

    @stage("the cells")
    def solve(self, team: Team = ALONE) -> list[Tensor]:
        """For each row, α and the variance of its label given the others in its cell."""

        def work(factor: Tensor, rows: Tensor) -> Tensor:
            return torch.stack([cholesky_solve(factor, self.problem.y[rows]), 1 / inverse_diagonal(factor)], -1)

        return [column.contiguous() for column in self._by_row(work, 2, team).T]

    def log_roots(self) -> Tensor:
        """Each row's part of half the cells' log determinants."""
        return self._by_row(lambda factor, _: factor.diagonal(0, -2, -1).log()[..., None], 1, ALONE)[:, 0]

    def _by_row(self, work: Callable[[Tensor, Tensor], Tensor], columns: int, team: Team) -> Tensor:
        """What `work` gives for each batch's Cholesky factor and rows, in the rows' order."""
        batches = [batch.rows for batch in self._batches(range(len(self.partition.sizes)))]

        def run(factorise: Factorise) -> Tensor:
            result = self.problem.y.new_zeros(len(self.problem), columns)
            parts = team.map(lambda rows: work(factorise(rows), rows), batches, result)
            for rows, values in zip(batches, parts, strict=True):
                result[rows] = values
            return result

        return self._with_factors(run)

    def mean(self, points: Points, alpha: Tensor, fading: Tensor | None) -> Tensor:
        return torch.cat(
            [
                closeness.blend(self._answers(part, alpha, measured=fading is not None), len(part), fading)
                for part in _parts(points)
            ]
        )

    def variance(self, points: Points, fading: Tensor | None) -> Tensor:
        def run(part: Points, factorise: Factorise) -> Tensor:
            answers = self._answers(part, factorise, measured=fading is not None)
            return closeness.blend_variance(answers, self.problem.covariance.diagonal(part), fading)

        return torch.cat([self._with_factors(partial(run, part)) for part in _parts(points)])

    def fading(self, alpha: Tensor, variance: Tensor) -> Tensor | None:
        """See `closeness.choose_fading`. It is judged on rows of a few cells, each left out of its own."""
        problem, cells = self.problem, self.partition.cells()
        rows = torch.cat(cells[:: -(-len(cells) // _JUDGING[1])])
        rows = rows[:: -(-len(rows) // _JUDGING[0])]
        left_out = (problem.y - alpha * variance)[rows]
        answers = self._answers(problem.points[rows], alpha, measured=True, own=(rows, left_out))
        return closeness.choose_fading(answers, problem.y[rows], row_weights(problem.noise[rows]))

    def _answers(
        self,
        points: Points,
        source: Tensor | Factorise,
        *,
        measured: bool = False,
        own: tuple[Tensor, Tensor] | None = None,
    ) -> Answers:
        """Means, if `source` is α, or else variances. `own` holds the points' row numbers and left-out means."""
        problem, covariance = self.problem, self.problem.covariance
        z, prior = scaled(covariance, points, self.partition.by_level), covariance.diagonal(points)
        cell, query, weight = self.partition.shares(z, 1.0 if isinstance(source, Tensor) else _VARIANCE_WIDTH)
        order = (cell * covariance.num_tasks + points.task[query]).argsort(stable=True)
        query, weight, counts = query[order], weight[order], cell.bincount(minlength=len(self.partition.sizes))
        starts, sizes = counts.cumsum(0) - counts, counts.tolist()
        measures = self._measures if measured else ()

        def answer(batch: Batch) -> list[Tensor]:
            rows, count = batch.rows, counts[batch.ids]
            inside, solved = problem.points[rows], source[rows] if isinstance(source, Tensor) else source(rows)
            place = torch.arange(max(sizes[cell] for cell in batch.cells), device=rows.device)
            pair = starts[batch.ids] + place.minimum(count - 1)  # with fewer queries, the last repeats unweighted
            parts, here = [], [values[rows] for values in measures]
            for some in query[pair].split(max(inside.block_rows(rows.numel()), rows.shape[-1] // 8), -1):
                cross = covariance.cross(inside, points[some])
                if isinstance(source, Tensor):
                    value = (solved.unsqueeze(-2) @ cross).squeeze(-2)
                else:
                    half = torch.linalg.solve_triangular(solved, cross, upper=False)
                    value = (prior[some] - half.square().sum(-2)).clamp_min(0)
                itself = None
                if own is not None:
                    itself = rows.unsqueeze(-1) == own[0][some].unsqueeze(-2)
                    value = own[1][some].where(itself.any(-2), value)
                parts.append([value])
                if here:
                    parts[-1] += closeness.measure(cross, (here[1], prior[some]), (here[0], z[some]), itself)
            columns = (torch.cat(column, -1) for column in zip(*parts, strict=True))
            return [column.flatten() for column in (query[pair], weight[pair] * (place < count), *columns)]

        asked = sorted((cell for cell, size in enumerate(sizes) if size), key=sizes.__getitem__)  # to pad little
        found = spread(answer, self._batches(asked), problem.y)
        return Answers(*map(torch.cat, zip(*found, strict=True)))

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _measures(self) -> tuple[Tensor, Tensor]:
        """Each row's coordinates, and its label's variance."""
        covariance, points = self.problem.covariance, self.problem.points
        return scaled(covariance, points, self.partition.by_level), covariance.diagonal(points) + self.problem.noise

    def _batches(self, wanted: Sequence[int]) -> list[Batch]:
        sizes, rows, x = self.partition.sizes, self.partition.cells(), self.problem.points.x
        entries = BATCH_ENTRIES.get(x.device.type, 2**25) if isinstance(x, Tensor) else 0
        groups = []
        for size, same in groupby(sorted(wanted, key=sizes.__getitem__), sizes.__getitem__):
            cells, most = list(same), max(1, entries // size**2)
            groups += [cells[start : start + most] for start in range(0, len(cells), most)]
        indices = rows[0].new_tensor([[cell] for cells in groups for cell in cells]).split(list(map(len, groups)))
        return [
            Batch(cells, index.squeeze(0), torch.stack([rows[cell] for cell in cells]).squeeze(0))
            for cells, index in zip(groups, indices, strict=True)
        ]

    def _with_factors(self, run: Callable[[Factorise], Tensor]) -> Tensor:
        """Look for a failed factorisation once, at the end. Only then is each checked, and given jitter."""
        result = run(lambda rows: cholesky_or_nan(self._system(rows)))
        return result if result.isfinite().all() else run(self._checked_factor)

    def _checked_factor(self, rows: Tensor) -> Tensor:
        factor, jitter = cholesky(partial(self._system, rows))
        self.jitter = max(self.jitter, jitter)
        return factor

    @torch.no_grad()
    def _system(self, rows: Tensor) -> Tensor:
        gram = self.problem.covariance.upper_gram(self.problem.points[rows])
        gram.diagonal(0, -2, -1).add_(self.problem.noise[rows])
        return gram


def row_weights(noise: Tensor) -> Tensor:
    """Precisions, limited so that a few nearly noiseless rows do not drown the rest."""
    return 2 / (noise + noise.median())


def _parts(points: Points) -> list[Points]:
    return [points[first : first + _QUERIES] for first in range(0, len(points), _QUERIES)]
