"""The cells of a CSV, Excel or Parquet file, with the types that the file gives them."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import re
import warnings
import zipfile
import zlib
from collections import Counter
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

import chardet
import clevercsv
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from torchmtl.data.errors import ReadError
from torchmtl.data.tables.cells import Cells

TOP_ROWS = 100  # among which the header is looked for
_BLOCK = 2**16
# A table has few letters to judge by. Given every encoding, the detector takes many short Western files for Big5.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
_ENCODINGS += ["cp1252", "cp1251", "gb18030", "cp932", "cp949"]


class Sheet(NamedTuple):
    """A grid in which empty cells are null, the number of cells that each row had, and the separator of a CSV file."""

    grid: pd.DataFrame
    lengths: np.ndarray
    separator: str = ""


def read_file(path: Path, encoding: str | None = None) -> dict[str, Sheet] | pd.DataFrame:
    """The sheets of a workbook by name, the one nameless sheet of a text file, or the frame in a Parquet file."""
    suffix = path.suffix.lower()
    if not path.exists() or path.is_dir():
        raise ValueError(f"{path} is a folder. Name the files in it." if path.is_dir() else f"{path} does not exist.")
    if suffix in (".xls", ".ods", ".numbers", ".zip", ".json", ".jsonl"):
        raise ValueError(f"{path}: {suffix} files are not read. Save the table as CSV, xlsx or Parquet.")
    try:
        if suffix in (".xlsx", ".xlsm"):
            return _read_workbook(path)
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path)
        return {"": _read_text(gzip.decompress(path.read_bytes()) if suffix == ".gz" else path.read_bytes(), encoding)}
    except UnicodeDecodeError as error:
        raise ReadError(f"{path} cannot be decoded ({error})", "encoding") from None
    except (ValueError, LookupError, EOFError, OSError, zipfile.BadZipFile, zlib.error, ParseError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def _read_text(data: bytes, encoding: str | None) -> Sheet:
    # The detector is slow, and learns nothing from plain ASCII.
    start = next((at for at in range(0, len(data), _BLOCK) if not data[at : at + _BLOCK].isascii()), 0)
    encoding = encoding or chardet.detect(data[start : start + 4 * _BLOCK], include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("it is not text. Save the table as CSV, xlsx or Parquet, with the extension to match.")
    data = data if encoding in ("ascii", "utf-8", "utf-8-sig") else data.decode(encoding).encode()
    data = data.removeprefix(codecs.BOM_UTF8).replace(b"\0", b"")
    dialect = clevercsv.Sniffer().sniff(top := "".join(_lines(data).readlines(10_000)), delimiters=list(",;\t|"))
    if dialect is None and top.strip():
        raise ValueError("its separator is unclear. Save it with commas, semicolons or tabs between the columns.")
    separator = getattr(dialect, "delimiter", "") or ","
    # Tab-separated files often have no quoting, and then a quotation mark is just text.
    quoted = separator != "\t" or getattr(dialect, "quotechar", "") == '"'
    if quoted and f'{separator} "' in top:  # Arrow takes a quotation mark after a space for text.
        data = re.sub(rb'("[^"]*")|(?<=[,;|\t]) +(?=")', rb"\1", data)
    style: dict[str, Any] = {"delimiter": separator, "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE}
    grid, lengths = _split(data or b"\n", style)
    if quoted and b'"' in data and len(grid) < max(data.count(b"\n"), data.count(b"\r")):
        row = 0  # A cell spans lines. Arrow does not mind if that is because a stray quotation mark swallowed rows.
        try:
            for _ in csv.reader(_lines(data), strict=True, **style):
                row += 1
        except csv.Error as error:
            raise ValueError(f"row {row + 1} has an unmatched quotation mark or a huge cell ({error}).") from None
    return Sheet(grid, lengths, separator)


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8")


def _split(data: bytes, style: dict[str, Any]) -> tuple[pd.DataFrame, np.ndarray]:
    """Arrow splits the rows of the usual length, and hands back titles and other odd ones."""
    widths = Counter(len(row) for row in csv.reader(islice(_lines(data), 2 * TOP_ROWS), **style) if row)
    names, odd = [str(at) for at in range(max(widths, key=widths.__getitem__, default=1))], {}
    types = dict.fromkeys(names, pa.large_string())

    def set_aside(row: Any) -> str:
        odd[row.number - 1] = next(csv.reader([row.text[: csv.field_size_limit()]], **style))
        return "skip"

    def read(handler: Any) -> pd.DataFrame:
        quote = style["quoting"] == csv.QUOTE_MINIMAL and b'"' in data and '"'
        rules = {"quote_char": quote, "newlines_in_values": bool(quote), "ignore_empty_lines": False}
        size = min(len(data) + 1, 2**30) if handler else 2**22
        return pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(column_names=names, block_size=size, use_threads=not handler),
            pa.csv.ParseOptions(delimiter=style["delimiter"], invalid_row_handler=handler, **rules),
            pa.csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
        ).to_pandas(types_mapper=pd.ArrowDtype)

    try:
        grid = read(None)
    except pa.ArrowInvalid:  # Threads do not number the odd rows, nor say where a byte is no text.
        data.decode()
        grid = read(set_aside)
    lengths = np.full(len(grid) + len(odd), len(names))
    if odd:
        lengths[list(odd)] = [len(row) for row in odd.values()]
        rest = pd.DataFrame(odd.values(), index=list(odd)).rename(columns=str).astype(grid.dtypes.iloc[0])
        grid = pd.concat([grid.set_axis(np.delete(np.arange(len(lengths)), list(odd))), rest]).sort_index()
    return grid, lengths


def _read_workbook(path: Path) -> dict[str, Sheet]:
    try:
        import openpyxl
    except ImportError:
        raise ImportError('Reading xlsx files needs openpyxl. In the clone, run: pip install ".[xlsx]"') from None
    grids = {}
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions, which are not read.
        for page in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            page.reset_dimensions()  # Some programs record a wrong size.
            grids[page.title] = pd.DataFrame(dict(enumerate(zip_longest(*page.values))), dtype=object)
    return {title: Sheet(grid, np.full(len(grid), grid.shape[1])) for title, grid in grids.items()}


def _read_parquet(path: Path) -> pd.DataFrame:
    with pa.parquet.ParquetFile(str(path)) as file:  # As pandas.read_parquet does, but each column in one piece.
        frame, written = file.read().to_pandas(types_mapper=pd.ArrowDtype), file.schema_arrow.pandas_metadata or {}
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])
    # Parquet itself keeps only categories of text.
    categories = {column["name"] for column in written.get("columns", ()) if column["pandas_type"] == "categorical"}
    columns = {name: Cells(column).column for name, column in frame.items()}
    return pd.DataFrame(
        columns | {name: columns[name].astype("category") for name in categories & set(frame)}, copy=False
    )
