"""How each kind of frame column becomes numbers. Imported only when there is a frame.

A field is a plain dict that describes one column: its `name`, its `kind`, the names of its dense `outputs`, and what
its kind needs (`levels`, `cycles`, `bag`).
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from torchmtl.data.arrays import as_array, comes_from
from torchmtl.data.cells import Cells, Conventions, infer_kind
from torchmtl.data.identifiers import is_named_identifier, why_not_a_feature
from torchmtl.data.names import listing
from torchmtl.data.text import BagOfWords, count_words

Field = dict[str, Any]

MAX_DENSE_LEVELS = 50
_CYCLE_DAYS = {"year": 365.2425, "week": 7.0, "day": 1.0}


def as_frame(X: Any) -> pd.DataFrame:
    """A pandas frame with distinct text names, from a frame, a series or an array of mixed values."""
    if comes_from(X, "polars"):
        columns = X.get_columns() if hasattr(X, "get_columns") else [X]
        return pd.DataFrame({column.name: _from_polars(column) for column in columns})
    if not comes_from(X, "pandas"):
        return pd.DataFrame(as_array(X, "X")).add_prefix("x")
    frame = pd.DataFrame(X).rename(columns=str)
    frame.columns = pd.Index(map(str, frame.columns))
    if frame.columns.has_duplicates:
        repeated = list(frame.columns[frame.columns.duplicated()].unique())
        raise ValueError(f"X has more than one column named {listing(repeated)}. Rename or drop the repeats.")
    return frame


def _from_polars(column: Any) -> pd.Series:
    series = pd.Series(column.to_numpy())
    if zone := getattr(column.dtype, "time_zone", None):
        return series.dt.tz_localize("UTC").dt.tz_convert(zone)
    return series.astype("category") if str(column.dtype).startswith(("Categorical", "Enum")) else series


def infer_field(column: pd.Series, *, keep_all: bool) -> Field | str:
    """The field for a column, or the reason to ignore it."""
    name, kind = str(column.name), _kind(column)
    if kind == "words" and (spelt := infer_kind(column)) != "words":
        column = _read(column, spelt)
        kind = _kind(column)
    if reason := why_ignored(column, keep_all=keep_all):
        return reason
    if kind == "number":
        return {"name": name, "kind": kind, "outputs": [name]}
    if kind in ("date", "time"):
        zone = str(getattr(column.dtype, "tz", None) or "")  # A name, but a call like "tzfile(...)" for dateutil's.
        field: Field = {"name": name, "kind": kind, "zone": "" if "(" in zone else zone}
        cycles = _cycles(_days(column, field), kind)
        parts = [f"{name} ({wave} of {cycle})" for cycle in cycles for wave in ("sin", "cos")]
        return field | {"cycles": cycles, "outputs": [name, *parts]}
    levels = sorted(set(_levels(column)[1]))
    if kind == "words" and is_free_text(levels, column.count()):
        return {"name": name, "kind": "text", "outputs": [], "bag": BagOfWords.infer(column.tolist()).state()}
    outputs = [f"{name}={level}" for level in levels] if len(levels) <= MAX_DENSE_LEVELS else []
    return {"name": name, "kind": "category", "outputs": outputs, "levels": levels}


def why_ignored(column: pd.Series, *, keep_all: bool = False) -> str | None:
    """The reason not to use a column as a feature, if there is one. With `keep_all`, only being empty is one."""
    name, kind = str(column.name), _kind(column)
    if column.isna().all():
        return "empty"
    if keep_all or kind not in ("number", "words"):
        return None
    if kind == "number":
        return why_not_a_feature(name, _numbers(column))
    if is_named_identifier(name):
        return "an identifier"
    levels = sorted(set(_levels(column)[1]))
    if len(levels) >= max(10, 0.9 * column.count()) and not is_free_text(levels, column.count()):
        return "an identifier: nearly every row has its own value"
    return None


def _kind(column: pd.Series) -> str:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    found = pd.api.types.infer_dtype(column.dropna() if column.dtype == object else column)
    if found in ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "timedelta", "timedelta64"):
        return "number"
    if found == "complex":
        raise ValueError(f"Column {column.name!r} holds complex numbers. Split it into real columns.")
    return "date" if found in ("datetime64", "datetime", "date", "period") else "time" if found == "time" else "words"


def _read(column: pd.Series, kind: str) -> pd.Series:
    """Numbers and dates that the frame holds as text."""
    remedy = 'Correct it or, if the column holds labels, convert it with astype("category").'
    cells = Cells(column, "X", remedy=remedy)
    return cells.read(kind, Conventions(decimal=None if cells.has_commas else "."))


def is_free_text(levels: list[str], rows: int) -> bool:
    """Whether the distinct values are phrases, and too varied to be categories."""
    if len(levels) <= min(MAX_DENSE_LEVELS, rows / 2):
        return False
    sample = [level[:200] for level in levels[:: max(1, len(levels) // 200)]]
    words = [1 if level.isascii() and " " not in level else count_words(level) for level in sample]
    return sum(words) >= 2.5 * len(words)


def _cycles(days: np.ndarray, kind: str) -> list[str]:
    """The cycles that the times both go round and resolve."""
    days = np.unique(days[~np.isnan(days)])
    if len(days) < 2:
        return []
    span, step = days[-1] - days[0], np.diff(days).min()
    supported = {
        "year": span >= 300 and step < 190,
        "week": span >= 13 and step < 4,
        "day": (span >= 0.9 or kind == "time") and np.ptp(days % 1) > 1e-6,
    }
    return [cycle for cycle, holds in supported.items() if holds]


def encode_field(column: pd.Series, field: Field) -> np.ndarray | sparse.csr_array:
    """The dense columns of a field, shape (rows, outputs), or its sparse block if it has no dense outputs."""
    if field["kind"] == "text":
        return BagOfWords.from_state(field["bag"]).encode(column.tolist())
    if field["kind"] == "category":
        return _one_hot(column, field)
    if _kind(column) in ("words", "category"):
        is_boolean = field["kind"] == "number" and infer_kind(column) == "boolean"
        column = _read(column, "boolean" if is_boolean else field["kind"])
    if column.isna().all():
        return np.full((len(column), len(field["outputs"])), np.nan)
    if _kind(column) != field["kind"]:
        raise ValueError(
            f"Column {column.name!r} held {field['kind']}s in fitting, but now holds {column.dropna().iloc[0]!r}."
        )
    if field["kind"] == "number":
        return _numbers(column)[:, None]
    days = _days(column, field)
    angles = [2 * np.pi * (days % _CYCLE_DAYS[cycle]) / _CYCLE_DAYS[cycle] for cycle in field["cycles"]]
    return np.column_stack([days, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))])


def _numbers(column: pd.Series) -> np.ndarray:
    if pd.api.types.infer_dtype(column).startswith("timedelta"):
        column = pd.to_timedelta(column).dt.total_seconds()
    return column.to_numpy(dtype=np.float64, na_value=np.nan)


def _days(column: pd.Series, field: Field) -> np.ndarray:
    """Days since 1970 on the local clock or, for times of day, since midnight."""
    if field["kind"] == "time":
        seconds = column.map(lambda time: 3600 * time.hour + 60 * time.minute + time.second, na_action="ignore")
        return _numbers(seconds) / 86400
    times = column.dt.to_timestamp() if isinstance(column.dtype, pd.PeriodDtype) else pd.to_datetime(column)
    if times.dt.tz is not None:
        times = (times.dt.tz_convert(field["zone"]) if field["zone"] else times).dt.tz_localize(None)
    return (times.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _levels(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's position (-1 if missing) among the distinct values, and their text; 1.0 is written "1"."""
    try:
        codes, values = pd.factorize(column)
    except TypeError:
        raise ValueError(f"Column {column.name!r} holds lists or the like. Give each value its own column.") from None
    return codes, [str(int(v) if isinstance(v, float) and v.is_integer() else v).strip() for v in values]


def _one_hot(column: pd.Series, field: Field) -> np.ndarray | sparse.csr_array:
    codes, spellings = _levels(column)
    positions = np.append(pd.Index(field["levels"]).get_indexer(spellings), -1)[codes]
    (rows,) = np.nonzero(positions >= 0)
    block = sparse.csr_array((np.ones(len(rows)), (rows, positions[rows])), shape=(len(codes), len(field["levels"])))
    if not field["outputs"]:
        return block
    dense = block.toarray()
    dense[codes < 0] = np.nan
    return dense
