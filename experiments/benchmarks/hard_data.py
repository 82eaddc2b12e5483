"""Synthetic multi-task data, each kind with one difficulty."""

from __future__ import annotations

from typing import Any

import numpy as np

KINDS = ("wide", "skewed", "outliers", "extrapolation", "unequal_scales", "one_row_tasks", "reversed", "clustered")


def hard_case(kind: str, seed: int) -> tuple[tuple[Any, Any, Any], tuple[Any, Any, Any]]:
    """Training and test rows, each as (X, y, task). The noise has standard deviation 0.3, times the task's scale."""
    rng = np.random.default_rng(seed)
    tasks, rows = (200, 1) if kind == "one_row_tasks" else (6, 50)
    features = 400 if kind == "wide" else 4
    level, slope = rng.normal(0, 0.3, tasks), rng.normal(0, 0.3 / features**0.5, (tasks, features))
    trend = rng.normal(0, 2 / features**0.5, features)

    def draw(rows: int, test: bool) -> tuple[Any, Any, Any]:
        task = np.repeat(np.arange(tasks), rows)
        X = rng.normal(size=(len(task), features))
        shared = np.sin(2 * X[:, 0]) + 0.35 * X[:, 1] ** 2 + 0.5 * X[:, 0] * X[:, 2]
        if kind == "extrapolation":
            X = rng.uniform(-1, 1, X.shape) + 1.5 * test
        if kind in ("wide", "extrapolation"):
            shared = X @ trend + 0.2 * np.sin(3 * X[:, 0])
        if kind in ("reversed", "clustered"):
            other = -shared if kind == "reversed" else np.cos(2 * X[:, 3]) + 0.7 * X[:, 1] * X[:, 2]
            shared = np.where(task % 2, shared, other)
        y = shared + level[task] + (X * slope[task]).sum(1) + rng.normal(0, 0.3, len(task))
        if kind == "outliers" and not test:
            y[rng.choice(len(y), len(y) // 100, replace=False)] += 15 * rng.choice([-1, 1], len(y) // 100)
        if kind == "unequal_scales":
            y *= np.logspace(0, 3, tasks)[task]
        return np.exp(1.5 * X + 3).round() if kind == "skewed" else X, y, task

    return draw(rows, False), draw(max(6, 1200 // tasks), True)


def smooth_case(rows: int, tasks: int, features: int) -> tuple[tuple[Any, Any, Any], tuple[Any, Any, Any]]:
    """Twelve sine waves in random directions, a plane per task, and noise of 0.5. The test rows ignore `rows`."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(features, 12)) / features**0.5
    level, slope = rng.normal(0, 0.5, tasks), rng.normal(0, 0.2 / features**0.5, (tasks, features))

    def draw(rows: int) -> tuple[Any, Any, Any]:
        X, task = rng.normal(size=(rows, features)), np.arange(rows) % tasks
        shared = np.sin(X @ directions + np.arange(12)).sum(1) / 2
        return X, shared + level[task] + (X * slope[task]).sum(1) + rng.normal(0, 0.5, rows), task

    test = draw(5000)
    return draw(rows), test


def episodes(count: int, steps: int, rng: np.random.Generator) -> tuple[Any, Any, Any]:
    """Short walks through input space in three tasks. Each walk has an error of 0.5, and each row one of 0.1."""
    walks = rng.normal(size=(count, 1, 4)) + rng.normal(0, 0.04, (count, steps, 4)).cumsum(1)
    y = np.sin(2 * walks[..., 0] + walks[..., 1]) + np.abs(walks[..., 2] - walks[..., 3])
    y += rng.normal(0, 0.5, (count, 1)) + rng.normal(0, 0.1, (count, steps))
    return walks.reshape(-1, 4), y.ravel(), np.arange(count * steps) % 3
