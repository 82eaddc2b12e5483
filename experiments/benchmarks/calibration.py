"""Print how honest the intervals and reports are on the reference cases, beside split-conformal intervals.

    python experiments/benchmarks/calibration.py SHARED [--seeds 20] [--full-seeds 5] [--cases NAME ...]

SHARED is the folder that holds `data/` and `reference/`. Coverage is the mean over all seeds, and the other figures
are over the full seeds. Scores are 90% interval scores, and lower is better. The peer is the best of several
split-conformal recipes, chosen on the test rows. Costs are medians of processor time, in fits.
"""

from __future__ import annotations

import argparse
import math
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

import torchmtl as tm
from torchmtl.risk import interval_score

COVERAGE = 0.9
LABELS = 10


def score(lower: Any, upper: Any, y: np.ndarray) -> float:
    return interval_score(*map(torch.as_tensor, (lower, upper, y)), COVERAGE).mean().item()


def conformal(errors: np.ndarray) -> float:
    """The split-conformal half-width or, where that would be infinite, the largest error."""
    return np.sort(np.abs(errors))[min(math.ceil((len(errors) + 1) * COVERAGE), len(errors)) - 1]


def ours(model: Any, fit: tuple[Any, ...], query: tuple[Any, ...], y: np.ndarray, *, full: bool) -> dict[str, float]:
    start = time.process_time()
    model.fit(*fit)
    fitted = time.process_time()
    lower, upper = (end.numpy() for end in model.predict_interval(*query, coverage=COVERAGE))
    cost = (time.process_time() - fitted) / (fitted - start)
    found = {"coverage": np.mean((lower <= y) & (y <= upper)), "intervals/fit": cost}
    if not full:
        return found
    report = model.report()
    return found | {
        "report/fit": (time.process_time() - fitted) / (fitted - start),  # with the calibration, which it needs
        "estimated RMSE": report.overall.estimated_rmse,
        "test RMSE": np.sqrt(np.mean((model.predict(*query).numpy() - y) ** 2)),
        "helped": float(report.verdict == "helped"),
        "score": score(lower, upper, y),
    }


def multi_task_peer(peer: Any, train: Any, test: Any) -> dict[str, float]:
    """Fit on three quarters of each task, and calibrate on the rest: for all tasks at once, and for each."""
    held = np.arange(len(train.y)) % 4 == 3
    asked = type(test)(*(np.concatenate([a[held], b]) for a, b in zip(train, test, strict=True)))
    calibration, prediction = np.split(peer(train.take(~held), asked), [held.sum()])
    errors, task = train.y[held] - calibration, train.task[held]
    by_task = np.array([conformal(errors[task == t]) for t in range(task.max() + 1)])[test.task]
    reaches = {"peer, one width": conformal(errors), "peer, by task": by_task}
    return {name: score(prediction - reach, prediction + reach, test.y) for name, reach in reaches.items()}


def transfer_peer(peers: Any, source: Any, target: Any, test: Any) -> dict[str, float]:
    """Kernel ridge (linear, for text) on the source, on half of the target's labels, or on both."""
    stack = sparse.vstack if sparse.issparse(source.X) else np.vstack
    first, second = target.take(np.arange(LABELS // 2)), target.take(np.arange(LABELS // 2, LABELS))
    recipes = {"source": ([source], target), "target": ([first], second), "pooled": ([source, first], second)}
    scores = {}
    for name, (parts, held) in recipes.items():
        X, y, asked = stack([p.X for p in parts]), np.concatenate([p.y for p in parts]), stack([held.X, test.X])
        if sparse.issparse(X):
            predicted = RidgeCV(np.logspace(-3, 1, 5)).fit(X, y).predict(asked)
        else:
            scale = StandardScaler().fit(source.X).transform
            predicted = peers.tuned_ridge(scale(X), y, scale(asked))
        calibration, prediction = np.split(predicted, [len(held.y)])
        reach = conformal(held.y - calibration)
        scores[f"peer, {name}"] = score(prediction - reach, prediction + reach, test.y)
    return scores


def one_run(shared: Path, name: str, seed: int, *, full: bool) -> dict[str, float]:
    cases, peers = import_module("cases"), import_module("peers")
    if name in cases.MULTI_TASK:
        data, per_task = cases.MULTI_TASK[name]
        train, test = cases.split(data(), per_task, seed)
        known = pd.read_csv(shared / "reference/multitask_peers.csv").query("case == @name")
        best = getattr(peers, known.sort_values("rmse")["method"].iloc[0])
        rival = multi_task_peer(best, train, test) if full else {}
        return ours(tm.MultiTaskRegressor(), train, (test.X, test.task), test.y, full=full) | rival
    data, *pair = cases.TRANSFER[name]
    source, target, test = cases.transfer_split(data(), *pair, LABELS, seed)
    rival = transfer_peer(peers, source, target, test) if full else {}
    return ours(tm.TransferRegressor(), (source.X, source.y, target.X, target.y), (test.X,), test.y, full=full) | rival


def summary(runs: pd.DataFrame) -> dict[str, float]:
    rivals, costs = runs.filter(like="peer"), runs.filter(like="/fit")
    return {**runs.drop(columns=[*rivals, *costs]).mean(), "peer score": rivals.mean().min(), **costs.median()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument(
        "--full-seeds", type=int, default=5, help="how many of the seeds also run the report and the peers"
    )
    parser.add_argument("--cases", nargs="+", help="by default, every multi-task and transfer case")
    options = parser.parse_args()
    sys.path.insert(0, str(options.shared / "reference"))
    cases = import_module("cases")
    for name in options.cases or [*cases.MULTI_TASK, *cases.TRANSFER]:
        runs = [one_run(options.shared, name, s, full=s < options.full_seeds) for s in range(options.seeds)]
        values = ", ".join(f"{key} {value:.3f}" for key, value in summary(pd.DataFrame(runs)).items())
        print(f"{name}: {values}", flush=True)


if __name__ == "__main__":
    main()
