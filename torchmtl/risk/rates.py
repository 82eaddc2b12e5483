"""Rates of the orthogonal-series estimators ([IJCAI16] section 4), as exponents e of the *squared* risk O(n^-e).

A smoothness is one number γ_i per input dimension, or one number in one dimension; γ⁻¹ = Σ 1/γ_i.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchmtl.risk.bounds import require_positive


def series_exponent(smoothness: float | Sequence[float]) -> float:
    """Lemma 4.1: 2/(2 + γ⁻¹), for one function learned from its own rows."""
    values = torch.as_tensor(smoothness, dtype=torch.float64)
    if not values.numel() or not (values > 0).all():
        raise ValueError(f"A smoothness must be above 0 in every dimension, got {smoothness}.")
    return 2 / (2 + values.reciprocal().sum().item())


def transfer_exponent(source: float | Sequence[float], offset: float | Sequence[float], growth: float) -> float:
    """Theorem 4.3, as an exponent of the target's rows n₁, when the source has n₀ = n₁^`growth`.

    The squared risk is O(n₀^(-2/(2+γ⁻¹)) + (1/n₁ + 1/n₀)^(2/(2+ν⁻¹))), and the slower term decides.

    Args:
        source: The smoothness γ of the source function.
        offset: The smoothness ν of the target minus the source.
    """
    require_positive(growth=growth)
    return min(growth * series_exponent(source), min(growth, 1) * series_exponent(offset))


def transfer_wins(source: float | Sequence[float], offset: float | Sequence[float], growth: float) -> bool:
    """Whether transfer converges strictly faster than the target alone: the offset is smoother, and `growth` > 1."""
    return transfer_exponent(source, offset, growth) > min(series_exponent(source), series_exponent(offset))


def source_growth_needed(source: float | Sequence[float], offset: float | Sequence[float]) -> float:
    """The least growth at which transfer reaches the offset's own rate: ν(2τ+d)/(τ(2ν+d)) in the isotropic case."""
    return max(1.0, series_exponent(offset) / series_exponent(source))
