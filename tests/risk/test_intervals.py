import math

import numpy as np
import pytest
import torch
from scipy import stats

from torchmtl import risk


@pytest.mark.parametrize(
    ("n", "law"), [(2, stats.norm), (5, stats.norm), (29, stats.norm), (30, stats.t(2)), (200, stats.t(2))]
)
@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_cover_as_asked_whatever_the_scale(n, law, coverage):
    draws = torch.tensor(7 * law.rvs(size=(1500, n), random_state=0))
    reach = np.array([risk.interval_multiplier(scores, coverage) for scores in draws])
    assert np.mean(2 * law.cdf(reach / 7) - 1) == pytest.approx(coverage, abs=0.012)


@pytest.mark.parametrize("n", [0, 1, 10, 30, 500])
def test_more_coverage_is_always_wider(n):
    scores = torch.tensor(stats.t(2).rvs(size=n, random_state=1))
    reach = [risk.interval_multiplier(scores, level) for level in (0.001, 0.1, 0.5, 0.9, 0.97, 0.99, 0.999, 0.99999)]
    assert (np.diff([0, *reach, math.inf]) > 0).all()


def test_one_more_score_never_moves_the_interval_abruptly():
    """Uniform scores, for which the Student-t and the conformal rule differ by a third at 99%."""
    reach = [risk.interval_multiplier(torch.linspace(-1, 1, n), 0.99) for n in range(15, 40)]
    assert np.abs(np.diff(np.log(reach))).max() < 0.05


@pytest.mark.parametrize("coverage", [0, 1, 90, math.nan, "0.9"])
def test_coverage_is_a_fraction(coverage):
    with pytest.raises(ValueError, match="such as 0.9"):
        risk.interval_multiplier(torch.ones(5), coverage)


def test_interval_score_charges_width_and_misses():
    score = risk.interval_score(torch.zeros(3), torch.ones(3), torch.tensor([-1, 0.5, 3]), 0.9)
    assert score.tolist() == pytest.approx([21, 1, 41])
