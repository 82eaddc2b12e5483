"""Write CSV files that are whole or absent, and in which text stays text."""

from __future__ import annotations

import os
import re
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_HARMLESS = re.compile(r"\s*(-+|[+-][\d.,][\d.,' \xa0\u202f]*([eE][+-]?\d+)?%?)\s*")


def _as_text(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def spreadsheet_safe(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy with an apostrophe before each name or cell that a spreadsheet would run. Signed numbers stay as is."""
    safe = frame.rename(columns=_as_text)
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind in "OU" and any(_as_text(cell) is not cell for cell in column.unique()):
            safe.isetitem(position, column.astype(object).map(_as_text))
    return safe


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write the columns of a frame, without its index, as UTF-8. On any failure an earlier file stays whole.

    A name that ends in `.gz` gives a compressed file.
    """
    path = Path(path).resolve()
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        # With CRLF line ends, a lone carriage return inside a cell is quoted too, and so cannot start a row.
        spreadsheet_safe(frame).to_csv(draft, index=False, lineterminator="\r\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
