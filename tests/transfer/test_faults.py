"""Small inputs that mislead a plain transfer model or its report, all with the default settings."""

import numpy as np

import torchmtl as tm


def test_transfer_survives_one_mistyped_label():
    rng = np.random.default_rng(0)
    source, target = rng.uniform(0, 6, 150), rng.uniform(0, 6, 30)
    y = np.sin(2 * target) + 0.5 + 0.1 * rng.normal(size=30) + 8 * (np.arange(30) == 7)
    model = tm.TransferRegressor().fit(source, np.sin(2 * source) + 0.1 * rng.normal(size=150), target, y)
    errors = model.predict(source).numpy() - (np.sin(2 * source) + 0.5)
    assert np.sqrt(np.mean(errors**2)) < 0.15


def test_a_source_of_noise_did_not_help():
    def helped(rng):
        W, b, a = 1.5 * rng.normal(size=(2, 30)), rng.uniform(0, 6.28, 30), rng.normal(size=30) / 4
        source, target = rng.uniform(-2, 2, (80, 2)), rng.uniform(-2, 2, (60, 2))
        y = np.cos(target @ W + b) @ a + 0.2 * rng.normal(size=60)
        return tm.TransferRegressor().fit(source, rng.normal(size=80), target, y).report().verdict == "helped"

    assert sum(helped(np.random.default_rng(seed)) for seed in range(60)) <= 6  # 3 are to be expected
