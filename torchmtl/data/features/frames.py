"""How each kind of frame column becomes numbers. Imported only when there is a frame.

A field is a plain dict that describes one column: its `name`, its `reading`, the names of its dense `outputs`, and
what its kind needs (`cycles`, `bag`).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse

from torchmtl.data.arrays import as_array, comes_from, is_frame
from torchmtl.data.names import listing
from torchmtl.data.tables.cells import Table
from torchmtl.data.tables.kinds import MAX_DENSE_LEVELS
from torchmtl.data.tables.parse import Parsed, infer
from torchmtl.data.tables.record import Conventions, Reading
from torchmtl.data.text import BagOfWords

_CYCLE_DAYS = {"year": 365.2425, "week": 7.0, "day": 1.0}


def as_frame(X: Any) -> pd.DataFrame:
    """A pandas frame with distinct text names, from a frame, a series or an array of mixed values."""
    if not is_frame(X):
        return pd.DataFrame(as_array(X, "X")).add_prefix("x")
    frame = pd.DataFrame(X if comes_from(X, "pandas") else nw.from_native(X, allow_series=True).to_pandas())
    frame = frame.set_axis(list(map(str, frame.columns)), axis=1)
    if frame.columns.has_duplicates:
        repeated = list(frame.columns[frame.columns.duplicated()].unique())
        raise ValueError(f"X has more than one column named {listing(repeated)}. Rename or drop the repeats.")
    return frame


def parse_frame(X: Any, *, keep_all: bool) -> Parsed:
    """Every column of X, read for a fit."""
    if isinstance(X, Parsed):
        return X
    frame = as_frame(X)
    return infer([Table("X", frame)], dict.fromkeys(frame, "feature"), Conventions(), keep_all=keep_all)


def infer_field(parsed: Parsed, name: str) -> dict[str, Any]:
    reading, column = parsed.record[name], parsed.frame[name]
    assert isinstance(reading, Reading)
    field: dict[str, Any] = {"name": name, "reading": asdict(reading), "outputs": [name]}
    if reading.kind == "text":
        return field | {"outputs": [], "bag": BagOfWords.infer(column.tolist()).state()}
    if (levels := reading.levels) is not None:
        return field | {"outputs": [f"{name}={level}" for level in levels] if len(levels) <= MAX_DENSE_LEVELS else []}
    cycles = _cycles(column.to_numpy(), reading) if reading.kind in ("date", "time") else []
    waves = [f"{name} ({wave} of {cycle})" for cycle in cycles for wave in ("sin", "cos")]
    return field | {"cycles": cycles, "outputs": [name, *waves]}


def _cycles(days: np.ndarray, reading: Reading) -> list[str]:
    """The cycles that the times both go round and resolve."""
    days = np.unique(days[~np.isnan(days)])
    if len(days) < 2:
        return []
    span, step = days[-1] - days[0], np.diff(days).min()
    hours = 24 * np.ptp((days - days[0] + 0.5) % 1)
    supported = {
        "year": span >= 300 and step < 190,
        "week": span >= 13 and step < 4,
        "day": (span >= 0.9 or reading.kind == "time")
        and hours > 1e-4 + bool(reading.instants),  # summer time moves one
    }
    return [cycle for cycle, holds in supported.items() if holds]


def encoder(field: dict[str, Any]) -> Callable[[pd.Series], np.ndarray | sparse.csr_array]:
    """From a parsed column to its dense features, shape (rows, outputs), or its sparse block if it has none."""
    if "bag" in field:
        return BagOfWords.from_state(field["bag"]).encode
    if (levels := field["reading"]["levels"]) is not None:
        return partial(_one_hot, levels=pd.Index(levels, dtype=object), dense=bool(field["outputs"]))
    return partial(_with_waves, periods=[_CYCLE_DAYS[cycle] for cycle in field["cycles"]])


def _with_waves(column: pd.Series, periods: list[float]) -> np.ndarray:
    values = column.to_numpy(float)
    angles = [2 * np.pi * (values % period) / period for period in periods]
    return np.column_stack([values, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))])


def _one_hot(column: pd.Series, levels: pd.Index, dense: bool) -> np.ndarray | sparse.csr_array:
    codes, names = pd.factorize(column)
    positions = np.append(levels.get_indexer(names), -1)[codes]
    (rows,) = np.nonzero(positions >= 0)
    block = sparse.csr_array((np.ones(len(rows)), (rows, positions[rows])), shape=(len(codes), len(levels)))
    return np.where(codes[:, None] < 0, np.nan, block.toarray()) if dense else block
