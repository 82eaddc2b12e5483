"""From tables to typed columns: `infer` makes each column's record, and `read` applies it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import union_categoricals

from torchmtl.data.errors import ReadError
from torchmtl.data.features.identifiers import holds_labels, why_not_a_feature
from torchmtl.data.tables.cells import Cells, Table
from torchmtl.data.tables.columns import read_labels, read_values, sole, table_style
from torchmtl.data.tables.kinds import infer_kind
from torchmtl.data.tables.numbers import missing_code
from torchmtl.data.tables.record import NUMERIC, Conventions, Reading, Style
from torchmtl.data.tables.totals import refuse_totals

_LONG = 100_000  # rows, from which it pays to read columns in threads


@dataclass(frozen=True)
class Parsed:
    """Rows that have been read. Estimators take them in place of a frame, and keep their record.

    Attributes:
        frame: Categories, text, and numbers for every other kind: durations in seconds, dates and times in days.
        record: For each column, how it was read or else why it is no feature.
    """

    frame: pd.DataFrame
    record: dict[str, Reading | str]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.frame), len(self.record)

    def __getitem__(self, rows: np.ndarray) -> Parsed:
        return Parsed(self.frame.iloc[rows], self.record)

    def only(self, names: Collection[str]) -> Parsed:
        return Parsed(self.frame, {name: self.record[name] for name in names})


def infer(tables: Sequence[Table], roles: Mapping[str, str], stated: Conventions, *, keep_all: bool) -> Parsed:
    """Read columns for a fit. The tables are joined by name, and each may be saved in its own way.

    Args:
        roles: By column: "feature"; "number"; "labels", which are taken as written; or "groups", of any kind.
        keep_all: Keep even the features that look like row numbers or identifiers.
    """
    reader = _Reader(tables, stated)
    return reader.run(roles, lambda name: reader.infer(name, roles[name], keep_all), known={}, learning=True)


def read(
    tables: Sequence[Table],
    record: Mapping[str, Reading],
    stated: Conventions,
    *,
    labels: Collection[str] = (),
    learning: bool = False,
) -> Parsed:
    """Read columns as a fit did, with the same checks.

    Args:
        labels: The categories whose new values are taken as written, even "NA".
        learning: Whether the rows' labels will be used. Totals are then looked for as thoroughly as in a fit.
    """
    reader, known = _Reader(tables, stated), {name: reading.levels or () for name, reading in record.items()}
    return reader.run(record, lambda name: reader.apply(name, record[name], name in labels), known, learning)


def error_at(
    tables: Sequence[Table], name: str, rows: Any, problem: str, topic: str = "", value: str = ""
) -> ReadError:
    """An error about the first of the marked rows, which run through all the tables."""
    parts = np.split(np.asarray(rows), np.cumsum([len(table.cells) for table in tables]))
    table, marked = next(pair for pair in zip(tables, parts, strict=False) if pair[1].any())
    return Cells(table.column(name), table.origin).error(marked, problem, topic, value)


class _Column(NamedTuple):
    parts: list[Cells]  # one for each table
    values: Any
    reading: Reading | str


class _Reader:
    def __init__(self, tables: Sequence[Table], stated: Conventions) -> None:
        self.tables, self.stated = tables, stated
        self.cells = cells = cache(
            lambda at, name, *missing: Cells(tables[at].column(name), tables[at].origin, missing)
        )

        def style(at: int) -> Style:
            return table_style([cells(at, name) for name in tables[at].cells], tables[at].separator)

        self.styles = [cache(partial(style, at)) for at in range(len(tables))]

    def _parts(self, name: str, missing: Sequence[str]) -> list[Cells]:
        return [self.cells(at, name, *missing) for at in range(len(self.tables))]

    def run(
        self, names: Collection[str], work: Callable[[str], _Column], known: dict[str, Any], learning: bool
    ) -> Parsed:
        ends = np.cumsum([len(table.cells) for table in self.tables])
        if ends[-1] < _LONG:
            columns = {name: work(name) for name in names}
        else:
            for style in self.styles:  # here, or each thread would work it out
                style()
            with ThreadPoolExecutor(pa.cpu_count()) as pool:
                slowest_first = sorted(names, key=lambda name: self.tables[0].column(name).dtype.kind not in "OU")
                jobs = {name: pool.submit(work, name) for name in slowest_first}
            columns = {name: jobs[name].result() for name in names}
        for at, table in enumerate(self.tables):
            if len(table.cells) > 2:
                rows = slice(ends[at] - len(table.cells), ends[at])
                read = [(parts[at], values[rows], kept) for parts, values, kept in columns.values()]
                refuse_totals(table, read, known, learning)
        kept = {name: column.values for name, column in columns.items() if isinstance(column.reading, Reading)}
        return Parsed(pd.DataFrame(kept, range(ends[-1]), copy=False), {name: c.reading for name, c in columns.items()})

    def infer(self, name: str, role: str, keep_all: bool) -> _Column:
        missing = [code for code in self.stated.missing if code]
        parts = self._parts(name, missing)
        # Labels that were declared, by their role or their type, are never taken for identifiers or missing values.
        declared = role == "labels" or any(cells.column.dtype == "category" for cells in parts)
        whole = parts[0] if len(parts) == 1 else Cells(pd.concat([c.column for c in parts]).rename(name), "", missing)
        kind = "category" if declared else infer_kind(whole)
        kind = "number" if role == "number" and kind not in NUMERIC else kind
        blank = Reading(kind, missing=missing, first_year=self.stated.first_year)
        values, reading = self._read(parts, blank, declared)
        if role == "feature" and holds_labels(name, kind, values):
            values, reading = self._read(parts, replace(blank, kind=(kind := "category")), declared)
        if role == "feature" and (reason := why_not_a_feature(name, kind, values, keep=keep_all or declared)):
            return _Column(parts, values, reason)
        levels = sorted(values.categories) if kind == "category" else None
        return _Column(parts, values, replace(reading, levels=levels, span=self._check(name, values, reading)))

    def apply(self, name: str, fitted: Reading, declared: bool) -> _Column:
        missing, first_year = [*fitted.missing, *self.stated.missing], self.stated.first_year or fitted.first_year
        parts = self._parts(name, missing)
        values, _ = self._read(parts, replace(fitted, missing=missing, first_year=first_year), declared)
        self._check(name, values, fitted)
        return _Column(parts, values, fitted)

    def _read(self, parts: list[Cells], reading: Reading, declared: bool) -> tuple[Any, Reading]:
        """A column of all the tables, and its record with what they agree on."""
        if reading.kind == "text":
            return pd.concat([cells.written.to_pandas() for cells in parts]).array, reading
        if reading.kind == "category":
            exact = [declared or (reading.levels is None and table.separator is None) for table in self.tables]
            labels = [read_labels(cells, reading.levels, as_written=e) for cells, e in zip(parts, exact, strict=True)]
            return labels[0] if len(labels) == 1 else union_categoricals(labels), reading
        values, learnt = [], []
        for cells, style in zip(parts, self.styles, strict=True):
            part, seen = read_values(cells, reading, self.stated, style)
            reading = replace(reading, instants=seen.instants, zone=seen.zone)
            values.append(part)
            learnt.append(seen)
        agreed = {key: sole(getattr(seen, key) for seen in learnt) for key in ("decimal", "day_first")}
        saved = next((seen.style for seen in learnt if seen.decimal or seen.day_first is not None), None)
        return values[0] if len(values) == 1 else np.concatenate(values), replace(reading, **agreed, style=saved)

    def _check(self, name: str, values: Any, reading: Reading) -> list[float] | None:
        """Refuse infinities and codes for missing values. Returns the column's span."""
        if reading.kind in ("category", "text"):
            return None
        span = [float(np.fmin.reduce(values)), float(np.fmax.reduce(values))]
        if np.isinf(span).any():
            raise error_at(self.tables, name, np.isinf(values), "is infinite. Correct it, or leave it empty")
        may_be_coded = reading.kind == "number" and "" not in self.stated.missing
        if may_be_coded and (code := missing_code(values, span, reading.span)):
            problem = "looks like a code for a missing value"
            raise error_at(self.tables, name, values == code[0], problem, "code", code[1])
        return span
