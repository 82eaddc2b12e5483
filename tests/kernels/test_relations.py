import numpy as np
import pytest
import torch

import torchmtl as tm

T, LS, LP = 5, 0.1, 0.7


def penalty_matrix(penalty):
    """Ω recovered from a penalty on one number per task."""
    return torch.autograd.functional.hessian(lambda f: (LS * f @ f + LP * penalty(f)) / 2, torch.zeros(T).double())


RING = np.roll(np.eye(T), 1, 0) * np.arange(1, T + 1)
RING = RING + RING.T
PAIRS = [(s, t) for t in range(T) for s in range(t)]


@pytest.mark.parametrize(
    ("relation", "penalty"),
    [
        (tm.Independent(T, LS), lambda f: 0),
        (tm.CentralOffset(T, LS, LP), lambda f: ((f - f.mean()) ** 2).sum()),
        (tm.Pairwise(T, LS, LP), lambda f: sum((f[s] - f[t]) ** 2 for s, t in PAIRS)),
        (tm.Temporal(T, LS, LP), lambda f: (f.diff() ** 2).sum()),
        (tm.Graph(RING, LS, LP), lambda f: sum(RING[s, t] * (f[s] - f[t]) ** 2 for s, t in PAIRS)),
    ],
)
def test_task_matrix_inverts_the_penalty(relation, penalty):
    np.testing.assert_allclose(relation.task_matrix.detach(), np.linalg.inv(penalty_matrix(penalty)), atol=1e-12)


@pytest.mark.parametrize("kind", [tm.CentralOffset, tm.Pairwise, tm.Temporal])
def test_limits_of_coupling(kind):
    np.testing.assert_allclose(kind(4, 0.5, 0).task_matrix.detach(), 2 * np.eye(4), atol=1e-14)
    np.testing.assert_allclose(kind(4, 0.5, 1e18).task_matrix.detach(), np.full((4, 4), 0.5), atol=1e-14)
    assert kind(1, 0.5, 3).task_matrix.item() == pytest.approx(2)


def test_learned_relation_starts_the_same_and_every_parameter_has_a_gradient():
    relation = tm.LearnedRelation(4, 3)
    assert torch.equal(relation.task_matrix, tm.LearnedRelation(4, 3).task_matrix)
    (relation.task_matrix * torch.arange(16).reshape(4, 4).sin()).sum().backward()
    assert relation.factor.grad.abs().sum(0).min() > 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tm.FixedRelation([[1, 2], [2, 1]]), "positive semi-definite"),
        (lambda: tm.FixedRelation([[1, 0.5], [0, 1]]), "not symmetric"),
        (lambda: tm.FixedRelation([[1, 0.5]]), "square"),
        (lambda: tm.FixedRelation([[np.nan]]), "NaN"),
        (lambda: tm.Graph([[0, -1], [-1, 0]], 1, 1), "negative"),
        (lambda: tm.Independent(3, 0), "lambda_s"),
        (lambda: tm.Temporal(3, 1, -1), "lambda_p"),
        (lambda: tm.Independent(2.5, 1), "num_tasks"),
        (lambda: tm.LearnedRelation(2, 3), "rank"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()
