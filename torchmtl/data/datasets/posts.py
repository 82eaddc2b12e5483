"""The papers' form of input: social-media posts and an air quality index, as one bag of words per city and day."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from torchmtl.data.datasets.rows import TaskRows
from torchmtl.data.labels import Labels
from torchmtl.data.names import listing
from torchmtl.data.tables import parse
from torchmtl.data.tables.cells import Table
from torchmtl.data.tables.header import read_table
from torchmtl.data.tables.record import Conventions
from torchmtl.data.text import BagOfWords

PAPERS_TERMS = 100_395


def load_posts(
    posts: Any,
    aqi: Any,
    *,
    counts: Any = None,
    columns: Sequence[str] = ("city", "day", "text", "aqi"),
    max_terms: int = PAPERS_TERMS,
    day_first: bool | None = None,
) -> TaskRows:
    """A row for each city and day that has posts: its sparse tf-idf bag of words, and its AQI or else NaN.

    A day is a date or a whole number. A time after a date is dropped, so a post belongs to the day written on it.

    Args:
        posts: A table file, a `Table` or a pandas frame, with a city, a day and a text in each row.
        aqi: Another, with a city, a day and the index in each row.
        counts: In place of the text: a sparse matrix of word counts, or its `.npz` file, with a row for each row of
            `posts`. Rows of the same city and day are added up.
        columns: The names of the columns for the city, the day, the text and the index.
        max_terms: How many of the texts' commonest words and word pairs to keep.
        day_first: Whether 01/02/2013 is in February, if no date in a table settles it.
    """
    from sklearn.feature_extraction.text import TfidfTransformer

    if len(columns) != 4:
        raise ValueError(f"columns must name the city, the day, the text and the index; got {listing(columns)}.")
    city, day, text, index = columns
    table, conventions = _table(posts, "posts", [city, day]), Conventions(day_first=day_first)
    labels = _labels(_table(aqi, "aqi", [city, day, index]), city, day, index, conventions)
    keys = _keys(table, city, day, conventions)
    labelled = labels.index.unique(0)
    cities = Labels(labelled)
    keys[city] = keys[city].map(
        {c: labelled[at] if (at := cities.find(c)) is not None else c for c in keys[city].unique()}
    )
    row, found = pd.MultiIndex.from_frame(keys).factorize(sort=True)
    y = labels.reindex(found).to_numpy()
    _refuse_unmatched(set(keys[city]), set(labelled), y)
    if counts is None:
        texts = table.column(text).astype("string").fillna("").groupby(row).agg("\n".join).tolist()
        X = BagOfWords.infer(texts, max_terms=max_terms).encode(texts)
    else:
        totals = sparse.csr_array((np.ones(len(row)), (row, np.arange(len(row))))) @ _counts(counts, len(row))
        X = sparse.csr_array(TfidfTransformer(sublinear_tf=True).fit_transform(totals))
    return TaskRows(X, y, found.get_level_values(0).to_numpy(str), found.get_level_values(1).to_numpy())


def _table(given: Any, name: str, expect: list[str]) -> Table:
    if isinstance(given, pd.DataFrame):
        return Table(name, given.rename(columns=str))
    return given if isinstance(given, Table) else read_table(given, expect=expect)


def _keys(table: Table, city: str, day: str, conventions: Conventions) -> pd.DataFrame:
    days = table.column(day).astype(object).map(_without_time)
    both = [replace(table, cells=pd.DataFrame({city: table.column(city), day: days}))]
    parsed = parse.infer(both, {city: "labels", day: "groups"}, conventions, keep_all=True)
    for name, column in parsed.frame.items():
        if column.isna().any():
            raise parse.error_at(both, str(name), column.isna(), "is empty. Fill it in, or delete the row")
    keys, kind = parsed.frame.astype({city: object}), getattr(parsed.record[day], "kind", None)
    if kind not in ("number", "date"):
        raise parse.error_at(both, day, keys[day].notna(), "is not a date or a whole number")
    return keys.assign(**{day: pd.to_datetime(keys[day] // 1, unit="D")}) if kind == "date" else keys


def _without_time(day: Any) -> Any:
    if isinstance(day, datetime) and day is not pd.NaT:
        return day.date()
    return re.sub(r"[Tt, ]+\d\d?:\d\d.*", "", day) if isinstance(day, str) else day


def _labels(table: Table, city: str, day: str, index: str, conventions: Conventions) -> pd.Series:
    keys = _keys(table, city, day, conventions)
    values = parse.infer([table], {index: "number"}, Conventions(missing=[""]), keep_all=True).frame[index]
    if (impossible := (values < 0) | (values >= 999)).any():
        raise parse.error_at([table], index, impossible, "is no AQI. Leave it empty")
    if (repeated := keys.duplicated()).any():
        raise parse.error_at([table], index, repeated, "is the second for its city and day. Give one AQI for each")
    return values.set_axis(pd.MultiIndex.from_frame(keys))


def _refuse_unmatched(posting: set[str], labelled: set[str], y: np.ndarray) -> None:
    if posting - labelled and labelled - posting:
        raise ValueError(
            f"Only the posts have {listing(sorted(posting - labelled))}, and only the AQI table has "
            f"{listing(sorted(labelled - posting))}. Spell each city alike in both, or delete its rows."
        )
    if np.isnan(y).all():
        raise ValueError("No city and day has both posts and an AQI. Check that the tables cover the same days.")


def _counts(given: Any, rows: int) -> sparse.csr_array:
    counts = sparse.csr_array(sparse.load_npz(given) if isinstance(given, str | os.PathLike) else given, dtype=float)
    if counts.shape[0] != rows:
        raise ValueError(f"counts has {counts.shape[0]} rows, but posts has {rows}. Give one row for each.")
    if not (np.isfinite(counts.data) & (counts.data >= 0) & (counts.data == counts.data.round())).all():
        raise ValueError("counts must hold whole numbers of 0 or more. Pass raw counts, not weights.")
    return counts
