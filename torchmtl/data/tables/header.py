"""Find the table in a file: its header, its rows, and nothing else."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from torchmtl.data.errors import ReadError
from torchmtl.data.names import listing, simplified, suggestion, tidy
from torchmtl.data.tables.cells import Table
from torchmtl.data.tables.sheets import TOP_ROWS, Sheet, read_file


def read_table(
    path: str | os.PathLike[str], *, expect: Sequence[str] = (), sheet: str | None = None, encoding: str | None = None
) -> Table:
    """Read a CSV or TSV file (gzipped or not), a workbook or a Parquet file. Titles and empty rows are skipped.

    Args:
        path: The file.
        expect: Some of the column names, which help to find the header and the sheet.
        sheet: The sheet of a workbook, needed if several have the expected columns.
        encoding: The encoding of a text file, if it is not to be detected.
    """
    origin, content = str(path), read_file(Path(path), encoding)
    if isinstance(content, pd.DataFrame):
        cells = content.set_axis(_column_names(content.columns, origin), axis=1).set_axis(range(2, len(content) + 2))
        table = Table(origin, cells)
    else:
        table = _below_header(*_choose_sheet(content, sheet, set(map(simplified, expect)), origin), origin)
    if table.cells.empty:
        raise ValueError(f"{origin} has a header but no rows.")
    return table


def _choose_sheet(sheets: dict[str, Sheet], name: str | None, wanted: set[str], origin: str) -> tuple[Sheet, int]:
    """The sheet, and the position of its header."""
    if name is not None and "" not in sheets:
        if name not in sheets:
            raise ValueError(f"{origin} has no sheet {name!r}. {suggestion(name, sheets)}")
        sheets = {name: sheets[name]}
    found = {title: header for title, page in sheets.items() if (header := _find_header(page, wanted))}
    if not found:
        raise ValueError(f"{origin} is empty.")
    best = [title for title, (hits, _) in found.items() if hits == max(found.values())[0]]
    if len(best) > 1:
        raise ReadError(f"The table in {origin} could be on any of the sheets {listing(best)}", "sheet")
    return sheets[best[0]], found[best[0]][1]


def _find_header(page: Sheet, wanted: set[str]) -> tuple[int, int] | None:
    """Of the rows that are about as full as any, the first with most wanted names: their number, and its position."""
    top = page.grid.head(TOP_ROWS).to_numpy(object, na_value="").tolist()
    filled = [sum(bool(str(cell).strip()) for cell in row) for row in top]
    hits = {
        at: len(wanted & set(map(simplified, top[at]))) for at, n in enumerate(filled) if n and 2 * n >= max(filled)
    }
    header = max(hits, key=lambda at: (hits[at], 2 * filled[at] > max(filled)), default=None)
    return None if header is None else (hits[header], header)


def _column_names(header: Iterable[object], origin: str) -> list[str]:
    names = [tidy(str(cell)) for cell in header]
    while names and not names[-1]:
        names.pop()
    names = [name or f"Unnamed: {position}" for position, name in enumerate(names)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"The header of {origin} repeats {listing(repeated)}. Give every column its own name.")
    return names


def _below_header(page: Sheet, header: int, origin: str) -> Table:
    names = _column_names(page.grid.iloc[header].to_numpy(object, na_value=""), origin)
    rows = page.grid.set_axis(range(1, len(page.grid) + 1)).iloc[header + 1 :]
    kept, lengths = ~_is_empty(rows), page.lengths[header + 1 :]
    if (wrong := kept & ((lengths < len(names)) | ~_is_empty(rows.iloc[:, len(names) :]))).any():
        at = wrong.argmax()
        raise ValueError(
            f"{origin}, row {rows.index[at]} has {lengths[at]} cells, but the header names {len(names)} columns. Look "
            "for a missing or stray separator or name, or delete the row if it is not data: "
            f"{listing([str(cell)[:30] for cell in rows.iloc[at].dropna()], 4)}."
        )
    rows = rows.iloc[:, : len(names)].set_axis(names, axis=1)
    return Table(origin, rows if kept.all() else rows[kept], page.separator)


def _is_empty(rows: pd.DataFrame) -> np.ndarray:
    empty = np.ones(len(rows), dtype=bool)
    for position, (_, column) in enumerate(rows.items()):
        cells = column[empty] if position else column
        cells = cells.map(str, na_action="ignore").astype("string") if cells.dtype == object else cells
        empty[empty] = ((cells == "") | cells.str.isspace()).to_numpy(bool, na_value=True)
        if not empty.any():
            break
    return empty
