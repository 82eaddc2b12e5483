"""Why a prediction differs from that for a typical row, column by column.

The typical row is changed into the row to explain one column at a time, once from the left and once from the right. A
column gets the mean of its two steps. That is its Shapley value if columns interact in pairs at most.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmtl.data.schema import Schema
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import Inputs, SparseRows, dense_part
from torchmtl.progress import counted
from torchmtl.solvers.ragged import shuffled

if TYPE_CHECKING:
    import pandas as pd

MOST_NUMBERS = 20  # with steps of their own: a thousand rows then cost about a fit
_MIXED_ENTRIES = 2**20  # of the rows that are evaluated at once
_TYPICAL_ROWS = 20_000
_SAMPLE_STEPS = 4000  # rows times columns
_SAMPLE_ROWS = (30, 500)  # the least and the most


class Owners(NamedTuple):
    """The user's columns, and the position among them that each dense and each sparse encoded column has."""

    names: list[str]
    dense: list[int]
    sparse: list[int]

    @classmethod
    def of(cls, schema: Schema, x: Inputs) -> Owners:
        """A sparse matrix is one column, X."""
        if isinstance(x, SparseRows) and not schema.fields:
            return cls(["X"], [], [0] * x.sparse.shape[1])
        if not schema.fields:
            return cls(schema.names, schema.groups, [])
        dense, sparse = ([at for at, widths in enumerate(schema.widths) for _ in range(widths[k])] for k in (0, 1))
        return cls(list(schema.record), dense, sparse)


