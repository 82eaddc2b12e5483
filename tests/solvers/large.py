"""Data for the large-data path, and thresholds low enough to run it small."""

from contextlib import contextmanager

import numpy as np
import pytest

from torchmtl.gp import network, residuals, subsample, tuning
from torchmtl.solvers import basis, cells, choose, local, trend


@contextmanager
def small_cells():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choose, "EXACT_ROWS", 600)
        patch.setattr(choose, "ALWAYS_EXACT", 1)
        patch.setattr(tuning, "LOCAL_ROWS", 600)
        patch.setattr(cells, "CELL_ROWS", (150, 150))
        patch.setattr(residuals, "TUNING", ((100, 6), (100, 8)))
        patch.setitem(local.BATCH_ENTRIES, "cpu", 4 * 150**2)
        patch.setattr(basis, "LANDMARKS", 64)
        patch.setattr(basis, "MOST_SHARED", 48)
        patch.setattr(basis, "ANCHORS", 16)
        patch.setattr(trend, "WHOLE_ROWS", 2000)
        patch.setattr(trend, "PILOT_ROWS", 1500)
        patch.setattr(network, "STEPS", 300)
        patch.setattr(subsample, "BLOCK_ROWS", 400)
        patch.setattr(subsample, "SCATTERED", (150, 4))
        yield patch


def oblique(count, seed=0, tasks=3, features=8):
    """A plane plus a function of two oblique directions, with noise of 0.3."""
    rng, directions = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(features, 2))
    X, task = rng.normal(size=(count, features)), np.arange(count) % tasks
    u = X @ (directions / np.linalg.norm(directions, axis=0))
    return X, np.sin(2 * u[:, 0]) + np.abs(u[:, 1]) + X[:, 0] + task + rng.normal(0, 0.3, count), task


def episodes(count, seed=0, steps=12, tasks=3):
    """Short walks through input space, each with an error of its own, of standard deviation 0.5."""
    rng = np.random.default_rng(seed)
    walks = rng.normal(size=(count, 1, 4)) + rng.normal(0, 0.04, (count, steps, 4)).cumsum(1)
    y = np.sin(2 * walks[..., 0] + walks[..., 1]) + np.abs(walks[..., 2] - walks[..., 3])
    y += rng.normal(0, 0.5, (count, 1)) + rng.normal(0, 0.1, (count, steps))
    return walks.reshape(-1, 4), y.ravel(), np.arange(count * steps) % tasks


def rmse(model, X, y, task):
    return float(np.sqrt(np.mean((model.predict(X, task).cpu().numpy() - y) ** 2)))


def solver_of(model):
    return model._fitted.solution.posterior.inner
