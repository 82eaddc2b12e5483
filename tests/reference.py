"""Plain float64 NumPy formulas that the library is checked against."""

import numpy as np


def rbf(a, b, lengthscale=1.0):
    return np.exp(-(((a[:, None] - b[None]) / lengthscale) ** 2).sum(-1) / 2)


def linear(a, b):
    return a @ b.T


def gram(kernel, M, a, s, b, t):
    return kernel(a, b) * M[np.ix_(s, t)]


def krr(kernel, M, X, y, task, noise, X_new, task_new):
    """The mean at new points; `noise` is the ridge over the weight, one number or one per row."""
    A = gram(kernel, M, X, task, X, task) + np.diag(np.broadcast_to(noise, len(y)))
    return gram(kernel, M, X_new, task_new, X, task) @ np.linalg.solve(A, y)


def variance(kernel, M, X, task, noise, X_new, task_new):
    A = gram(kernel, M, X, task, X, task) + np.diag(np.broadcast_to(noise, len(X)))
    cross = gram(kernel, M, X, task, X_new, task_new)
    return np.diag(gram(kernel, M, X_new, task_new, X_new, task_new) - cross.T @ np.linalg.solve(A, cross))


def refit_residuals(kernel, M, X, y, task, noise):
    """Leave-one-out residuals by one refit per row."""
    noise = np.broadcast_to(noise, len(y))
    keeps = ~np.eye(len(y), dtype=bool)
    return y - [krr(kernel, M, X[k], y[k], task[k], noise[k], X[~k], task[~k])[0] for k in keeps]


def log_evidence(kernel, M, X, y, task, noise):
    A = gram(kernel, M, X, task, X, task) + np.diag(np.broadcast_to(noise, len(y)))
    return -(y @ np.linalg.solve(A, y) + np.linalg.slogdet(A)[1] + len(y) * np.log(2 * np.pi)) / 2


def related_tasks(rows, tasks, features=2, seed=0, noise=0.1):
    """`rows` rows of each task, shuffled: a shared sine plus a small linear difference per task."""
    rng = np.random.default_rng(seed)
    task = rng.permutation(np.repeat(np.arange(tasks), rows))
    X = rng.uniform(-2, 2, (len(task), features))
    y = np.sin(2 * X[:, 0]) + 0.3 * np.cos(task + 1.0) * X[:, -1] + noise * rng.standard_normal(len(task))
    return X, y, task
