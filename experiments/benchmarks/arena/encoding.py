"""A case's features in the forms that the peers take."""

from __future__ import annotations

import numpy as np
import pandas as pd

from experiments.benchmarks.arena.splits import Case


def feature_frame(case: Case) -> tuple[pd.DataFrame, list[str]]:
    """The training rows and then the test rows, with dates as numbers; and the names of the categorical columns."""
    frame = pd.concat([case.X, case.X_test], ignore_index=True)
    for name in frame.select_dtypes("datetime"):
        frame[f"{name}_day"], frame[f"{name}_weekday"] = frame[name].dt.dayofyear, frame[name].dt.weekday
        frame[name] = (frame[name] - frame[name].min()).dt.days
    categorical = [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]
    return frame.assign(**{name: frame[name].fillna("?").astype(str) for name in categorical}), categorical


def frame_with_task(case: Case) -> tuple[pd.DataFrame, list[str]]:
    """The same, with the task as one more categorical column."""
    frame, categorical = feature_frame(case)
    return frame.assign(task=np.r_[case.task, case.task_test]), [*categorical, "task"]


def matrices(case: Case, *, log_skewed: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Standardised training and test features, with indicators for categories and medians for missing values."""
    frame, known = pd.get_dummies(feature_frame(case)[0]).astype(float), len(case.y)
    frame = frame.fillna(frame[:known].median())
    if log_skewed:
        for name in frame.columns[(frame.min() >= 0) & (frame[:known].skew() > 1) & (frame[:known].nunique() > 2)]:
            frame[name] = np.log(frame[name] + (frame[name].min() == 0))
    frame = frame.loc[:, frame[:known].std() > 0]
    X = ((frame - frame[:known].mean()) / frame[:known].std()).to_numpy()
    return X[:known], X[known:]
