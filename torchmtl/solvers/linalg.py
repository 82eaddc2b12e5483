"""Cholesky factorisation with a stated jitter policy, and inverses that use the factor's triangular shape."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

JITTERS = (0.0, 1e1, 1e3, 1e5, 1e7)  # in units of the largest diagonal entry times the dtype's precision
_LEAF = 160  # below this size, recursion costs more than it saves
_PANEL = 96  # columns of a symmetric product that are formed at once


class FactorisationError(ValueError):
    """A matrix that should be positive definite is not."""


def cholesky_or_nan(upper: Tensor) -> Tensor:
    """The lower factor of a matrix given by its upper triangle, in its place, without waiting for the device.

    Where a factorisation fails, the factor's diagonal is NaN.
    """
    failed = upper.new_empty(upper.shape[:-2], dtype=torch.int32)
    factor, failed = torch.linalg.cholesky_ex(upper.mT, out=(upper.mT, failed))
    factor.diagonal(0, -2, -1).masked_fill_(failed.bool().unsqueeze(-1), torch.nan)
    return factor


def try_cholesky(upper: Tensor) -> Tensor | None:
    """The lower factor of a matrix given by its upper triangle, or None. Overwrites it unless it has a graph."""
    if not upper.requires_grad:
        factor = cholesky_or_nan(upper)
    else:
        factor, failed = torch.linalg.cholesky_ex(upper.triu() + upper.triu(1).mT)
        if failed.any():
            return None
    return factor if factor.diagonal(0, -2, -1).isfinite().all() else None


def cholesky(build: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """The lower factor of the matrix whose upper triangle `build()` makes, and the jitter that it needed.

    No jitter is added unless the plain factorisation fails, and then a warning gives the amount.
    """
    for level in JITTERS:
        upper, jitter = build(), 0.0
        if level:
            diagonal = upper.diagonal(0, -2, -1)
            jitter = min(level * torch.finfo(upper.dtype).eps, 1e-3) * diagonal.max().item()
            diagonal.add_(jitter)
        factor = try_cholesky(upper)
        if factor is not None:
            if jitter:
                warnings.warn(f"The ridge is too small for this kernel, so {jitter:.1e} was added.", stacklevel=2)
            return factor, jitter
        del upper
    raise FactorisationError(
        "The kernel matrix is not positive definite, even with jitter. Check that the kernel and the task matrix are "
        "valid and finite, standardise the features, or raise the ridge."
    )


def cholesky_solve(factor: Tensor, y: Tensor) -> Tensor:
    """(L Lᵀ)⁻¹ y for a vector or a matrix y. Unlike `torch.cholesky_solve`, it does not copy the factor."""
    vector = y.ndim < factor.ndim
    half = torch.linalg.solve_triangular(factor, y.unsqueeze(-1) if vector else y, upper=False)
    solution = torch.linalg.solve_triangular(factor.mT, half, upper=True)
    return solution.squeeze(-1) if vector else solution


def inverse_diagonal(factor: Tensor) -> Tensor:
    """The diagonal of (L Lᵀ)⁻¹, from column blocks of L⁻¹."""
    size = factor.shape[-1]
    step = max(_LEAF, size // 12)
    parts = []
    for start in range(0, size, step):
        unit = torch.eye(size - start, min(step, size - start), dtype=factor.dtype, device=factor.device)
        columns = torch.linalg.solve_triangular(factor[..., start:, start:], unit, upper=False)
        parts.append(columns.square().sum(-2))
    return torch.cat(parts, -1)


def inverse(factor: Tensor) -> Tensor:
    """(L Lᵀ)⁻¹, with no graph."""
    return torch.cholesky_inverse(factor).mT


def inverted_factor(factor: Tensor) -> Tensor:
    """L⁻¹. Products with the inverse of a small factor are quicker than solves."""
    return torch.linalg.solve_triangular(factor, torch.diag(factor.new_ones(factor.shape[-1])), upper=False)


def keeps_single_precision(like: Tensor) -> bool:
    """Whether float32 is worth using there, and its products are not rounded further, as under autocast."""
    probe = torch.full((64, 64), 1 + 2**-15, dtype=torch.float32, device="cpu")
    return like.is_cpu and bool((probe @ probe)[0, 0] > 64)


def add_upper_square(total: Tensor, z: Tensor, sign: int) -> None:
    """Add sign·ZᵀZ to the upper triangle of `total`, in about half the operations of the whole product."""
    step = _PANEL if z.is_cpu else max(_PANEL, len(total))
    for start in range(0, len(total), step):
        total[start : start + step, start:].addmm_(z[:, start : start + step].T, z[:, start:], alpha=sign)
