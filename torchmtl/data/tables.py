"""Find the table in a file: its header, its rows, and nothing else."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from torchmtl.data.names import find_columns, listing, simplified, suggestion
from torchmtl.data.sheets import Sheet, read_sheets

_MAX_TITLE_ROWS = 100
_SUMMARY = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal|合计|总计|(?P<mean>mean|average)):?")


@dataclass(frozen=True)
class Table:
    """The cells of one file as written.

    Attributes:
        origin: The file's path, for messages.
        cells: Text, with the row numbers that a spreadsheet would show as the index.
        separator: What separated the columns, if the file was text.
    """

    origin: str
    cells: pd.DataFrame
    separator: str

    def column(self, name: str) -> pd.Series:
        """The column of that name, up to letter case and spacing."""
        return self.cells[find_columns([name], list(self.cells.columns), self.origin)[0]]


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
    origin, wanted = str(path), {simplified(name) for name in expect}
    page = _choose_sheet(read_sheets(Path(path), encoding), sheet, wanted, origin)
    header = _find_header(page, wanted)
    names = _column_names(page.rows[header], origin)
    numbers = [n for n, row in enumerate(page.rows, start=1) if n > header + 1 and "".join(row).strip()]
    if not numbers:
        raise ValueError(f"{origin} has a header but no rows.")
    rows = [_fit_to_header(page.rows[n - 1], len(names), origin, n) for n in numbers]
    cells = pd.DataFrame(np.array(rows, dtype=object), index=numbers, columns=names, dtype=object)
    _refuse_summary_row(cells, origin)
    return Table(origin, cells, page.separator)


def _choose_sheet(sheets: dict[str, Sheet], name: str | None, wanted: set[str], origin: str) -> Sheet:
    if name is not None and "" not in sheets:
        if name not in sheets:
            raise ValueError(f"{origin} has no sheet {name!r}. {suggestion(name, sheets)}")
        sheets = {name: sheets[name]}
    filled = {title: page for title, page in sheets.items() if any("".join(row).strip() for row in page.rows)}
    if not filled:
        raise ValueError(f"{origin} is empty.")
    hits = {title: _hits(page.rows[_find_header(page, wanted)], wanted) for title, page in filled.items()}
    best = [title for title in filled if hits[title] == max(hits.values())]
    if len(best) > 1:
        raise ValueError(f"The table in {origin} could be on any of the sheets {listing(best)}. Name it with --sheet.")
    return filled[best[0]]


def _hits(row: Sequence[str], wanted: set[str]) -> int:
    return len(wanted.intersection(map(simplified, row)))


def _find_header(page: Sheet, wanted: set[str]) -> int:
    """The first row with most of the wanted names, among those that are about as full as any."""
    top = page.rows[:_MAX_TITLE_ROWS]
    filled = [sum(bool(cell.strip()) for cell in row) for row in top]
    candidates = [at for at, count in enumerate(filled) if 2 * count >= max(filled)]
    return max(candidates, key=lambda at: (_hits(top[at], wanted), 2 * filled[at] > max(filled)))


def _column_names(header: Sequence[str], origin: str) -> list[str]:
    names = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in header]
    while names and not names[-1]:
        names.pop()
    names = [name or f"Unnamed: {position}" for position, name in enumerate(names)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"The header of {origin} repeats {listing(repeated)}. Give every column its own name.")
    return names


def _fit_to_header(row: tuple[str, ...], width: int, origin: str, number: int) -> tuple[str, ...]:
    if len(row) < width or "".join(row[width:]).strip():
        raise ValueError(
            f"{origin}, row {number} has {len(row)} cells, but the header names {width} columns. Look for a missing or "
            f"stray separator or name, or delete the row if it is not data: {listing([cell[:30] for cell in row], 4)}."
        )
    return row[:width]


def _refuse_summary_row(cells: pd.DataFrame, origin: str) -> None:
    """Totals under a table would otherwise pass for one more, enormous, observation."""
    last = [cell.strip().casefold() for cell in cells.iloc[-1]]
    position = next(at for at, cell in enumerate(last) if cell)
    label, column = _SUMMARY.fullmatch(last[position]), cells.iloc[:, position]
    if label and len(cells) > 2 and (column == column.iloc[-1]).sum() == 1 and not (label["mean"] and all(last)):
        raise ValueError(f"{origin}, row {cells.index[-1]} is a {column.iloc[-1]!r} row, not data. Delete it.")
