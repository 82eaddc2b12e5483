"""Kernel inputs: a dense tensor, or dense columns beside sparse ones that are never made dense."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class SparseRows:
    """Rows with a dense block (possibly of no columns) and a sparse one, which stays on the host.

    The dense block may have a leading batch dimension. The sparse one then holds its members' rows in order.
    """

    dense: Tensor
    sparse: csr_array

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, index: Tensor | slice) -> SparseRows:
        """Of rows without a batch dimension. A matrix of positions gives a batch."""
        rows = index if isinstance(index, slice) else index.flatten().cpu().numpy()
        return SparseRows(self.dense[index], self.sparse[rows])

    def inner(self, other: SparseRows) -> Tensor:
        """Inner products of the sparse blocks, shape (..., rows, the other's rows)."""
        *batch, rows, _ = self.dense.shape
        if not batch:
            return torch.from_numpy((self.sparse @ other.sparse.T).toarray()).to(self.dense)
        from scipy.sparse import csr_array

        # Each member's columns are numbered apart, so that one product serves all and members do not meet.
        parts, length = (self.sparse, other.sparse), other.dense.shape[1]
        members = [np.arange(batch[0]).repeat(np.diff(p.indptr[:: p.shape[0] // batch[0]])) for p in parts]
        keys = np.concatenate([member * p.shape[1] + p.indices for member, p in zip(members, parts, strict=True)])
        used, columns = np.unique(keys, return_inverse=True)
        left, right = (
            csr_array((p.data, own, p.indptr), shape=(p.shape[0], len(used)))
            for p, own in zip(parts, np.split(columns, [len(members[0])]), strict=True)
        )
        product = left @ right.T
        folded = csr_array((product.data, product.indices % length, product.indptr), shape=(left.shape[0], length))
        return torch.from_numpy(folded.toarray()).to(self.dense).view(*batch, rows, length)

    def squared_norms(self) -> Tensor:
        """Squared length of each row's sparse block."""
        sizes = np.diff(self.sparse.indptr)
        norms = np.bincount(np.arange(len(sizes)).repeat(sizes), self.sparse.data**2, len(sizes))
        return torch.from_numpy(norms).to(self.dense).view(self.dense.shape[:-1])


Inputs: TypeAlias = Tensor | SparseRows


def as_inputs(dense: Tensor, sparse: csr_array | None) -> Inputs:
    return dense if sparse is None else SparseRows(dense, sparse)


def dense_part(x: Inputs) -> Tensor:
    return x.dense if isinstance(x, SparseRows) else x


def stack(a: Inputs, b: Inputs) -> Inputs:
    """The rows of `a`, then those of `b`."""
    dense = torch.cat([dense_part(a), dense_part(b)])
    if isinstance(a, SparseRows) and isinstance(b, SparseRows):
        from scipy.sparse import vstack

        return SparseRows(dense, vstack([a.sparse, b.sparse], format="csr"))
    return dense


def copied(x: Inputs) -> Inputs:
    return SparseRows(x.dense.clone(), x.sparse.copy()) if isinstance(x, SparseRows) else x.clone()


def same_rows(a: Inputs, b: Inputs) -> bool:
    """Of one encoding. A missing value equals another."""
    left, right = dense_part(a), dense_part(b)
    if left.shape != right.shape or not ((left == right) | (left.isnan() & right.isnan())).all():
        return False
    return not (isinstance(a, SparseRows) and isinstance(b, SparseRows) and (a.sparse != b.sparse).nnz)


def inputs_state(x: Inputs) -> dict[str, Any]:
    """`x` as detached copies in a plain dictionary."""
    state: dict[str, Any] = {"dense": dense_part(x).detach().clone()}
    if isinstance(x, SparseRows):
        state["sparse"] = [torch.tensor(part) for part in (x.sparse.data, x.sparse.indices, x.sparse.indptr)]
        state["columns"] = int(x.sparse.shape[1])
    return state


def inputs_from_state(state: dict[str, Any]) -> Inputs:
    if "sparse" not in state:
        return state["dense"]
    from scipy.sparse import csr_array

    parts = tuple(part.cpu().numpy() for part in state["sparse"])
    matrix = csr_array(parts, shape=(len(state["dense"]), state["columns"]))
    matrix.check_format()  # SciPy's routines trust the indices
    return SparseRows(state["dense"], matrix)
