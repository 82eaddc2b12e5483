"""Kernel inputs: a dense tensor, or dense columns beside sparse ones that are never made dense."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class SparseRows:
    """Rows with a dense block (possibly of no columns) and a sparse one, which stays on the host."""

    dense: Tensor
    sparse: csr_array

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, index: Tensor | slice) -> SparseRows:
        return SparseRows(self.dense[index], self.sparse[index if isinstance(index, slice) else index.cpu().numpy()])

    def inner(self, other: SparseRows) -> Tensor:
        """Inner products of the sparse blocks, shape (len(self), len(other))."""
        return torch.from_numpy((self.sparse @ other.sparse.T).toarray()).to(self.dense)

    def squared_norms(self) -> Tensor:
        """Squared length of each row's sparse block."""
        return torch.from_numpy(self.sparse.power(2).sum(axis=1)).to(self.dense)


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
