import math

import numpy as np
import pytest
import torch
from scipy import stats

from torchmtl import risk


def pairs(n, ratio, draws=400):
    common, a, b = torch.tensor(np.random.default_rng(0).standard_normal((3, draws, n)))
    return zip(ratio * (common + a), common + b, strict=True)


@pytest.mark.parametrize("n", [4, 10, 100])
def test_equal_models_are_seldom_told_apart(n):
    verdicts = [risk.gain(*pair).verdict for pair in pairs(n, 1)]
    assert max(verdicts.count("helped"), verdicts.count("hurt")) <= 0.07 * len(verdicts)


@pytest.mark.parametrize(("ratio", "verdict"), [(0.4, "helped"), (2.5, "hurt")])
def test_a_large_difference_shows_in_ten_rows(ratio, verdict):
    gains = [risk.gain(*pair) for pair in pairs(10, ratio)]
    assert np.mean([gain.verdict == verdict for gain in gains]) > 0.7
    assert 0.86 < np.mean([gain.low < 1 - ratio < gain.high for gain in gains]) < 0.96


def test_the_interval_is_a_jackknife_over_groups():
    rng = np.random.default_rng(1)
    shared, alone, weight, groups = rng.normal(size=30), rng.normal(size=30), rng.random(30), np.arange(30) % 6 * 3

    def log_ratio(keep):
        return np.log(weight[keep] @ shared[keep] ** 2 / (weight[keep] @ alone[keep] ** 2)) / 2

    error = np.std([log_ratio(groups != group) for group in set(groups)]) * 5**0.5
    expected = 1 - np.exp(log_ratio(groups >= 0) + stats.t(5).ppf(0.95) * error * np.array([0, 1, -1]))
    shared, alone, weight, groups = map(torch.tensor, (shared, alone, weight, groups))
    assert risk.gain(shared, alone, weight=weight, groups=groups) == pytest.approx(expected)


def test_trifles_and_degenerate_rows_give_no_verdict():
    ones = torch.ones(50, dtype=torch.float64)
    for shared, alone in [(0.999 * ones, ones), (0 * ones, 0 * ones), (ones[:2] / 9, ones[:2]), (ones[:0], ones[:0])]:
        assert risk.gain(shared, alone).verdict == "no clear difference"
    assert math.isnan(risk.gain(ones[:0], ones[:0]).value)
    assert risk.gain(0 * ones, ones).verdict == "helped"
