"""The product as the arena runs it: with its defaults, on the frame as it is."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
import torch

import torchmtl as tm
from experiments.benchmarks.arena.measuring import Prediction, measure
from experiments.benchmarks.arena.splits import Case
from experiments.benchmarks.scores import COVERAGE, coverage

NAME = "torchmtl"
OTHER_COVERAGES = {"coverage_50": 0.5, "coverage_99": 0.99}


def assess(case: Case, threads: int) -> dict[str, float]:
    """What every method is measured by, and then, untimed, the coverage of narrower and wider intervals."""
    model = tm.MultiTaskRegressor()
    scores = measure(partial(predict, model=model), case, threads)
    for name, share in OTHER_COVERAGES.items():
        scores[name] = coverage(case.y_test, *model.predict_interval(case.X_test, case.task_test, coverage=share))
    return scores


def predict(case: Case, model: tm.MultiTaskRegressor | None = None) -> Prediction:
    model = (tm.MultiTaskRegressor() if model is None else model).fit(case.X, case.y, case.task)
    prediction = model.predict(case.X_test, case.task_test)
    interval = model.predict_interval(case.X_test, case.task_test, coverage=COVERAGE)
    return tuple(part.numpy(force=True) for part in (prediction, *interval))


def prepare(threads: int) -> None:
    """Set the threads, and make a small fit so that no case pays for the imports that are made on demand."""
    torch.set_num_threads(threads)
    x = np.linspace(0, 3, 20)
    rows = pd.DataFrame({"x": x}), np.sin(x) + 0.1 * np.cos(40 * x), np.tile(["a", "b"], 10)
    predict(Case(*rows, *rows, time=None))
