"""The GPyTorch kernel k(x, x')·M[t, t']."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from torchmtl.kernels.relations import Relation


class MultiTaskKernel(Kernel):
    """k(x, x')·M[t, t'], where the last input column holds the task id t, an integer from 0 to T-1.

    Args:
        base_kernel: Any GPyTorch kernel. It sees every column but the last, and its own `active_dims` index those.
        relation: Gives the task matrix M.
        active_dims: The input columns to use; the last one listed is the task id.
    """

    def __init__(self, base_kernel: Kernel, relation: Relation, *, active_dims: Sequence[int] | None = None) -> None:
        if not isinstance(base_kernel, Kernel):
            raise TypeError(f"base_kernel must be a GPyTorch kernel such as RBFKernel(), got {base_kernel!r}.")
        if not isinstance(relation, Relation):
            raise TypeError(
                f"relation must be a torchmtl relation, got {type(relation).__name__}. "
                "Wrap a matrix in torchmtl.FixedRelation."
            )
        super().__init__(active_dims=None if active_dims is None else tuple(active_dims))
        self.base_kernel = base_kernel
        self.relation = relation

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if params.get("last_dim_is_batch"):
            raise ValueError("MultiTaskKernel does not support last_dim_is_batch: the last column is the task id.")
        s, t = (task_ids(x[..., -1], self.relation.num_tasks) for x in (x1, x2))
        matrix = self.relation.task_matrix.to(x1.dtype)
        base = to_dense(self.base_kernel(x1[..., :-1], x2[..., :-1], diag=diag, **params))
        return base * (matrix[s, t] if diag else matrix[s.unsqueeze(-1), t.unsqueeze(-2)])

    def __call__(self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, **params: Any) -> Any:
        if not diag:
            return super().__call__(x1, x2, **params)
        # Kernel.__call__ takes a batch of n diagonals of length n for one matrix, and drops a dimension.
        x2 = x1 if x2 is None else x2
        if self.active_dims is not None:
            x1, x2 = x1[..., self.active_dims], x2[..., self.active_dims]
        return self.forward(x1, x2, diag=True, **params)


def task_ids(values: Tensor, num_tasks: int) -> Tensor:
    """`values` as integer ids, refusing any that is not a whole number from 0 to `num_tasks` - 1."""
    ids = values.detach().to(torch.long)
    wrong = (ids != values) | (ids < 0) | (ids >= num_tasks)
    if wrong.any():
        raise ValueError(
            f"Task ids must be whole numbers from 0 to {num_tasks - 1}, got {values[wrong][0].item():g}. "
            "Leave the task column out of any normalisation; MultiTaskRegressor takes other labels."
        )
    return ids
