"""Small transfer problems, and NumPy transcriptions that several test files share."""

import numpy as np

from tests.reference import rbf


def wave(X):
    return np.sin(2 * X[:, 0]) + np.sin(3 * X[:, 0])


def stretched(X):
    return (1 + 0.2 * X[:, 0]) * wave(X) + 0.5 * X[:, 0]


def draw(function, rows, rng, features=1, noise=0.1):
    X = rng.uniform(0, 4, (rows, features))
    return X, function(X) + noise * rng.standard_normal(rows)


def problem(seed=0, source=40, labels=8, features=1, target=stretched):
    """The four arguments of `fit`, then 50 test inputs and their labels."""
    rng = np.random.default_rng(seed)
    parts = (draw(f, rows, rng, features) for f, rows in ((wave, source), (target, labels), (target, 50)))
    return [array for part in parts for array in part]


def ridge_fit(X, y, lengthscale, ridge, weight=None):
    """Ridge regression on centred labels, as a function."""
    weight = np.ones(len(y)) if weight is None else weight
    mean = np.average(y, weights=weight)
    alpha = np.linalg.solve(weight[:, None] * rbf(X, X, lengthscale) + ridge * np.eye(len(y)), weight * (y - mean))
    return lambda new: mean + rbf(new, X, lengthscale) @ alpha


def refits(fit, X, y):
    """Leave-one-out residuals of `fit(keep)`, which returns a function."""
    return y - np.array([fit(keep)(X[~keep])[0] for keep in ~np.eye(len(y), dtype=bool)])


def mse(model, X, y):
    return np.mean((model.predict(X).numpy() - y) ** 2)
