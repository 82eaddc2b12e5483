"""Prediction intervals for any model, from its held-out residuals.

A *score* is a held-out residual over its standard deviation under the model. An interval is then
prediction ± `interval_multiplier(scores, coverage)` × the model's standard deviation of a new label.
"""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

RANKED = (20, 30)  # scores: a quantile of fewer is noisier than a Student-t one, and of more is safer


def check_coverage(coverage: float) -> float:
    if not isinstance(coverage, Real) or not 0 < coverage < 1:
        raise ValueError(f"coverage must lie strictly between 0 and 1, such as 0.9 for 90%; got {coverage!r}.")
    return float(coverage)


def check_levels(levels: Any) -> Tensor:
    try:
        values = torch.as_tensor(levels if isinstance(levels, Tensor) else np.array(levels, float), device="cpu")
    except (TypeError, ValueError):
        values = torch.empty(0, device="cpu")
    if values.ndim > 1 or not values.numel() or not ((values > 0) & (values < 1)).all():
        raise ValueError(f"levels must be numbers strictly between 0 and 1, such as [0.1, 0.5, 0.9]; got {levels!r}.")
    return values.double().flatten()


def student_t(coverage: float, dof: float) -> float:
    """The q for which a Student-t variable lies in [-q, q] with probability `coverage`."""
    return float(stdtrit(dof, (1 + coverage) / 2))


def std_multiplier(scores: Tensor) -> float:
    """The factor that gives the scores a mean square of 1. With no scores it is 1: the model is taken at its word."""
    return math.sqrt(scores.square().mean()) if len(scores) else 1.0


def reliance(count: int) -> float:
    """How far that many scores can speak for themselves: 0 up to 20, and rising evenly to 1 at 30."""
    return min(max((count - RANKED[0]) / (RANKED[1] - RANKED[0]), 0.0), 1.0)


def interval_multiplier(scores: Tensor, coverage: float, *, spread: float | None = None) -> float:
    """The q for which a new score lies in [-q, q] with probability `coverage`. It grows with `coverage`.

    This is the conformal quantile: the absolute score of rank (n + 1)·coverage, interpolated. Past the largest score
    it goes on as a Student-t quantile does. With few scores it gives way to their `spread`, by default their root mean
    square, times the Student-t quantile on n degrees of freedom, which is exact for independent normal scores.
    """
    coverage, weight = check_coverage(coverage), reliance(len(scores))
    normal = (std_multiplier(scores) if spread is None else spread) * student_t(coverage, max(len(scores), 1))
    return (1 - weight) * normal + weight * _conformal(scores, coverage) if weight else normal


def _conformal(scores: Tensor, coverage: float) -> float:
    n = len(scores)
    sizes, rank = scores.abs(), (n + 1) * coverage
    if rank >= n:
        return sizes.max().item() * student_t(coverage, n) / student_t(n / (n + 1), n)
    below = sizes.kthvalue(int(rank)).values.item() if rank >= 1 else 0.0
    return below + rank % 1 * (sizes.kthvalue(int(rank) + 1).values.item() - below)


def interval_score(lower: Tensor, upper: Tensor, y: Tensor, coverage: float) -> Tensor:
    """Per row, the width plus 2/(1 - coverage) times the distance by which y is missed. Lower is better."""
    missed = (lower - y).clamp_min(0) + (y - upper).clamp_min(0)
    return upper - lower + 2 / (1 - check_coverage(coverage)) * missed
