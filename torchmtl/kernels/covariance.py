"""The covariance Σ_c M_c[s, t]·k_c(x, x') as solvers see it: a sum of terms whose structure can be read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from torchmtl.kernels.blend import ConstantKernel
from torchmtl.kernels.inputs import Inputs, dense_part

if TYPE_CHECKING:  # the default model needs no GPyTorch, and starts sooner without it
    from gpytorch.kernels import Kernel

    from torchmtl.kernels.multitask import MultiTaskKernel

BLOCK_ENTRIES = 2**18  # of a kernel block on the CPU, so that its temporaries stay in cache


class BaseKernel(Protocol):
    """A kernel on inputs. Dense inputs may have leading batch dimensions."""

    def gram(self, a: Inputs, b: Inputs) -> Tensor:
        """k(a, b), as a new tensor. A column's value does not depend on the other rows of `b`."""

    def diagonal(self, a: Inputs) -> Tensor:
        """k(a_i, a_i) for every row."""

    def features(self, a: Inputs) -> Tensor | None:
        """Φ with k(a, a) = Φ Φᵀ exactly, or None if the kernel has no such finite map."""


@dataclass(frozen=True)
class Points:
    """Inputs with their integer task ids."""

    x: Inputs
    task: Tensor

    def __len__(self) -> int:
        return len(self.task)

    def __getitem__(self, index: Tensor | slice) -> Points:
        return Points(self.x[index], self.task[index])

    def part(self, rows: slice) -> Points:
        """Those rows, of each member if the points have leading batch dimensions."""
        return Points(self.x[..., rows, :] if isinstance(self.x, Tensor) else self.x[rows], self.task[..., rows])

    def block_rows(self, width: int) -> int:
        """How many rows have kernel values against `width` other points that take bounded memory."""
        larger = 64 if not self.task.is_cpu else 1 if isinstance(self.x, Tensor) else 4  # as a call costs more
        return max(64, BLOCK_ENTRIES * larger // max(width, 1))

    def blocks(self, width: int) -> Iterator[slice]:
        """Slices of `block_rows` rows."""
        step = self.block_rows(width)
        return (slice(start, start + step) for start in range(0, self.task.shape[-1], step))


@dataclass(frozen=True)
class TaskMatrix:
    """M, held as `matrix` or, to spare T² numbers, as `factor` `factor`ᵀ + diag(`own`) with either part optional."""

    matrix: Tensor | None = None
    factor: Tensor | None = None
    own: Tensor | None = None

    @property
    def is_blocks(self) -> bool:
        """Whether M is held as a diagonal alone."""
        return self.matrix is None and self.factor is None

    def cross(self, s: Tensor, t: Tensor) -> Tensor:
        """M[s_i, t_j], shape (..., len(s), len(t))."""
        if self.matrix is not None:
            if s.ndim > 1:
                return self.matrix[s.unsqueeze(-1), t.unsqueeze(-2)]
            return self.matrix[s][:, t] if len(s) <= len(t) else self.matrix[:, t][s]
        parts = [] if self.factor is None else [self.factor[s] @ self.factor[t].mT]
        if self.own is not None:
            parts.append(torch.where(s.unsqueeze(-1) == t.unsqueeze(-2), self.own[s].unsqueeze(-1), 0))
        return sum(parts[1:], parts[0])

    def diagonal(self) -> Tensor:
        if self.matrix is not None:
            return self.matrix.diagonal()
        parts = [] if self.factor is None else [self.factor.square().sum(1)]
        parts += [] if self.own is None else [self.own]
        return sum(parts[1:], parts[0])

    def split(self) -> tuple[Tensor, Tensor]:
        """(F, v) with M = F Fᵀ + diag(v), and few columns in F where M allows it. Not differentiable."""
        return self._split

    @cached_property
    def _split(self) -> tuple[Tensor, Tensor]:
        diagonal = self.diagonal().detach()
        if self.matrix is None:
            factor = diagonal.new_zeros(len(diagonal), 0) if self.factor is None else self.factor.detach()
            return factor, torch.zeros_like(diagonal) if self.own is None else self.own.detach()
        matrix = self.matrix.detach()
        if not (matrix - torch.diag(diagonal)).any():
            return diagonal.new_zeros(len(diagonal), 0), diagonal
        values, vectors = torch.linalg.eigh(matrix)
        floor = values[0].clamp_min(0)
        keep = values - floor > 10 * len(values) * torch.finfo(values.dtype).eps * values[-1]
        return vectors[:, keep] * (values[keep] - floor).sqrt(), floor.expand(len(values))


class Term(NamedTuple):
    kernel: BaseKernel
    tasks: TaskMatrix


@dataclass(frozen=True)
class Covariance:
    """A sum of terms k(x, x')·M[s, t]."""

    terms: tuple[Term, ...]

    @classmethod
    def of(cls, kernel: Kernel, dtype: torch.dtype = torch.float64) -> Covariance:
        """From a `MultiTaskKernel` or a sum of them, at its present parameters."""
        from torchmtl.kernels.module import ModuleKernel

        parts = summands(kernel)
        matrices = (TaskMatrix(part.relation.task_matrix.to(dtype)) for part in parts)
        return cls(tuple(Term(ModuleKernel(part.base_kernel), m) for part, m in zip(parts, matrices, strict=True)))

    @property
    def num_tasks(self) -> int:
        return len(self.terms[0].tasks.diagonal())

    def cross(self, a: Points, b: Points) -> Tensor:
        """The covariance of `a` with `b`. Pass training rows as `a`, so that no query depends on another.

        On the CPU, terms that do not couple tasks are evaluated only on the span where tasks can match, which is
        short when both sides are sorted by task.
        """
        total, spans = None, None
        for kernel, tasks in self.terms:
            if total is not None and isinstance(kernel, ConstantKernel) and tasks.matrix is None:
                if tasks.factor is not None:  # in one pass, where the general route takes five
                    add = total.addmm_ if total.ndim == 2 else total.baddbmm_
                    add(tasks.factor[a.task], tasks.factor[b.task].mT)
                if (tasks := TaskMatrix(own=tasks.own)).own is None:
                    continue
            if total is not None and tasks.is_blocks and a.task.is_cpu:
                rows, columns = spans = spans or (_span(a.task, b.task), _span(b.task, a.task))
                if rows and columns:
                    left, right = a.part(rows), b.part(columns)
                    weight = tasks.cross(left.task, right.task)
                    total[..., rows, columns].addcmul_(kernel.gram(left.x, right.x), weight)
                continue
            base, weight = kernel.gram(a.x, b.x), tasks.cross(a.task, b.task)
            if total is not None:
                total.addcmul_(base, weight)
            else:
                total = base * weight if base.requires_grad or weight.requires_grad else weight.mul_(base)
        assert total is not None
        return total

    def among(self, a: Points, who: Tensor) -> Tensor:
        """`cross(a, a)`, where points share their task's own parts only if `who` is the same too.

        That lets the id of one task without rows stand for many such tasks.
        """
        gram, apart = self.cross(a, a), (who[:, None] != who) & (a.task[:, None] == a.task)
        own = tuple(Term(kernel, TaskMatrix(own=tasks.own)) for kernel, tasks in self.terms if tasks.own is not None)
        return gram - Covariance(own).cross(a, a) * apart if own and apart.any() else gram

    def diagonal(self, a: Points) -> Tensor:
        """The prior variance at each point."""
        return torch.stack([kernel.diagonal(a.x) * tasks.diagonal()[a.task] for kernel, tasks in self.terms]).sum(0)

    def upper_gram(self, a: Points) -> Tensor:
        """The upper triangle of the Gram matrix, built in place by row blocks. The rest is undefined."""
        gram = dense_part(a.x).new_empty(*a.task.shape, a.task.shape[-1])
        for rows in a.blocks(max(a.task.numel(), 1300)):  # short blocks follow the triangle
            gram[..., rows, rows.start :] = self.cross(a.part(rows), a.part(slice(rows.start, None)))
        gram.diagonal(0, -2, -1).copy_(self.diagonal(a))  # distances from inner products are inexact at zero
        return gram

    def times(self, a: Points, weights: Tensor, b: Points) -> Tensor:
        """cross(a, b)ᵀ @ weights, in bounded memory."""
        order = b.task.argsort(stable=True)
        result = weights.new_empty(len(b), *weights.shape[1:])
        for rows in b.blocks(len(a)):
            result[order[rows]] = self.cross(a, b[order[rows]]).T @ weights
        return result


def summands(kernel: Kernel) -> list[MultiTaskKernel]:
    """The parts of a `MultiTaskKernel` or a sum of them, checked to be usable in one model."""
    from gpytorch.kernels import AdditiveKernel

    from torchmtl.kernels.multitask import MultiTaskKernel

    parts = [p for k in kernel.kernels for p in summands(k)] if isinstance(kernel, AdditiveKernel) else [kernel]
    if not all(isinstance(part, MultiTaskKernel) for part in parts):
        raise TypeError(
            f"Expected a MultiTaskKernel or a sum of them, got {type(kernel).__name__}. "
            "Wrap it as MultiTaskKernel(base_kernel, relation), with any scaling inside."
        )
    if any(part.active_dims is not None or part.batch_shape for part in parts):
        raise ValueError("An estimator takes no batch of kernels, and reads active_dims from the base kernel only.")
    sizes = {part.relation.num_tasks for part in parts}
    if len(sizes) > 1:
        raise ValueError(f"The summed kernels have different numbers of tasks, {sorted(sizes)}. Give all the same.")
    return parts


def _span(task: Tensor, other: Tensor) -> slice | None:
    inside = ((task >= other.amin(-1, keepdim=True)) & (task <= other.amax(-1, keepdim=True))).nonzero()[:, -1]
    return slice(int(inside.min()), int(inside.max()) + 1) if len(inside) else None
