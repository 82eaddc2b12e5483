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
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import Inputs, dense_part
from torchmtl.rows import Rows

SOLE_SOURCE = "source"  # the name of a source that was given none


@dataclass(frozen=True)
class Domains:
    """What a method learns from.

    Attributes:
        sources: The distinct rows of each source, by name.
        target: The distinct labelled target rows; there may be none.
        unlabelled: Target inputs without a label; there may be none.
        given: The source rows in the order given, with their repeats.
    """

    sources: dict[str | int, Rows]
    target: Rows
    unlabelled: Inputs
    given: Rows

    @property
    def source(self) -> Rows:
        """All sources as one."""
        return self.given.distinct()[0]

    def of(self, name: str | int) -> Domains:
        """The same problem with one source."""
        return replace(self, sources={name: self.sources[name]}, given=self.sources[name])


def points(x: Inputs, task: int = 0) -> Points:
    return Points(x, dense_part(x).new_full((len(x),), task, dtype=torch.long))


def unlabelled(x: Inputs) -> Rows:
    """Inputs as a sample of unit weights and zero labels."""
    zeros = dense_part(x).new_zeros(len(x))
    return Rows.of_one_task(x, zeros, zeros + 1)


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
