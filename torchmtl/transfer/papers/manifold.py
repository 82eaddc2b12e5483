"""Neighbour graphs, and regression that is smooth on them: the parts of `OptDA`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.inputs import Inputs
from torchmtl.rows import Rows
from torchmtl.transfer.papers.programme import Whole, best_weights
from torchmtl.transfer.papers.ridge import least
from torchmtl.transfer.papers.similarity import squared_distances

LARGEST_GRAPH = 5_000


def laplacian(x: Inputs, neighbours: int) -> Tensor:
    """I - D^(-1/2)·W·D^(-1/2), where W joins two rows if either is among the other's nearest.

    Unlike those of D - W, its eigenvalues are at most 2 on any graph, so a penalty on it does not grow with the
    neighbours. But it does not vanish on constants, so centre what it is applied to.
    """
    distances = squared_distances(x, x).fill_diagonal_(torch.inf)
    nearest = distances.topk(min(neighbours, len(x) - 1), largest=False).indices
    joined = torch.zeros_like(distances).scatter_(1, nearest, 1)
    joined = joined.maximum(joined.T)
    root = joined.sum(1).rsqrt()
    return (-joined * root * root[:, None]).fill_diagonal_(1)


def smoothest_mixture(guesses: Tensor, graph: Tensor) -> Tensor:
    """β ≥ 0 with Σβ = 1 that minimises βᵀHᵀLHβ, where H holds each source's centred predictions as a column."""
    centred = guesses - guesses.mean()
    values, vectors = torch.linalg.eigh(centred.T @ graph @ centred)
    roughness = (vectors * values.clamp_min(0)) @ vectors.T  # rounding can leave it indefinite
    share = torch.ones_like(values) / len(values)
    return share * best_weights(Whole(roughness), 0 * share, share, 0.0)


def fit(
    gram: Tensor, graph: Tensor, penalty: float, rows: Rows, labelled: int, thetas: Sequence[float]
) -> dict[str, Any]:
    """α = (JK + cγ_A·I + c·graph·K)⁻¹J(y - ȳ) with c = tr J, at the θ that best predicts held-out labelled rows."""
    smoothing = graph @ gram
    smoothing.diagonal().add_(penalty)
    fits, errors = [], []
    for theta in thetas:
        weight = torch.cat([rows.weight[:labelled], theta * rows.weight[labelled:]])
        mean = replace(rows, weight=weight).mean(rows.y)
        sides = torch.cat([(weight * (rows.y - mean))[:, None], torch.diag(weight)[:, :labelled]], 1)
        solved = torch.linalg.solve(weight[:, None] * gram + weight.sum() * smoothing, sides)
        fitted = gram[:labelled] @ solved
        residual = (rows.y[:labelled] - mean - fitted[:, 0]) / (1 - fitted[:, 1:].diagonal())
        errors.append(rows[:labelled].mean(residual.square()))
        fits.append({"theta": theta, "mean": mean, "alpha": solved[:, 0].clone()})
    return fits[least(torch.stack(errors))[0]]
