"""The cells' blend for rows that come in episodes."""

import copy

import numpy as np
import pytest
import torch

import torchmtl as tm
from tests.solvers.large import episodes, rmse, small_cells, solver_of
from torchmtl.solvers import closeness
from torchmtl.solvers.closeness import Answers

ROWS, HELD = episodes(400), np.arange(4800) % 11 == 0
KNOWN, UNKNOWN = [column[HELD] for column in ROWS], episodes(600, seed=1, steps=3)


@pytest.fixture(scope="module")
def model():
    with small_cells():
        yield tm.MultiTaskRegressor().fit(*(column[~HELD] for column in ROWS))


def test_new_episodes_gain_and_known_ones_do_not_pay(model):
    plain = copy.deepcopy(model)
    assert solver_of(plain)._state.pop("fading") is not None
    assert rmse(model, *UNKNOWN) < rmse(plain, *UNKNOWN)
    assert model.predict_std(*UNKNOWN[::2]).mean() > 1.05 * plain.predict_std(*UNKNOWN[::2]).mean()
    assert rmse(model, *KNOWN) < 1.1 * rmse(plain, *KNOWN) < 0.25  # half an episode's error


def test_it_is_continuous_differentiable_and_ignores_its_batch(model):
    X, _, task = KNOWN
    coarse, fine = (model.predict(np.linspace(X[0], X[9], steps), 0).diff().abs().max() for steps in (4000, 16000))
    assert fine < 0.4 * coarse
    assert torch.autograd.gradcheck(lambda x: model(x, 1), (torch.tensor(X[:3], requires_grad=True),))
    np.testing.assert_allclose(model.predict(X[:2], task[:2]), model.predict(X, task)[:2], atol=1e-10)
    extreme = torch.tensor(np.r_[ROWS[0][1:2], [[1e9] * 4]], requires_grad=True)  # a training row, and a far one
    assert torch.autograd.grad(model(extreme, 1).sum(), extreme)[0].isfinite().all()


def test_function_transforms_agree_with_autograd(model):
    x = torch.tensor(KNOWN[0][:2])
    wanted = torch.autograd.functional.jacobian(lambda x: model(x, 1), x)
    np.testing.assert_allclose(torch.func.jacrev(lambda x: model(x, 1))(x), wanted, atol=1e-10)


def test_the_measures_match_numpy():
    rng = np.random.default_rng(0)
    rows, queries = rng.normal(size=(30, 3)), rng.normal(size=(4, 3))
    distance = np.linalg.norm(rows[:, None] - queries, axis=2)
    variances, z = (torch.full((30,), 1.2), torch.ones(4)), (torch.tensor(rows), torch.tensor(queries))
    gap, close = closeness.measure(torch.tensor(np.exp(-distance)), variances, z, None)
    np.testing.assert_allclose(gap, 2.2 - 2 * np.exp(-distance.min(0)) + 0.012, rtol=1e-6)
    np.testing.assert_allclose(close, np.log(1 / np.mean(1 / distance, 0) / distance.min(0)))


@pytest.mark.parametrize("seed", range(3))
def test_fading_spends_only_what_preferring_near_cells_gains(seed):
    draw = lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64)  # noqa: E731
    generator, query = torch.Generator().manual_seed(seed), torch.arange(500).repeat(2)
    y, gap = draw(500), draw(1000).exp()
    answers = Answers(query, torch.full_like(gap, 0.5), y[query] + 0.2 * gap * draw(1000), gap, draw(1000))
    fading = closeness.choose_fading(answers, y, torch.ones_like(y))
    plain, faded = ((closeness.blend(answers, 500, at) - y).square().mean() for at in (None, fading))
    assert 0.8 * plain < faded <= 1.02 * plain
    assert closeness.choose_fading(answers._replace(gap=1 / gap), y, torch.ones_like(y)) is None
