"""Finite features for any covariance: a few hundred that all tasks share, and some for each task alone.

With M = F Fᵀ + diag(v) in each term, the shared features are F[t] ⊗ φ(x), for the leading directions φ of the kernel
among some landmark rows. A task's own are the sum of the terms v[t]·k(x, ·) at its *anchors*, which are rows of that
task. A small task's rows are all anchors, so its own part is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.blend import BlendKernel, SparseLinearKernel
from torchmtl.kernels.covariance import BaseKernel, Covariance, Points
from torchmtl.kernels.inputs import Inputs, SparseRows
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.ragged import Padding, places, shuffled, spaced
from torchmtl.solvers.team import ALONE, Team

LANDMARKS = 512
MOST_SHARED = 384  # features from landmarks
MOST_COLUMNS = 2048  # of a linear kernel, that are features as they are
ANCHORS = 64
_RESOLVED = 0.5  # a direction is kept if the rows add this much to its prior precision of 1
_SPARE = 0.6  # half the landmarks serve if they give no more directions than this share of their number
_RUN_ROWS = {"cpu": 2048}  # by device type; on any other, 2**17


class Run(NamedTuple):
    """Tasks of about one size, which are solved together. `anchors` are positions among all tasks' anchors."""

    tasks: Tensor
    anchors: Tensor
    real: Tensor


class Weights(NamedTuple):
    """A function in the span of a `Basis`: a matrix for each shared term, and the anchors' weights in a column.

    A model of an earlier format has a column for each own term.
    """

    shared: list[Tensor]
    own: Tensor


