"""Offset, series, multi-source and the baselines against literal NumPy transcriptions."""

from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import softmax

import torchmtl as tm
from tests.reference import rbf
from tests.transfer.problems import draw, problem, refits, ridge_fit, wave
from torchmtl import risk
from torchmtl.rows import Rows
from torchmtl.transfer import baselines
from torchmtl.transfer.papers import manifold
from torchmtl.transfer.papers.ridge import held_out

Xs, ys, Xt, yt, X, _ = problem()
NAMES = np.repeat(["a", "b"], 20)
ROWS = {"a": slice(20), "b": slice(20, 40)}
FIXED = {"kernel": tm.base_kernel("rbf", 0.5), "ridge": 0.1}
OFFSET = {**FIXED, "offset_kernel": tm.base_kernel("rbf", 2.0), "offset_ridge": 0.05}


def offset_parts(Xs, ys, Xt=Xt, yt=yt, weight=None):
    base = ridge_fit(Xs, ys, 0.5, 0.1, weight)
    return base, ridge_fit(Xt, yt - base(Xt), 2.0, 0.05)


def offset_sum(*rows, **options):
    base, offset = offset_parts(*rows, **options)
    return lambda new: base(new) + offset(new)


def test_offset_sum_and_four_steps():
    base, offset = offset_parts(Xs, ys)
    model = tm.OffsetTransfer(**OFFSET).fit(Xs, ys, Xt, yt)
    assert_allclose(model.predict(X), base(X) + offset(X), atol=1e-8)
    assert_allclose(model.predict_offset(X), offset(X), atol=1e-8)
    final = ridge_fit(np.r_[Xs, Xt], np.r_[ys + offset(Xs), yt], 0.5, 0.3)
    model = tm.OffsetTransfer(**OFFSET, combine="refit", final_ridge=0.3).fit(Xs, ys, Xt, yt)
    assert_allclose(model.predict(X), final(X), atol=1e-8)


def test_a_wider_target_leaves_the_source_model_alone():
    wide = np.linspace(0, 8, 9)[:, None]
    source = baselines.SourceOnly().fit(Xs, ys)
    model = tm.OffsetTransfer().fit(Xs, ys, wide, source.predict(wide))
    assert_allclose(model.predict_offset(X), 0, atol=1e-9)
    assert_allclose(model.predict_source(X), source.predict(X), atol=1e-9)


def test_leave_one_out_equals_refits():
    weight, y = np.linspace(0.5, 3, len(yt)), yt + 100
    fast = held_out(torch.tensor(rbf(Xt, Xt)), Rows.of_one_task(*map(torch.tensor, (Xt, y, weight))), [0.1])[0]
    assert_allclose(fast, refits(lambda keep: ridge_fit(Xt[keep], y[keep], 1.0, 0.1, weight[keep]), Xt, y), atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        (baselines.TargetOnly, (Xt, yt)),
        (baselines.SourceOnly, (Xs, ys)),
        (baselines.Pooled, (np.r_[Xs, Xt], np.r_[ys, yt])),
    ],
)
def test_plain_baselines(kind, rows):
    assert_allclose(kind(**FIXED).fit(Xs, ys, Xt, yt).predict(X), ridge_fit(*rows, 0.5, 0.1)(X), atol=1e-8)


def cosine_fit(U, y, gamma, cutoff):
    indices = [a for a in product(range(12), repeat=U.shape[1]) if (np.array(a) ** (2 * gamma)).sum() <= cutoff**2]

    def basis(V):
        return np.stack([np.where(np.array(a) > 0, 2**0.5 * np.cos(np.pi * V * a), 1).prod(1) for a in indices], 1)

    coefficients = basis(U).T @ (y - y.mean()) / len(y)
    return lambda V: y.mean() + basis(V) @ coefficients


def test_series_in_two_dimensions():
    Xs, ys, Xt, yt, X, _ = problem(features=2)
    gamma = np.array([1.0, 1.5])
    base = cosine_fit(Xs / 4, ys, gamma, 5)
    offset = cosine_fit(Xt / 4, yt - base(Xt / 4), 2.0, 1.5)
    model = tm.SeriesTransfer(smoothness=gamma, cutoff=5, offset_cutoff=1.5, domain=(0, 4)).fit(Xs, ys, Xt, yt)
    assert_allclose(model.predict(X), base(X / 4) + offset(X / 4), atol=1e-10)


