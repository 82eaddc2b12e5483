"""Print how honest the intervals and reports are on the fixed splits, beside split-conformal intervals.

Coverage is the mean over all seeds, and the other figures are over the full seeds. Scores are 90% interval scores, and
lower is better. The peer is the best of several split-conformal recipes, chosen on the test rows. Costs are medians of
processor time, in fits.
"""

from __future__ import annotations

import argparse
import math
import time
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

import torchmtl as tm
from experiments.benchmarks import cases, peers
from experiments.benchmarks.best_peer import Peer, best_peer, multi_task_splits
from experiments.benchmarks.options import add_data, add_names, at_least
from experiments.benchmarks.rows import Rows, stacked
from experiments.benchmarks.scores import COVERAGE, coverage, interval_score, rmse
from torchmtl.data.datasets.fetching import Folder

LABELS = 10


def conformal(errors: np.ndarray) -> float:
    """The split-conformal half-width or, where that would be infinite, the largest error."""
    return np.sort(np.abs(errors))[min(math.ceil((len(errors) + 1) * COVERAGE), len(errors)) - 1]


def ours(model: Any, fit: tuple[Any, ...], query: tuple[Any, ...], y: np.ndarray, *, full: bool) -> dict[str, float]:
    start = time.process_time()
    model.fit(*fit)
    fitted = time.process_time()
    lower, upper = (end.numpy() for end in model.predict_interval(*query, coverage=COVERAGE))
    cost = (time.process_time() - fitted) / (fitted - start)
    found = {"coverage": coverage(y, lower, upper), "intervals/fit": cost}
    if not full:
        return found
    report = model.report()
    return found | {
        "report/fit": (time.process_time() - fitted) / (fitted - start),  # with the calibration, which it needs
        "estimated RMSE": report.overall.estimated_rmse,
        "test RMSE": rmse(y, model.predict(*query)),
        "helped": float(report.verdict == "helped"),
        "score": interval_score(y, lower, upper),
    }


def multi_task_peer(peer: Peer, train: Rows, test: Rows) -> dict[str, float]:
    """Fit on three quarters of each task, and calibrate on the rest: for all tasks at once, and for each."""
    held = np.arange(len(train.y)) % 4 == 3
    asked = stacked(train.take(held), test)
    calibration, prediction = np.split(peer(train.take(~held), asked), [held.sum()])
    errors, task = train.y[held] - calibration, train.task[held]
    by_task = np.array([conformal(errors[task == t]) for t in range(task.max() + 1)])[test.task]
    reaches = {"peer, one width": conformal(errors), "peer, by task": by_task}
    return {name: interval_score(test.y, prediction - reach, prediction + reach) for name, reach in reaches.items()}


def transfer_peer(source: Rows, target: Rows, test: Rows) -> dict[str, float]:
    """Kernel ridge (linear, for text) on the source, on half of the target's labels, or on both."""
    first, second = target.take(np.arange(LABELS // 2)), target.take(np.arange(LABELS // 2, LABELS))
    recipes = {"source": ([source], target), "target": ([first], second), "pooled": ([source, first], second)}
    scores = {}
    for name, (parts, held) in recipes.items():
        (X, y, _), asked = stacked(*parts), stacked(held, test).X
        if sparse.issparse(X):
            predicted = RidgeCV(np.logspace(-3, 1, 5)).fit(X, y).predict(asked)
        else:
            scale = StandardScaler().fit(source.X).transform
            predicted = peers.tuned_ridge(scale(X), y, scale(asked))
        calibration, prediction = np.split(predicted, [len(held.y)])
        reach = conformal(held.y - calibration)
        scores[f"peer, {name}"] = interval_score(test.y, prediction - reach, prediction + reach)
    return scores


def one_run(folder: Folder, name: str, seed: int, *, full: bool) -> dict[str, float]:
    if name in cases.MULTI_TASK:
        train, test = cases.multi_task_case(name, folder, seed)
        rival = multi_task_peer(best_peer(multi_task_splits(name, folder))[0], train, test) if full else {}
        return ours(tm.MultiTaskRegressor(), train, (test.X, test.task), test.y, full=full) | rival
    source, target, test = cases.transfer_case(name, folder, LABELS, seed)
    rival = transfer_peer(source, target, test) if full else {}
    return ours(tm.TransferRegressor(), (source.X, source.y, target.X, target.y), (test.X,), test.y, full=full) | rival


def summary(runs: pd.DataFrame) -> dict[str, float]:
    rivals, costs = runs.filter(like="peer"), runs.filter(like="/fit")
    return {**runs.drop(columns=[*rivals, *costs]).mean(), "peer score": rivals.mean().min(), **costs.median()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    every = [*cases.MULTI_TASK, *cases.TRANSFER]
    add_data(parser)
    add_names(parser, "--cases", every, every)
    parser.add_argument("--seeds", type=at_least(1), default=20, help="how many")
    parser.add_argument("--full-seeds", type=at_least(0), default=5, help="how many also run the report and the peers")


def run(options: argparse.Namespace) -> int:
    for name in options.cases:
        runs = [one_run(options.data, name, seed, full=seed < options.full_seeds) for seed in range(options.seeds)]
        values = ", ".join(f"{key} {value:.3f}" for key, value in summary(pd.DataFrame(runs)).items())
        print(f"{name}: {values}", flush=True)
    return 0
