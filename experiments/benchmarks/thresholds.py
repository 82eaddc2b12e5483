"""Error, coverage and interval width on both sides of each size at which the default changes its method."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import torchmtl as tm
from experiments.benchmarks import cases, datasets, scores
from experiments.benchmarks.hard_data import smooth_case
from experiments.benchmarks.rows import Rows
from torchmtl.data.datasets.fetching import Folder

JOINT = {750: 3, 1500: 3, 3000: 3, 6000: 3}  # the rows just below a threshold, and the draws to average
TRANSFER = {40: 4, 200: 4}


def records(folder: Folder) -> Iterator[dict[str, Any]]:
    beijing = cases.split(datasets.beijing(folder), 0.75, 0, 200)
    smooth = [Rows(*part) for part in smooth_case(20_000, 10, 20)]
    for name, (train, test) in {"beijing": beijing, "smooth": smooth}.items():
        for rows, draws in JOINT.items():
            orders = [np.random.default_rng(seed).permutation(len(train.y)) for seed in range(draws)]
            sides = [[_joint(train.take(order[:count]), test) for order in orders] for count in (rows, rows + 1)]
            yield _compared(name, rows, sides)
    for labels, draws in TRANSFER.items():
        pairs = [(name, seed) for name in cases.TRANSFER if "critic" not in name for seed in range(draws)]
        sides = [
            [_transfer(name, folder, count, labels + 1, seed) for name, seed in pairs] for count in (labels, labels + 1)
        ]
        yield _compared("transfer", labels, sides)


def _joint(train: Rows, test: Rows) -> list[float]:
    return _measures(tm.MultiTaskRegressor(unknown_task="shared").fit(*train), test.y, test.X, test.task)


def _transfer(name: str, folder: Folder, labels: int, set_aside: int, seed: int) -> list[float]:
    source, target, test = cases.transfer_case(name, folder, set_aside, seed)
    model = tm.TransferRegressor().fit(source.X, source.y, target.X[:labels], target.y[:labels])
    return _measures(model, test.y, test.X)


def _measures(model: Any, y: np.ndarray, *query: Any) -> list[float]:
    lower, upper = model.predict_interval(*query, coverage=scores.COVERAGE)
    return [scores.rmse(y, model.predict(*query)), float((upper - lower).mean()), scores.coverage(y, lower, upper)]


def _compared(name: str, rows: int, sides: list[list[list[float]]]) -> dict[str, Any]:
    below, above = np.array(sides)
    error, width = (scores.geometric_mean(above[:, at] / below[:, at]) for at in (0, 1))
    coverage = {"coverage below": below[:, 2].mean(), "above": above[:, 2].mean()}
    return {"case": name, "rows": rows, "RMSE ratio": error, "width ratio": width, **coverage}
