"""Write CSV files that are whole or absent, and in which text stays text."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any, BinaryIO

from torchmtl.files import replacing

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_HARMLESS = re.compile(r"\s*(-+|[+-][\d.,][\d.,' \xa0\u202f]*([eE][+-]?\d+)?%?)\s*")


def _as_text(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def to_csv(frame: pd.DataFrame, file: BinaryIO, *, compressed: bool = False) -> None:
    """Write the columns of a frame, without its index, as UTF-8.

    Each name or cell that a spreadsheet would run as a formula gets an apostrophe in front. Signed numbers do not.
    """
    safe = frame.rename(columns=_as_text)
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind in "OU" and any(_as_text(cell) is not cell for cell in column.unique()):
            safe.isetitem(position, column.astype(object).map(_as_text))
    # With CRLF line ends, a lone carriage return inside a cell is quoted too, and so cannot start a row.
    safe.to_csv(file, index=False, lineterminator="\r\n", compression="gzip" if compressed else None)


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """`to_csv` into a file, compressed if its name ends in `.gz`. On any failure an earlier file stays whole."""
    with replacing(path) as file:
        to_csv(frame, file, compressed=os.fspath(path).lower().endswith(".gz"))
