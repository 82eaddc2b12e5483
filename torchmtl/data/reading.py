"""From the text of one or more tables to a frame of numbers, dates and labels."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from torchmtl.data.cells import MISSING, Cells, Conventions, infer_kind
from torchmtl.data.tables import Table

_REMEDY = "Correct it, name it with --missing or, if the column holds labels, name the column with --categorical."
_SENTINEL = re.compile(r"-9{3,}(\.9+)?|9{5,}0?")


def infer_kinds(tables: Sequence[Table], names: Iterable[str], missing: Sequence[str] = ()) -> dict[str, str]:
    """The kind of each named column over all tables: "number", "boolean", "date", "time" or "words"."""
    return {name: infer_kind(pd.concat([t.column(name) for t in tables]).rename(name), missing) for name in names}


def to_frame(tables: Sequence[Table], kinds: dict[str, str], conventions: Conventions) -> pd.DataFrame:
    """The named columns of all tables, end to end, indexed by file and row.

    Args:
        tables: The tables. Each may have its own decimal mark and order of day and month.
        kinds: How to read each column: as one of the kinds of `infer_kinds`, or as "labels", which are words among
            which only an empty cell is missing.
        conventions: What settles ambiguous spellings.
    """
    frames = [_read(table, kinds, conventions) for table in tables]
    return pd.concat(frames, keys=[table.origin for table in tables])


def _read(table: Table, kinds: dict[str, str], conventions: Conventions) -> pd.DataFrame:
    cells = {
        name: Cells(table.column(name), table.origin, conventions.missing, _REMEDY)
        for name, kind in kinds.items()
        if kind not in ("words", "labels")
    }
    marks = {column.decimal_mark() for name, column in cells.items() if kinds[name] == "number"} - {None}
    shown = marks.pop() if len(marks) == 1 else None
    absent = (MISSING - {"none", "nil"}) | {word.lower() for word in conventions.missing}
    columns = {}
    for name, kind in kinds.items():
        if name not in cells:
            columns[name] = _words(table.column(name), absent if kind == "words" else {""})
            continue
        # With nothing else to go by, 1.234 has a decimal point, except where semicolons hint at European usage.
        usual = None if table.separator == ";" or cells[name].has_commas else "."
        values = cells[name].read(kind, replace(conventions, decimal=conventions.decimal or shown or usual))
        columns[name] = values.dt.tz_localize(None) if kind == "date" else values
    return pd.DataFrame(columns)


def _words(column: pd.Series, absent: frozenset[str] | set[str]) -> pd.Series:
    codes, spellings = pd.factorize(column)
    tidy = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in spellings]
    words = np.array([None if word.lower() in absent else word for word in tidy], dtype=object)
    return pd.Series(words[codes], index=column.index, dtype=object)


def place(column: pd.Series, rows: pd.Series) -> str:
    """The file, row and column of the first of the marked rows, in a column of `to_frame`."""
    origin, row = column.index[rows.argmax()]
    return f"{origin}, row {row}, column {column.name!r}"


def _loosely(label: str) -> str:
    return re.sub(r"(?<=\d)\.0+$|\.$", "", unicodedata.normalize("NFKC", label).casefold())


def refuse_respelt_labels(column: pd.Series) -> None:
    """Raise if two labels differ only as "Paris", "paris" and "Paris." do: they may or may not be the same."""
    commonest: dict[str, str] = {}
    for label in column.value_counts().index:
        if (other := commonest.setdefault(_loosely(label), label)) != label:
            raise ValueError(
                f"{place(column, column == label)}: {label!r} is spelt {other!r} elsewhere. "
                "Spell them alike or, if they do differ, name the column with --categorical."
            )


def respell(labels: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """For each label, the one known label that differs from it as "Paris" does from "paris", or else itself."""
    spellings: dict[str, list[str]] = {}
    for label in known:
        spellings.setdefault(_loosely(label), []).append(label)
    matches = {label: spellings.get(_loosely(label), []) for label in labels}
    return {label: found[0] if len(found) == 1 else label for label, found in matches.items()}


def refuse_sentinels(column: pd.Series) -> None:
    """Raise if a number like -9999 lies far from all others in its column, as codes for a missing value do."""
    for extreme in (column.min(), column.max()):
        rows = column == extreme
        code = f"{extreme:.10g}"
        if _SENTINEL.fullmatch(code) and (column[~rows] - extreme).abs().min() > 0.8 * abs(extreme):
            raise ValueError(
                f"{place(column, rows)}: {code} looks like a code for a missing value. "
                f'If it is, add --missing {code}; if it is a real value, add --missing "".'
            )