class Pieces(NamedTuple):
    """Points of one run, in pieces that each lie in one task.

    Attributes:
        rows: The points' positions, sorted by task.
        padding: Of `rows`, with a row for each piece.
        slot: Each piece's task, by its position in the run.
    """

    rows: Tensor
    padding: Padding
    slot: Tensor

    @classmethod
    def of(cls, rows: Tensor, slot: Tensor) -> Pieces:
        """From what `route` gives. No piece is over twice as long as the tasks' mean, so there is little padding."""
        slots, counts = slot[rows].unique_consecutive(return_counts=True)
        length = 2 * -(-len(rows) // len(slots))
        parts = (counts + length - 1) // length
        owner = torch.repeat_interleave(parts)
        return cls(rows, Padding.of((counts[owner] + places(owner)) // parts[owner]), slots[owner])

    @property
    def padded(self) -> Tensor:
        return self.rows[self.padding.entry]

    def by_row(self, values: Tensor) -> Tensor:
        """From values of shape (pieces, length, ...)."""
        return values.flatten(0, 1).index_select(0, self.padding.position)


def plan(problem: Problem, size: float = 1.0) -> dict[str, Any]:
    """Plain state for a `Basis` of a problem that is sorted by task, with `size` times the usual limits."""
    task = problem.points.task
    landmarks, anchors = (
        shuffled(len(problem), task)[: round(size * LANDMARKS)],
        spaced(task, round(max(size, 1) ** 2 * ANCHORS)),
    )
    splits = [list(tasks.split()) for _, tasks in problem.covariance.terms]
    planned: dict[str, Any] = {"splits": splits, "landmarks": landmarks, "anchors": anchors, "owners": task[anchors]}
    planned["columns"] = _columns(problem, splits[0][0])
    x, full = problem.points.x[landmarks], False
    mixing: list[Tensor | None] = []
    for kernel, factor in _shared_terms(problem.covariance, planned):
        exact = kernel.features(x[:1])
        if not factor.shape[1] or (exact is not None and exact.shape[1] <= MOST_COLUMNS):
            mixing.append(None)
            continue
        most = max(1, int(size * MOST_SHARED / factor.shape[1] ** 0.5))
        information = (factor.square().sum(1)[task] / problem.noise).sum()
        gram = kernel.gram(x, x)
        found = _directions(gram[: LANDMARKS // 2, : LANDMARKS // 2], information)
        if len(gram) > len(found) and found.shape[1] > _SPARE * len(found):
            found = _directions(gram, information)
        mixing.append(found[:, -most:].clone())
        full |= found.shape[1] >= most
    return planned | {"mixing": mixing, "full": full}


def _columns(problem: Problem, factor: Tensor) -> Tensor | None:
    """The sparse columns that get a feature each, such as the levels of a category: landmarks would miss most."""
    x, kernel = problem.points.x, problem.covariance.terms[0].kernel
    if not (isinstance(x, SparseRows) and isinstance(kernel, BlendKernel) and factor.shape[1]):
        return None
    precision = factor.square().sum(1)[problem.points.task] / problem.noise * kernel.slopes[-1]
    information = torch.from_numpy(precision.cpu().numpy() @ x.sparse.power(2)).to(precision)
    values, columns = information.sort(descending=True, stable=True)
    return columns[values > _RESOLVED][: MOST_COLUMNS // factor.shape[1]].sort().values


def _shared_terms(covariance: Covariance, planned: dict[str, Any]) -> list[tuple[BaseKernel, Tensor]]:
    """Each term's kernel and F. Any planned columns take the place of the first one's sparse linear part."""
    terms = [(kernel, factor) for (kernel, _), (factor, _) in zip(covariance.terms, planned["splits"], strict=True)]
    (first, factor), columns = terms[0], planned.get("columns")
    if columns is None or not len(columns):
        return terms
    assert isinstance(first, BlendKernel)
    rest = replace(first, slopes=torch.cat([first.slopes[:-1], 0 * first.slopes[-1:]]))
    return [(rest, factor), *terms[1:], (SparseLinearKernel(first.slopes[-1], columns), factor)]


def _directions(gram: Tensor, information: Tensor) -> Tensor:
    """From the kernel at landmarks to the features that rows of that total precision resolve, the strongest last."""
    values, vectors = torch.linalg.eigh(gram)
    rounding = 10 * len(values) * torch.finfo(values.dtype).eps * values[-1]
    least = (_RESOLVED * len(values) / information).maximum(rounding)
    rank = max(1, int((values > least).sum()))
    return vectors[:, -rank:] * values[-rank:].maximum(least).rsqrt()


class Basis:
    """As `planned` for that problem. It serves any rows of the same covariance."""

    def __init__(self, problem: Problem, planned: dict[str, Any]) -> None:
        self.covariance, self.owners = problem.covariance, planned["owners"]
        self.landmarks, self.anchors = (problem.points.x[planned[name]] for name in ("landmarks", "anchors"))
        terms = zip(_shared_terms(self.covariance, planned), planned["mixing"], strict=True)
        self._shared = [(kernel, factor, mixing) for (kernel, factor), mixing in terms if factor.shape[1]]
        self._own = [(k, own) for (k, _), (_, own) in zip(self.covariance.terms, planned["splits"], strict=True)]
        self._own = [(kernel, own) for kernel, own in self._own if own.any()] or self._own[:1]
        self._run_rows = _RUN_ROWS.get(problem.y.device.type, 2**17)
        self.width = self.shared(problem.points[:1]).shape[1]

    def shared(self, points: Points) -> Tensor:
        """The shared features, shape (len(points), `width`)."""
        columns = [self._own[0][1].new_empty(len(points), 0)]
        for kernel, factor, mixing in self._shared:
            values = self._values(kernel, mixing, points.x)
            features = values if mixing is None else values @ mixing
            columns.append((factor[points.task, :, None] * features[:, None]).flatten(1))
        return torch.cat(columns, 1)

    def unmixed(self, weights: Tensor) -> list[Tensor]:
        """From weights of the shared features to `Weights.shared`, which spare each row the mixing."""
        found = []
        for kernel, factor, mixing in self._shared:
            width = (self._values(kernel, None, self.landmarks[:1]) if mixing is None else mixing).shape[1]
            part, weights = weights.tensor_split([factor.shape[1] * width])
            found.append(part.view(-1, width).clone() if mixing is None else part.view(-1, width) @ mixing.T)
        return found

    def _shared_mean(self, points: Points, weights: list[Tensor]) -> Tensor:
        total = self._own[0][1].new_zeros(len(points))
        for (kernel, factor, mixing), part in zip(self._shared, weights, strict=True):
            total = total + ((part @ self._values(kernel, mixing, points.x).T).T * factor[points.task]).sum(1)
        return total

    def _values(self, kernel: BaseKernel, mixing: Tensor | None, x: Inputs) -> Tensor:
        """The kernel's own features, or its values at the landmarks."""
        values = kernel.features(x) if mixing is None else kernel.gram(self.landmarks[: len(mixing)], x).T
        assert values is not None
        return values

    def own(self, run: Run, slot: Tensor, x: Inputs) -> Tensor:
        """The own covariance of those tasks' anchors with a piece `x` of each, shape (pieces, anchors, length)."""
        return reduce(torch.add, self._own_terms(run, slot, x))

    def _own_terms(self, run: Run, slot: Tensor, x: Inputs) -> list[Tensor]:
        anchors, task, real = self.anchors[run.anchors[slot]], run.tasks[slot, None, None], run.real[slot, :, None]
        return [kernel.gram(anchors, x) * (own[task] * real) for kernel, own in self._own]

    def runs(self, task: Tensor) -> list[Run]:
        """For solving rows of those tasks. Each task that has anchors is in one."""
        tasks, counts = self.owners.unique_consecutive(return_counts=True)
        rows = task.bincount(minlength=self.covariance.num_tasks)[tasks].maximum(counts)
        order, sizes = (counts * (len(task) + 1) + rows).argsort(stable=True), [0]
        for size in rows[order].tolist():
            if sizes[-1] and (sizes[-1] + 1) * size > self._run_rows:
                sizes.append(0)
            sizes[-1] += 1
        starts, found = counts.cumsum(0) - counts, []
        for members in order.split(sizes):
            index, real, _ = Padding.of(counts[members])
            found.append(Run(tasks[members], index - index[:, :1] + starts[members, None], real))
        return found

    @cached_property
    def _lone_runs(self) -> list[Run]:
        return self.runs(self.owners)

    def mean(self, points: Points, weights: Weights, team: Team = ALONE) -> Tensor:
        """f at the points, differentiable in them."""
        rows, slot = route(self._lone_runs, points.task, self.covariance.num_tasks)
        jobs: list[tuple[Run | None, Tensor]]
        jobs = [(run, part) for run, some in zip(self._lone_runs, rows, strict=False) for part in self.chunks(some)]

        def evaluate(job: tuple[Run | None, Tensor]) -> Tensor:
            run, some = job
            shared = self._shared_mean(points[some], weights.shared)
            if run is None:
                return shared
            part = Pieces.of(some, slot)
            terms = self._own_terms(run, part.slot, points.x[part.padded])
            columns = weights.own[run.anchors[part.slot]].expand(-1, -1, len(terms)).mT.split(1, 1)
            return shared + part.by_row(reduce(torch.add, map(torch.bmm, columns, terms))[:, 0])

        jobs, result = [*jobs, *((None, part) for part in self.chunks(rows[-1]))], weights.own.new_empty(len(points))
        for (_, some), values in zip(jobs, team.map(evaluate, jobs, result), strict=True):
            result[some] = values
        return result

    def chunks(self, rows: Tensor) -> Sequence[Tensor]:
        """In bounded memory."""
        return rows.tensor_split(-(-len(rows) // self._run_rows)) if len(rows) else ()


def route(runs: list[Run], task: Tensor, tasks: int) -> tuple[list[Tensor], Tensor]:
    """The positions of each run's points, sorted by slot, then those of tasks in no run; and each point's slot."""
    members, sizes = torch.cat([run.tasks for run in runs]), task.new_tensor([len(run.tasks) for run in runs])
    rank = task.new_full((tasks,), len(members)).index_put_((members,), torch.arange(len(members), device=task.device))
    rank, ends = rank[task], sizes.cumsum(0)
    run = torch.searchsorted(ends, rank, right=True)
    rows = rank.argsort(stable=True).split(run.bincount(minlength=len(runs) + 1).tolist())
    return list(rows), rank - torch.cat([ends - sizes, ends[-1:]])[run]


def in_order(rows: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
    """The values that were found for those positions."""
    joined = torch.cat(list(values))
    return torch.empty_like(joined).index_copy(0, torch.cat(list(rows)), joined)
