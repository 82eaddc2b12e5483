"""The rows of a CSV, Excel or Parquet file as text, before anything is known of headers or types."""

from __future__ import annotations

import csv
import gzip
import importlib
import io
import sys
import warnings
import zipfile
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

import chardet
import clevercsv

_SEPARATORS = [",", ";", "\t", "|"]
# A table has few letters to judge by. Given every encoding, the detector takes many short Western files for Big5.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
_ENCODINGS += ["cp1252", "cp1251", "gb18030", "cp932", "cp949"]


class Sheet(NamedTuple):
    """Rows of text, not all of one length, and the CSV separator if there was one."""

    rows: list[tuple[str, ...]]
    separator: str = ""


def read_sheets(path: Path, encoding: str | None = None) -> dict[str, Sheet]:
    """The sheets of a file by name. Only a workbook has several, or names."""
    suffix = path.suffix.lower()
    if not path.exists() or path.is_dir():
        raise ValueError(f"{path} is a folder. Name the files in it." if path.is_dir() else f"{path} does not exist.")
    if suffix in (".xls", ".ods", ".numbers", ".zip", ".json", ".jsonl"):
        raise ValueError(f"{path}: {suffix} files are not read. Save the table as CSV, xlsx or Parquet.")
    try:
        if suffix in (".xlsx", ".xlsm"):
            return _read_workbook(path)
        if suffix in (".parquet", ".pq"):
            return {"": _read_parquet(path)}
        return {"": _read_text(gzip.decompress(path.read_bytes()) if suffix == ".gz" else path.read_bytes(), encoding)}
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} cannot be decoded ({error}). Save it as UTF-8, or give --encoding.") from None
    except (ValueError, LookupError, EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, ParseError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def _read_text(data: bytes, encoding: str | None) -> Sheet:
    encoding = encoding or chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("it is not text. Save the table as CSV, xlsx or Parquet, with the extension to match.")
    lines = io.StringIO(data.decode(encoding).removeprefix("\ufeff").replace("\0", ""), newline=None)
    dialect = clevercsv.Sniffer().sniff("".join(lines.readlines(10_000)), delimiters=_SEPARATORS)
    if dialect is None and data.strip():
        raise ValueError("its separator is unclear. Save it with commas, semicolons or tabs between the columns.")
    separator = getattr(dialect, "delimiter", "") or ","
    # Tab-separated files often have no quoting, and then a quotation mark is just text.
    unquoted = separator == "\t" and getattr(dialect, "quotechar", "") != '"'
    lines.seek(0)
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    rows: list[tuple[str, ...]] = []
    try:
        for row in csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True):
            rows.append(tuple(map(sys.intern, row)))  # Most cells repeat, and then take no more memory.
    except csv.Error as error:
        raise ValueError(f"row {len(rows) + 1} has an unmatched quotation mark or a huge cell ({error}).") from None
    return Sheet(rows, separator)


def _read_workbook(path: Path) -> dict[str, Sheet]:
    sheets = {}
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions, which are not read.
        for page in _optional("openpyxl", "xlsx").load_workbook(file, read_only=True, data_only=True).worksheets:
            page.reset_dimensions()  # Some programs record a wrong size.
            rows = [tuple("" if cell is None else str(cell) for cell in row) for row in page.values]
            width = max(map(len, rows), default=0)
            sheets[page.title] = Sheet([row + ("",) * (width - len(row)) for row in rows])
    return sheets


def _read_parquet(path: Path) -> Sheet:
    with path.open("rb") as file:
        table = _optional("pyarrow.parquet", "parquet").ParquetFile(file).read()
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.type.num_fields:
            raise ValueError(f"column {name!r} holds lists or records. Give each value its own column.")
        columns.append(column.cast("large_string").fill_null("").to_pylist())
    return Sheet([tuple(table.column_names), *zip(*columns, strict=True)])


def _optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        remedy = f'Run `pip install ".[{extra}]"` in the torchmtl folder.'
        raise ImportError(f"Reading {extra} files needs {module.split('.')[0]}. {remedy}") from None
