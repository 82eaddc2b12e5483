"""One method's scores and time on one case."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from experiments.benchmarks import scores
from experiments.benchmarks.arena.splits import Case

Prediction = tuple[np.ndarray, ...]  # for the test rows: (prediction,), or (prediction, lower, upper) for 90%


def measure(predict: Callable[[Case], Prediction], case: Case, threads: int) -> dict[str, float]:
    """The seconds are processor time on one thread, which other programs disturb less, and wall time on more."""
    clock = time.process_time if threads == 1 else time.perf_counter
    with threadpool_limits(threads):
        start = clock()
        prediction, *interval = predict(case)
        seconds = clock() - start
    if not all(np.isfinite(part).all() for part in (prediction, *interval)):
        raise ValueError("some predictions or intervals are not finite")
    y = case.y_test
    result = {"seconds": seconds, "rmse": scores.rmse(y, prediction), "mae": scores.mae(y, prediction)}
    if interval:
        result |= {"coverage": scores.coverage(y, *interval), "interval_score": scores.interval_score(y, *interval)}
    return result