def test_series_cutoff_has_the_least_refit_error():
    Xs, ys, Xt, yt, *_ = problem(source=11, seed=3)
    U = Xs / 4
    errors = [(refits(lambda k, t=t: cosine_fit(U[k], ys[k], 1.0, t), U, ys) ** 2).sum() for t in range(11)]
    assert tm.SeriesTransfer(domain=(0, 4)).fit(Xs, ys, Xt, yt).source_series_.cutoff == np.argmin(errors) > 0


def test_series_maps_skewed_inputs_to_a_uniform_cube():
    Xs, ys, Xt, yt, X, y = problem(source=400, labels=10, target=lambda X: wave(X) + 3)
    assert np.mean((tm.SeriesTransfer().fit(np.exp(Xs), ys, np.exp(Xt), yt).predict(np.exp(X)).numpy() - y) ** 2) < 0.05


def test_series_refuses_a_huge_basis():
    with pytest.raises(ValueError, match="basis functions"):
        tm.SeriesTransfer(cutoff=50).fit(*problem(features=12)[:4])


def test_multi_source_weights():
    sources = [(Xs[ROWS[name]], ys[ROWS[name]]) for name in "ab"]
    members = [offset_sum(*rows) for rows in sources]
    printed = softmax([-((yt - f(Xt)) ** 2).sum() - 8**-0.5 / (0.05 / 8) for f in members])
    model = tm.MultiSourceTransfer(tm.OffsetTransfer(**OFFSET), weighting="printed").fit(Xs, ys, Xt, yt, NAMES)
    assert model.source_weights_ == pytest.approx(dict(zip("ab", printed, strict=True)))
    assert_allclose(model.predict(X), printed @ [f(X) for f in members], atol=1e-8)

    alone = baselines.TargetOnly(kernel=FIXED["kernel"]).fit(Xs, ys, Xt, yt)
    fits = [lambda k, rows=rows: offset_sum(*rows, Xt[k], yt[k]) for rows in sources]
    fits.append(lambda k: ridge_fit(Xt[k], yt[k], 0.5, alone.ridge_))
    weights = softmax([-4 * np.log((refits(fit, Xt, yt) ** 2).sum()) for fit in fits])
    model = tm.MultiSourceTransfer(tm.OffsetTransfer(**OFFSET)).fit(Xs, ys, Xt, yt, NAMES)
    assert_allclose([*model.source_weights_.values(), model.target_only_weight_], weights, atol=1e-8)
    assert_allclose(model.predict(X), weights @ [*(f(X) for f in members), alone.predict(X)], atol=1e-7)


def test_printed_weights_do_not_underflow():
    model = tm.MultiSourceTransfer(weighting="printed").fit(Xs, 1e4 * ys, Xt, 1e4 * yt, NAMES)
    assert sum(model.source_weights_.values()) == pytest.approx(1)


def test_kmm_solves_its_programme_and_weights_offset():
    shifted, m = np.random.default_rng(0).normal(3, 0.4, (30, 1)), len(ys)
    K, c = rbf(Xs, Xs, 0.5), m * rbf(Xs, np.r_[Xt, shifted], 0.5).mean(1)
    within = {"type": "ineq", "fun": lambda b: (1 - m**-0.5) ** 2 - (b.mean() - 1) ** 2}
    best = minimize(lambda b: b @ K @ b / 2 - c @ b, np.ones(m), bounds=[(0, 1000)] * m, constraints=within)
    model = baselines.KMM(**FIXED).fit(Xs, ys, Xt, yt, X_unlabelled=shifted)
    beta = model.weights_.numpy()
    assert beta.min() >= 0 and beta @ K @ beta / 2 - c @ beta <= best.fun + 1e-3
    pooled = ridge_fit(np.r_[Xs, Xt], np.r_[ys, yt], 0.5, 0.1, np.r_[beta, np.ones(8)])
    assert_allclose(model.predict(X), pooled(X), atol=1e-7)
    offset = tm.OffsetTransfer(**OFFSET, kmm=True).fit(Xs, ys, Xt, yt, X_unlabelled=shifted)
    assert_allclose(offset.predict(X), offset_sum(Xs, ys, weight=beta)(X), atol=1e-7)


def test_kmm_needs_target_inputs_but_no_labels():
    shifted = np.random.default_rng(0).normal(3, 0.3, (50, 1))
    beta = baselines.KMM().fit(Xs, ys, shifted).weights_.numpy()
    assert np.average(Xs[:, 0], weights=beta) == pytest.approx(shifted.mean(), abs=0.05)
    with pytest.raises(ValueError, match="needs target inputs"):
        baselines.KMM().fit(Xs, ys)


