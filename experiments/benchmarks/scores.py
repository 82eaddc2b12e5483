"""How predictions are judged. None of it comes from the product, so a change there cannot move a peer's score."""

from __future__ import annotations

from typing import Any

import numpy as np

COVERAGE = 0.9


def rmse(y: np.ndarray, prediction: Any) -> float:
    return float(np.sqrt(np.mean(_errors(y, prediction) ** 2)))


def mae(y: np.ndarray, prediction: Any) -> float:
    return float(np.mean(np.abs(_errors(y, prediction))))


def coverage(y: np.ndarray, lower: Any, upper: Any) -> float:
    return float(np.mean(_misses(y, lower, upper) == 0))


def interval_score(y: np.ndarray, lower: Any, upper: Any) -> float:
    """The mean of the width plus 2 / (1 - COVERAGE) times any miss (Gneiting and Raftery 2007). Lower is better."""
    width = _errors(y, upper) - _errors(y, lower)
    return float(np.mean(width + 2 / (1 - COVERAGE) * _misses(y, lower, upper)))


def geometric_mean(ratios: Any) -> float:
    """Of those that are not NaN; NaN if there are none."""
    values = np.asarray(ratios, dtype=float)
    known = values[~np.isnan(values)]
    return float(np.exp(np.log(known).mean())) if len(known) else np.nan


def _errors(y: np.ndarray, prediction: Any) -> np.ndarray:
    return np.asarray(prediction).reshape(y.shape) - y


def _misses(y: np.ndarray, lower: Any, upper: Any) -> np.ndarray:
    return np.maximum(_errors(y, lower), 0) + np.maximum(-_errors(y, upper), 0)
