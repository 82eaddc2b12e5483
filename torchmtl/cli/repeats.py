"""Recognise rows that a model has learned from, however their table is named, ordered or saved."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from torchmtl.cli import folder


def fingerprints(frame: pd.DataFrame, features: Iterable[str], tasks: pd.DataFrame, target: str) -> np.ndarray:
    """A 64-bit hash of each row's features, task and label, once they have been read."""
    columns = [*(frame[name] for name in features), *(tasks[name] for name in tasks), frame[target]]
    # Whole numbers, a negative zero and the several kinds of NaN would each hash in their own way.
    plain = [(one + 0.0).where(one.notna()) if one.dtype.kind in "iuf" else one.astype(object) for one in columns]
    return pd.util.hash_pandas_object(pd.concat(plain, axis=1, ignore_index=True), index=False).to_numpy()


def learned(path: Path) -> np.ndarray:
    """The fingerprints of the rows that a folder's model has. Earlier formats kept none."""
    try:
        return np.load(path / folder.ROWS) if (path / folder.ROWS).exists() else np.empty(0, np.uint64)
    except (ValueError, EOFError):
        raise ValueError(f"{path / folder.ROWS} is damaged. Restore it from a copy, or fit again.") from None


def repeated(rows: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which rows are among the known ones. A known row answers for one row only."""
    copies = pd.Series(known).value_counts().reindex(rows, fill_value=0).to_numpy()
    return pd.Series(rows).groupby(rows).cumcount().to_numpy() < copies


def beyond_chance(repeats: np.ndarray, known: np.ndarray) -> bool:
    """Whether so many rows are unlikely to repeat known ones by chance, as they do where columns have few values."""
    if not repeats.any():
        return False
    chance = pd.Series(known).duplicated(keep=False).mean()
    return bool(repeats.mean() >= np.sqrt(chance) or repeats.sum() == len(known))