def test_wda():
    density = np.array([rbf(X, Xs[ROWS[name]], 0.3).mean(1) for name in "ab"])
    members = np.array([offset_sum(Xs[ROWS[name]], ys[ROWS[name]])(X) for name in "ab"])
    model = baselines.WDA(tm.OffsetTransfer(**OFFSET), bandwidth=0.3).fit(Xs, ys, Xt, yt, NAMES)
    assert_allclose(model.predict(X), (density * members).sum(0) / density.sum(0), atol=1e-8)
    assert model.predict([[1e4]]).isfinite().all()


def laplacian(rows, neighbours=3):
    W = np.zeros((len(rows), len(rows)))
    np.put_along_axis(W, np.linalg.norm(rows - rows[:, None], axis=2).argsort(1)[:, 1 : neighbours + 1], 1, 1)
    W = np.maximum(W, W.T)
    return np.eye(len(W)) - W / np.sqrt(np.outer(W.sum(1), W.sum(1)))


@pytest.mark.parametrize("neighbours", [1, 4, 50])
def test_the_laplacian_of_optda_is_normalised(neighbours):
    rows = np.random.default_rng(0).standard_normal((20, 3))
    assert_allclose(manifold.laplacian(torch.tensor(rows), neighbours), laplacian(rows, neighbours), atol=1e-12)


def test_optda():
    Xu, _ = draw(wave, 15, np.random.default_rng(1))
    H = np.stack([ridge_fit(Xs[ROWS[name]], ys[ROWS[name]], 0.5, 0.1)(Xu) for name in "ab"], 1)
    Q = (H - H.mean()).T @ laplacian(Xu) @ (H - H.mean())
    first = np.clip((Q[1, 1] - Q[0, 1]) / (Q[0, 0] + Q[1, 1] - 2 * Q[0, 1]), 0, 1)
    rows, y, J = np.r_[Xt, Xu], np.r_[yt, H @ [first, 1 - first]], np.r_[np.ones(8), np.full(15, 0.3)]
    K, c, mean = rbf(rows, rows, 0.5), J.sum(), np.average(y, weights=J)
    system = J[:, None] * K + c * 0.014 * np.eye(23) + c * 5 / 23**2 * laplacian(rows) @ K
    model = baselines.OptDA(**FIXED, theta=0.3, graph_penalty=5, neighbours=3).fit(Xs, ys, Xt, yt, NAMES, Xu)
    assert model.source_weights_["a"] == pytest.approx(first, abs=1e-6)
    assert_allclose(model.predict(X), mean + rbf(X, rows, 0.5) @ np.linalg.solve(system, J * (y - mean)), atol=1e-6)
    with pytest.raises(ValueError, match="X_unlabelled"):
        baselines.OptDA().fit(Xs, ys, Xt, yt)


def test_bounds_of_fitted_models():
    base, offset = offset_parts(Xs, ys)
    gaps = yt - base(Xt)
    risk_left, size = np.mean((gaps - offset(Xt)) ** 2), np.abs(gaps - gaps.mean()).max()
    model = tm.OffsetTransfer(**OFFSET).fit(Xs, ys, Xt, yt)
    assert model.bound().terms["offset risk"] == pytest.approx(2 * risk_left)
    assert model.bound().terms["source risk"] == pytest.approx(2 * np.mean((ys - base(Xs)) ** 2))
    assert model.residual_bound().value == pytest.approx(risk_left + risk.krr_gap(0.05 / 8, 8, label_bound=size).value)
    assert model.bound().vacuous and model.bound(safe=False).value < model.bound().value
    several = tm.MultiSourceTransfer(tm.OffsetTransfer(**OFFSET), weighting="uniform").fit(Xs, ys, Xt, yt, NAMES)
    first = tm.OffsetTransfer(**OFFSET).fit(Xs[:20], ys[:20], Xt, yt)
    assert several.bound().terms["source a"] == pytest.approx(first.bound(delta=0.025).value / 2)
    assert baselines.TargetOnly().fit(Xs, ys, Xt, yt).bound().vacuous
    rates = tm.SeriesTransfer().fit(Xs, ys, Xt, yt).rates()
    assert rates == pytest.approx((np.log(40) / np.log(8), 0.8, 2 / 3, True))
