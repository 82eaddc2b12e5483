"""The error that comes of not knowing a feature: its value is missing, or is a level that the fit has not seen."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.data.schema import Schema
from torchmtl.kernels.inputs import Inputs, SparseRows, dense_part

_ROWS = 300  # training rows on which it is measured
_TAUGHT = 4  # with so many training rows that lack a feature, the model has learned half of what that costs


class Gap(NamedTuple):
    """A way for a feature to be unknown: its `columns` of the dense or `sparse` block all hold the `blank`."""

    columns: range
    blank: float
    sparse: bool = False

    def marks(self, x: Inputs) -> Tensor:
        span = slice(self.columns.start, self.columns.stop)
        if self.sparse and isinstance(x, SparseRows):
            return torch.from_numpy(x.sparse[:, span].sum(axis=1) == 0).to(x.dense.device)
        dense = dense_part(x)[:, span]
        return (dense == 0).all(1) if self.blank == 0 else dense[:, 0].isnan()

    def made_in(self, x: Inputs) -> Inputs:
        if self.sparse and isinstance(x, SparseRows):
            sparse = x.sparse.copy()
            sparse.data[(sparse.indices >= self.columns.start) & (sparse.indices < self.columns.stop)] = 0
            return SparseRows(x.dense, sparse)
        dense = dense_part(x).clone()
        dense[:, self.columns.start : self.columns.stop] = self.blank
        return SparseRows(dense, x.sparse) if isinstance(x, SparseRows) else dense


@dataclass(frozen=True)
class Unknowns:
    """Measures it by blanking the feature in training rows, when a query first has that gap.

    Attributes:
        columns, task: The training rows, as the schema encodes them.
        function: The fitted function of such rows and their tasks.
    """

    schema: Schema
    columns: Inputs
    task: Tensor
    function: Callable[[Inputs, Tensor], Tensor]
    _measured: dict[str, Tensor] = field(default_factory=dict)

    def variance(self, x: Inputs) -> Tensor:
        """To add for each of those rows."""
        total, holes = dense_part(x).new_zeros(len(x)), dense_part(x).isnan().any(0).tolist()
        for gap in _gaps(self.schema):
            if (gap.blank == 0 or holes[gap.columns.start]) and (marked := gap.marks(x)).any():
                total = total + marked * self._cost(gap)
        return total

    @torch.inference_mode(False)
    @torch.no_grad()
    def _cost(self, gap: Gap) -> Tensor:
        if repr(gap) not in self._measured:
            lacking = gap.marks(self.columns)
            rows = (~lacking | lacking.all()).nonzero()[:, 0]
            rows = rows[:: len(rows) // _ROWS + 1]
            x, task = self.columns[rows], self.task[rows]
            change = self.function(gap.made_in(x), task) - self.function(x, task)
            levels = max(len(gap.columns), 2) if gap.blank == 0 else math.inf  # few show less spread than there is
            self._measured[repr(gap)] = (
                change.square().mean() * (1 + 2 / (levels - 1)) * _TAUGHT / (_TAUGHT + lacking.sum())
            )
        return self._measured[repr(gap)]


def _gaps(schema: Schema) -> Iterator[Gap]:
    if not schema.fields:
        yield from (Gap(range(at, at + 1), torch.nan) for at in range(len(schema.names)))
    dense = sparse = 0
    for reading, (width, sparse_width) in zip(schema.record.values(), schema.widths, strict=True):
        if width:
            columns = range(dense, dense := dense + width)
            yield from (Gap(columns, blank) for blank in (torch.nan, 0)[: 1 + (reading.levels is not None)])
        else:
            yield Gap(range(sparse, sparse := sparse + sparse_width), 0, sparse=True)


def unseen_levels(schema: Schema, x: Inputs) -> Tensor:
    """Whether each row has a level of a category, or a text, of which the fit has seen nothing."""
    marks = (gap.marks(x) for gap in _gaps(schema) if gap.blank == 0)
    return reduce(torch.logical_or, marks, dense_part(x).new_zeros(len(x), dtype=torch.bool))
