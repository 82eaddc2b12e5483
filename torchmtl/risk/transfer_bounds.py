"""The bounds of [UAI15] on the target's risk, term by term and in corrected form.

Each `*_penalty` is a λ of mean((y - f)²) + λ‖f‖², which is a ridge over its number of rows. `label_bound`, `kappa`,
`delta` and `safe` are as in `torchmtl.risk.bounds`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torchmtl.risk.bounds import Bound, krr_gap, lipschitz, require_positive


def no_transfer_bound(
    empirical_risk: float,
    penalty: float,
    rows: int,
    *,
    label_bound: float,
    kappa: float = 1.0,
    delta: float = 0.05,
    safe: bool = True,
) -> Bound:
    """Theorem 1, for KRR on the target's labels alone: R ≤ R_emp + gap(λ, n_l)."""
    require_positive(empirical_risk=empirical_risk, zero=True)
    gap = krr_gap(penalty, rows, label_bound=label_bound, kappa=kappa, delta=delta, safe=safe)
    return Bound({"empirical risk": empirical_risk, **gap.terms}, gap.largest_loss)


def residual_bound(
    empirical_risk: float,
    penalty: float,
    rows: int,
    *,
    label_bound: float,
    source_bound: float,
    kappa: float = 1.0,
    delta: float = 0.05,
    safe: bool = True,
) -> Bound:
    """A computable bound for Offset: given the source, the residuals are i.i.d. labels of size B + sup|f_s|.

    Args:
        empirical_risk: Of the offset, on the target's labels.
        source_bound: sup|f_s|, the largest size of the source model's predictions.
    """
    require_positive(label_bound=label_bound, source_bound=source_bound, zero=True)
    size = label_bound + source_bound
    bound = no_transfer_bound(empirical_risk, penalty, rows, label_bound=size, kappa=kappa, delta=delta, safe=safe)
    return Bound(bound.terms, 4 * label_bound**2)


def offset_bound(
    *,
    source_risk: float,
    source_penalty: float,
    source_rows: int,
    offset_risk: float,
    offset_penalty: float,
    target_rows: int,
    offset_error: float,
    label_bound: float,
    kappa: float = 1.0,
    delta: float = 0.05,
    safe: bool = True,
) -> Bound:
    """Eq 16 to 18: R ≤ 2[R_emp,s + gap(λ_s, m)] + 2[R_emp,o + P + gap(λ_o, n_l)], with probability 1 - 2δ.

    P = σκ√(σD/λ_o) + σD. The paper leaves out the division by λ_o.

    Args:
        source_risk: The source model's empirical risk.
        offset_risk: The offset model's empirical risk.
        offset_error: D, the mean absolute error of the source model at the target's inputs. It can only be estimated.
    """
    require_positive(source_risk=source_risk, offset_risk=offset_risk, offset_error=offset_error, zero=True)
    source, offset = (
        krr_gap(penalty, rows, label_bound=label_bound, kappa=kappa, delta=delta, safe=safe)
        for penalty, rows in ((source_penalty, source_rows), (offset_penalty, target_rows))
    )
    sigma = lipschitz(label_bound, 1 / offset_penalty, kappa=kappa, safe=safe)
    terms = {
        "source risk": source_risk,
        "source gap": source.value,
        "offset risk": offset_risk,
        "offset error": sigma * kappa * math.sqrt(sigma * offset_error / offset_penalty) + sigma * offset_error,
        "offset gap": offset.value,
    }
    return Bound({name: 2 * value for name, value in terms.items()}, source.largest_loss)


def cdm_label_bound(*, mismatch: float, constant: float, penalty: float, target_rows: int, kappa: float = 1.0) -> float:
    """Section 4.2.1: (εκ + C(√λ + 1/√(n_l·λ)))² bounds the mean squared error of the transformed labels.

    Args:
        mismatch: L = ε², the matching loss that is left, with a linear output kernel.
        constant: C. It comes from an asymptotic rate and has no known value.
    """
    return sum(_matching(mismatch, constant, penalty, target_rows, kappa)) ** 2


def cdm_bound(
    *,
    mismatch: float,
    constant: float,
    embedding_penalty: float,
    penalty: float,
    source_rows: int,
    target_rows: int,
    label_bound: float,
    kappa: float = 1.0,
    delta: float = 0.05,
    safe: bool = True,
) -> Bound:
    """Theorem 2: R - R_emp ≤ 4B(εκ + C(√λ_c + 1/√(n_l·λ_c))) + gap(λ_t, m + n_l).

    This is no certificate: its proof treats the transformed labels as true ones, and C is unknown.

    Args:
        mismatch: L = ε², the matching loss that is left, with a linear output kernel.
        constant: C.
        embedding_penalty: λ_c, of the conditional embeddings.
        penalty: λ_t, of the final fit.
    """
    require_positive(source_rows=source_rows)
    left, embedding = _matching(mismatch, constant, embedding_penalty, target_rows, kappa)
    gap = krr_gap(penalty, source_rows + target_rows, label_bound=label_bound, kappa=kappa, delta=delta, safe=safe)
    terms = {"mismatch": 4 * label_bound * left, "embedding": 4 * label_bound * embedding, **gap.terms}
    return Bound(terms, gap.largest_loss)


def _matching(mismatch: float, constant: float, penalty: float, target_rows: int, kappa: float) -> tuple[float, float]:
    require_positive(mismatch=mismatch, constant=constant, kappa=kappa, zero=True)
    require_positive(penalty=penalty, target_rows=target_rows)
    return math.sqrt(mismatch) * kappa, constant * (math.sqrt(penalty) + 1 / math.sqrt(target_rows * penalty))


def multi_source_bound(bounds: Sequence[Bound], weights: Sequence[float]) -> Bound:
    """Section 6: by Jensen's inequality, a weighted average of models has R ≤ Σ_s w_s·bound_s.

    It holds when all of the sources' bounds do, so their δ add up.
    """
    shares = [float(weight) for weight in weights]
    if len(shares) != len(bounds) or not abs(sum(shares) - 1) < 1e-6 or min(shares) < 0:
        raise ValueError(f"weights must be {len(bounds)} numbers of at least 0 that sum to 1, got {shares}.")
    terms = {f"source {index}": share * bounds[index].value for index, share in enumerate(shares)}
    return Bound(terms, max(bound.largest_loss for bound in bounds))
