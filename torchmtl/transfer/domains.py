"""The rows of a transfer problem as tensors: the sources', the target's labelled ones and its unlabelled ones."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchmtl.data.arguments import resolve
from torchmtl.data.rows import Observed, as_vector, count_rows, observed
from torchmtl.data.schema import Columns
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import Inputs, SparseRows, as_inputs, dense_part
from torchmtl.solvers.merge import equal_rows

SOLE_SOURCE = "source"  # the name of a source that was given none


@dataclass(frozen=True)
class Sample:
    """Labelled rows with positive weights."""

    x: Inputs
    y: Tensor
    weight: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: Tensor | slice) -> Sample:
        return Sample(self.x[index], self.y[index], self.weight[index])

    def __add__(self, other: Sample) -> Sample:
        return Sample(stack(self.x, other.x), torch.cat([self.y, other.y]), torch.cat([self.weight, other.weight]))

    def labelled(self, y: Tensor) -> Sample:
        return replace(self, y=y)

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean along the last axis."""
        return values @ self.weight / self.weight.sum()

    def deviation(self) -> Tensor:
        """The labels' standard deviation; exactly 0 if they are equal."""
        y = self.y - self.y[0]
        return self.mean((y - self.mean(y)).square()).sqrt()

    def others_mean(self, values: Tensor) -> Tensor:
        """For each row, the weighted mean of the other rows' values; 0 if there are none."""
        rest = self.weight.sum() - self.weight
        return torch.where(rest > 0, ((values @ self.weight)[..., None] - self.weight * values) / rest, 0)

    def merged(self) -> tuple[Sample, Tensor]:
        """One row for each distinct (x, y), in an order free of the rows' own, and each row's place in it.

        A copy of a row would otherwise predict it when it is held out, and tuning would favour interpolation.
        """
        x = as_inputs(dense_part(self.x).nan_to_num(-1e9), Columns.of(self.x).sparse)  # so that NaN equals NaN
        groups = equal_rows(x, self.y.unique(return_inverse=True)[1])
        order = equal_rows(x[groups.first]).of_row.argsort(stable=True)
        distinct = replace(self[groups.first], weight=groups.sum(self.weight))
        return distinct[order], order.argsort()[groups.of_row]


@dataclass(frozen=True)
class Domains:
    """What a method learns from.

    Attributes:
        sources: The distinct rows of each source, by name.
        target: The distinct labelled target rows; there may be none.
        unlabelled: Target inputs without a label; there may be none.
        given: The source rows in the order given, with their repeats.
    """

    sources: dict[str | int, Sample]
    target: Sample
    unlabelled: Inputs
    given: Sample

    @property
    def source(self) -> Sample:
        """All sources as one."""
        return self.given.merged()[0]

    def of(self, name: str | int) -> Domains:
        """The same problem with one source."""
        return replace(self, sources={name: self.sources[name]}, given=self.sources[name])


def stack(a: Inputs, b: Inputs) -> Inputs:
    """The rows of `a`, then those of `b`."""
    dense = torch.cat([dense_part(a), dense_part(b)])
    if isinstance(a, SparseRows) and isinstance(b, SparseRows):
        from scipy.sparse import vstack

        return SparseRows(dense, vstack([a.sparse, b.sparse], format="csr"))
    return dense


def points(x: Inputs, task: int = 0) -> Points:
    return Points(x, dense_part(x).new_full((len(x),), task, dtype=torch.long))


def unlabelled(x: Inputs) -> Sample:
    """Inputs as a sample of unit weights and zero labels."""
    zeros = dense_part(x).new_zeros(len(x))
    return Sample(x, zeros, zeros + 1)


def thinned(rows: int, limit: int, device: torch.device) -> Tensor:
    """At most `limit` evenly spaced positions among `rows`."""
    count = min(rows, limit)
    return torch.arange(count, device=device) * rows // count


def has_labels(X: Any, y: Any) -> bool:
    """Whether any row is given and has a label."""
    if X is None or y is None or not count_rows(X):
        return False
    return not as_vector(y, count_rows(X), "y").isnan().all()


def source_arguments(X: Any, y: Any, source: Any, weight: Any, **options: Any) -> list[Any]:
    """The same four, with a frame read and the columns that they name looked up. `options` are those of `resolve`."""
    with blaming("source"):
        count_rows(X)
        arguments = resolve(X, {"y": y, "task": source, "sample_weight": weight}, **options)
    return [arguments.X, *arguments.values.values()]


def target_rows(X: Any, y: Any, sample_weight: Any, method: str) -> Observed:
    """The target rows that have a label and a positive weight, for a method that needs some."""
    with blaming("target"):
        if has_labels(X, y):
            return observed(y, sample_weight, count_rows(X))
    raise ValueError(
        f"{method} needs at least one labelled target row, but there are no target labels. Label a few rows, or use "
        "SourceOnly or KMM from torchmtl.transfer.baselines, which need none."
    )


@contextmanager
def blaming(part: str) -> Iterator[None]:
    """Say which of the several tables an input error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In the {part} rows: {error}") from None