@dataclass(frozen=True)
class Explainer:
    """For one fit.

    Attributes:
        typical: The dense part of the typical row. Its sparse part is empty: no word, and no particular level.
        function: The fitted function of rows and their tasks, in the labels' units.
        sample: Some of the training rows.
    """

    owners: Owners
    typical: Tensor
    function: Callable[[Inputs, Tensor], Tensor]
    sample: Points

    @classmethod
    def of(cls, owners: Owners, known: Points, function: Callable[[Inputs, Tensor], Tensor]) -> Explainer:
        """A number or a date is typical at its median among the `known` rows, and a category at its commonest level."""
        dense = dense_part(known.x)[:: len(known) // _TYPICAL_ROWS + 1]
        typical, owner = dense.new_empty(dense.shape[1]), dense.new_tensor(owners.dense, dtype=torch.long)
        for block, into in zip(dense.split(sizes := owner.bincount().tolist(), 1), typical.split(sizes), strict=True):
            if block.shape[1] > 1 and ((block == 0) | (block == 1) | block.isnan()).all():
                into.copy_(block[(block.nan_to_num(0.0) @ block.nansum(0)).argmax()])
            elif block.shape[1]:
                into.copy_(block[block[:, 0].nanmedian(0).indices])
        count = min(max(_SAMPLE_ROWS[0], _SAMPLE_STEPS // len(owners.names)), _SAMPLE_ROWS[1])
        return cls(owners, typical, function, known[shuffled(len(known), known.task)[:count]])

    def typical_rows(self, like: Inputs, task: Tensor) -> tuple[tuple[Inputs, Tensor], Tensor]:
        """The typical row for each distinct task, with that task; and each of `task`'s position among them."""
        tasks, place = task.unique(return_inverse=True)
        nothing = torch.zeros(len(tasks), len(self.owners.names), dtype=torch.bool, device=task.device)
        return (self._mixed(like[torch.zeros_like(tasks)], nothing), tasks), place

    def effects(self, x: Inputs, task: Tensor, total: Tensor) -> Tensor:
        """Shape (rows, columns). Each row sums to its `total`, which is about the function's rise from the typical row.

        Of very many numbers, the weakest take one step together, and share it as their slopes in the sample suggest.
        """
        owner = task.new_tensor(self.owners.dense)
        numbers = (owner.bincount()[owner] == 1).nonzero()[:, 0]
        if len(numbers) <= MOST_NUMBERS:
            return _summing_to(total, self._walked(x, task))
        weak = numbers[self._sizes[owner[numbers]].argsort(stable=True)[: 1 - MOST_NUMBERS]]
        every = torch.arange(len(self.owners.names), device=task.device)
        steps, step = every.index_fill(0, owner[weak], -1).unique(return_inverse=True)
        dense, sparse = (step[part].tolist() for part in self.owners[1:])
        found = replace(self, owners=Owners([""] * len(steps), dense, sparse))._walked(x, task)
        known, asked = ((dense_part(rows) - self.typical)[:, weak].nan_to_num(0.0) for rows in (self.sample.x, x))
        slopes = ((known * self._in_sample[:, owner[weak]]).sum(0) / known.square().sum(0)).nan_to_num(0.0)
        return _summing_to(total, found[:, step].index_copy(1, owner[weak], _summing_to(found[:, 0], asked * slopes)))

    def importances(self) -> dict[str, float]:
        """Each column's share of the effects' mean absolute deviations in the sample."""
        return dict(zip(self.owners.names, (self._sizes / self._sizes.sum()).tolist(), strict=True))

    @property
    def _sizes(self) -> Tensor:
        return (self._in_sample - self._in_sample.mean(0)).abs().mean(0) + torch.finfo(self.typical.dtype).tiny

    @cached_property
    @torch.no_grad()
    def _in_sample(self) -> Tensor:
        return self._walked(self.sample.x, self.sample.task)

    def _walked(self, x: Inputs, task: Tensor) -> Tensor:
        """Each column's effect on the function, in bounded memory."""
        (typical, place), columns = self.typical_rows(x, task), len(self.owners.names)
        start, step = self.function(*typical)[place], _MIXED_ENTRIES // (columns * max(columns, len(self.typical))) + 1
        parts = [slice(first, first + step) for first in range(0, len(x), step)]
        return torch.cat([self._steps(x[rows], task[rows], start[rows]) for rows in counted(parts, len(parts))])

    def _steps(self, x: Inputs, task: Tensor, start: Tensor) -> Tensor:
        """Only the steps that change a row are evaluated, and the last of the second path is that of the first."""
        differs, columns = self._differs(x), len(self.owners.names)
        paths = torch.stack([differs, differs.flip(1)], 1)
        needed = paths.clone()
        needed[:, 1] &= paths[:, 1].cumsum(1) < differs.sum(1, keepdim=True)
        row, back, step = needed.nonzero().T
        order = torch.arange(columns, device=task.device)
        own = torch.where(back[:, None] > 0, order.flip(0), order) <= step[:, None]
        values = start[:, None, None].repeat(1, 2, columns + 1)
        if len(row):
            values[row, back, step + 1] = self.function(self._mixed(x[row], own), task[row])
        latest = torch.nn.functional.pad(paths * (order + 1), (1, 0)).cummax(2).values
        values[:, 1].scatter_(1, latest[:, 1, -1:], values[:, 0].gather(1, latest[:, 0, -1:]))
        forth, backwards = values.gather(2, latest).diff(dim=2).unbind(1)
        return (forth + backwards.flip(1)) / 2

    def _differs(self, x: Inputs) -> Tensor:
        dense = dense_part(x)
        apart = ~((dense == self.typical) | (dense.isnan() & self.typical.isnan()))
        owner = dense.new_tensor(self.owners.dense, dtype=torch.long)
        found = dense.new_zeros(len(x), len(self.owners.names)).index_add_(1, owner, apart.to(dense))
        if isinstance(x, SparseRows):
            row, column = self._entries(x)
            found[row.to(owner), column.to(owner)] = 1
        return found > 0

    def _mixed(self, x: Inputs, own: Tensor) -> Inputs:
        """Rows with their `own` values in some of the user's columns, and the typical row's in the others."""
        dense = dense_part(x).where(own[:, self.owners.dense], self.typical)
        if not isinstance(x, SparseRows):
            return dense
        sparse = x.sparse.copy()
        sparse.data *= own.cpu()[self._entries(x)].numpy()
        sparse.eliminate_zeros()
        return SparseRows(dense, sparse)

    def _entries(self, x: SparseRows) -> tuple[Tensor, Tensor]:
        """The row and the user's column of each entry of the sparse block."""
        row = np.arange(len(x)).repeat(np.diff(x.sparse.indptr))
        return torch.from_numpy(row), torch.from_numpy(np.asarray(self.owners.sparse)[x.sparse.indices])


def _summing_to(total: Tensor, parts: Tensor) -> Tensor:
    """The parts of each row share what it lacks by their size."""
    sizes = parts.abs() + ~parts.any(1, keepdim=True)
    return parts + (total - parts.sum(1))[:, None] * (sizes / sizes.sum(1, keepdim=True))


def distinct_name(ours: str, names: list[str]) -> str:
    """In brackets, if one of the user's columns has it."""
    return distinct_name(f"({ours})", names) if ours in names else ours


def as_frame(ours: dict[str, Tensor], names: list[str], effects: Tensor, X: object) -> pd.DataFrame:
    """With X's index, if it has one."""
    import pandas as pd

    values = torch.column_stack([*ours.values(), effects]).cpu().numpy()
    columns = [*(distinct_name(name, names) for name in ours), *names]
    return pd.DataFrame(values, X.index if isinstance(X, pd.DataFrame | pd.Series) else None, columns)


def as_series(importances: dict[str, float]) -> pd.Series:
    import pandas as pd

    return pd.Series(importances, name="importance")
