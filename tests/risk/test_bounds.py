import math

import numpy as np
import pytest

import torchmtl as tm
from tests import reference
from torchmtl import risk


def test_task_factors_match_their_closed_forms():
    T, s, p = 5, 0.1, 0.7
    theta, t = math.acosh(1 + s / (2 * p)), np.arange(1, T + 1)
    temporal = np.cosh((t - 0.5) * theta) * np.cosh((T - t + 0.5) * theta) / (p * np.sinh(theta) * np.sinh(T * theta))
    np.testing.assert_allclose(risk.task_factors(tm.Independent(T, s)), 10)
    np.testing.assert_allclose(risk.task_factors(tm.CentralOffset(T, s, p)), 3)
    np.testing.assert_allclose(risk.task_factors(tm.Pairwise(T, s, p)), (s + p) / (s * (s + T * p)))
    np.testing.assert_allclose(risk.task_factors(tm.Temporal(T, s, p)), temporal)
    np.testing.assert_allclose(risk.task_factors(tm.Graph(np.eye(T, k=1) + np.eye(T, k=-1), s, p)), temporal)


@pytest.mark.parametrize(
    ("penalty", "rows", "value"), [(1, 50, 6.6), (1, 1000, 1.4), (1e-2, 50, 587), (1e-4, 1000, 1.25e4)]
)
def test_the_printed_gap_has_known_values_and_says_when_it_is_vacuous(penalty, rows, value):
    gap = risk.krr_gap(penalty, rows, label_bound=1, safe=False)
    assert float(gap) == pytest.approx(value, rel=0.02)
    assert gap.vacuous == (value > 4) == ("vacuous" in str(gap))


def test_a_fitted_model_gives_the_formulas():
    X, y, task = reference.related_tasks(8, 3)
    relation = tm.Temporal(4, 0.5, 1.0)
    table = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf"), relation)).fit(X, y, task).bounds(delta=0.1)
    B, M = np.abs(y).max(), risk.task_factors(relation).numpy()
    sigma = B * (2 + M.max() ** 0.5)
    for gap, factor, rows in [(table.overall, M.max(), 24), (table.tasks[1], M[1], 8)]:
        beta = sigma**2 * factor / 48
        assert gap.value == pytest.approx(2 * beta + (4 * rows * beta + sigma**2 / 4) * (np.log(10) / 2 / rows) ** 0.5)
    assert list(table.tasks) == [0, 1, 2]
    for line, gap in zip(str(table).splitlines()[1:], [*table.tasks.values(), table.overall], strict=False):
        assert ("vacuous" in line) == (gap.value > 4 * B**2)


def test_series_rates():
    assert risk.series_exponent(2) == pytest.approx(0.8)
    assert risk.series_exponent([2, 2]) == pytest.approx(2 / 3)
    assert risk.transfer_exponent(1, 4, 1.1) / 2 == pytest.approx(0.367, abs=1e-3)
    needed = risk.source_growth_needed([1] * 3, [4] * 3)
    assert needed == pytest.approx(4 * (2 + 3) / (8 + 3))
    assert risk.transfer_exponent([1] * 3, [4] * 3, needed) == pytest.approx(risk.series_exponent([4] * 3))
    assert risk.transfer_wins(1, 4, 1.1)
    assert not any(risk.transfer_wins(*case) for case in [(1, 4, 1), (2, 2, 3), (2, 1, 3)])


def gap(penalty, n, B=1):
    sigma = B * (2 + penalty**-0.5)
    return sigma**2 / (penalty * n) + (2 * sigma**2 / penalty + sigma**2 / 4) * math.sqrt(math.log(20) / (2 * n))


def test_transfer_bounds_term_by_term():
    alone = risk.no_transfer_bound(0.1, 0.25, 10, label_bound=1)
    assert alone.value == pytest.approx(0.1 + gap(0.25, 10))
    assert risk.residual_bound(0.1, 0.25, 10, label_bound=1, source_bound=2).value == pytest.approx(
        0.1 + gap(0.25, 10, B=3)
    )
    sizes = {"source_rows": 100, "target_rows": 10, "label_bound": 1}
    offset = risk.offset_bound(
        source_risk=0.1, source_penalty=0.01, offset_risk=0.2, offset_penalty=0.25, offset_error=0.04, **sizes
    )
    assert list(offset.terms.values()) == pytest.approx([0.2, 2 * gap(0.01, 100), 0.4, 6.72, 2 * gap(0.25, 10)])
    cdm = risk.cdm_bound(mismatch=0.04, constant=2, embedding_penalty=0.01, penalty=0.25, **sizes)
    factor = 0.1 + 10**0.5
    assert [cdm.terms["mismatch"], cdm.terms["embedding"]] == pytest.approx([0.8, 8 * factor])
    assert cdm.value == pytest.approx(0.8 + 8 * factor + gap(0.25, 110))
    labels = risk.cdm_label_bound(mismatch=0.04, constant=2, penalty=0.01, target_rows=10)
    assert labels == pytest.approx((0.2 + 2 * factor) ** 2)
    both = risk.multi_source_bound([alone, offset], [0.75, 0.25])
    assert both.value == pytest.approx(0.75 * alone.value + 0.25 * offset.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: risk.krr_gap(0, 10, label_bound=1), "penalty must be"),
        (lambda: risk.krr_gap(1, 10, label_bound=1, delta=5), "delta"),
        (lambda: risk.krr_gap(1, 10, label_bound=math.nan), "label_bound must be"),
        (lambda: risk.uniform_stability(np.eye(2), [1, 2, 3], label_bound=1), "rows must be"),
        (lambda: risk.uniform_stability(np.eye(2), 3, label_bound=1, loss="mean"), "loss must be"),
        (lambda: risk.series_exponent([1, 0]), "smoothness"),
        (lambda: risk.multi_source_bound([risk.krr_gap(1, 10, label_bound=1)], [0.5]), "sum to 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
