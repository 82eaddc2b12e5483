"""A table's cells as they were given. A column may hold text beside typed values, which never become text."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchmtl.data.errors import ReadError
from torchmtl.data.names import find_columns

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "nan", "nat", "<na>", "null", "nil", "none", "missing", "\\n", "-", "--", "---"}
    | {"–", "—", "?", ".", "#n/a", "#na", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!"}
)
SAMPLE = 500  # cells by which a column is judged
_KINDS = {  # by the names that pandas gives to types
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal"], "number"),
    **dict.fromkeys(["datetime64", "datetime", "date", "period"], "date"),
    **dict.fromkeys(["timedelta64", "timedelta"], "duration"),
    **{"boolean": "boolean", "time": "time", "string": "text", "bytes": "text", "complex": "complex"},
}


@dataclass(frozen=True)
class Table:
    """The cells of one file or frame.

    Attributes:
        origin: The file's path or the argument's name, for messages.
        cells: Indexed by the rows' names in messages: in a file, the numbers that a spreadsheet would show.
        separator: That of a CSV file, or "" for a workbook. None for frames and Parquet, which have true nulls.
    """

    origin: str
    cells: pd.DataFrame
    separator: str | None = None

    def column(self, name: str) -> pd.Series:
        """The column of that name, up to letter case and spacing."""
        return self.cells[name if name in self.cells else find_columns([name], list(self.cells), self.origin)[0]]


class Cells:
    """One column of a table. `missing` are more spellings of a missing value."""

    def __init__(self, column: pd.Series, origin: str = "", missing: Sequence[str] = ()) -> None:
        dtype = column.dtype
        if isinstance(dtype, pd.ArrowDtype) and dtype.kind not in "Uiu" and dtype != "double[pyarrow]":
            column = pa.array(column).to_pandas(date_as_object=False).set_axis(column.index).rename(column.name)
        self.column, self.origin, self.absent = column, origin, MISSING | {word.strip().lower() for word in missing}

    @cached_property
    def parts(self) -> dict[str, pd.Series]:
        """The cells of each type, each as a whole column that is null elsewhere."""
        column = self.column.astype(object) if isinstance(self.column.dtype, pd.CategoricalDtype) else self.column
        known = column.dropna() if column.dtype == object else column
        if (kind := _KINDS.get(pd.api.types.infer_dtype(known))) is not None:
            return {kind: column}
        kinds = column.map(lambda cell: _KINDS.get(pd.api.types.infer_dtype([cell]), "label"), na_action="ignore")
        return {kind: column.where(kinds == kind) for kind in kinds.dropna().unique()}

    @cached_property
    def raw(self) -> pa.ChunkedArray:
        """The cells that are text. The others are null."""
        text = pa.array(self.parts["text"], from_pandas=True) if "text" in self.parts else pa.nulls(len(self.column))
        return pa.chunked_array(getattr(text, "chunks", [text]), text.type).cast(pa.large_string())

    @cached_property
    def written(self) -> pa.ChunkedArray:
        """The same, with the usual spellings of a missing value as nulls too."""
        return _without(self.raw, {spell(word) for word in self.absent for spell in (str.lower, str.upper, str.title)})

    @cached_property
    def text(self) -> pa.Array:
        """The same, trimmed and in lower case."""
        text = self.raw.combine_chunks()
        if not pc.all(pc.string_is_ascii(text)).as_py():
            text = pc.utf8_lower(pc.utf8_normalize(text, "NFKC"))
            text = pc.replace_substring(pc.replace_substring(text, "−", "-"), "’", "'")
        return _without(pc.ascii_trim_whitespace(pc.ascii_lower(text)), self.absent)

    @cached_property
    def sample(self) -> Cells:
        """Cells from all over the column, as many as possible of which are not missing."""
        rng, rows = np.random.default_rng(0), len(self.column)
        if rows <= SAMPLE:
            return self
        starts = 25 * rng.choice(rows // 25, SAMPLE // 25, replace=False)  # Arrow slices far faster than it picks.
        some = Cells(pd.concat([self.column.iloc[at : at + 25] for at in starts]), missing=list(self.absent))
        if 4 * some._is_present().sum() > SAMPLE:
            return some
        present = rng.permutation(np.flatnonzero(self._is_present()))
        return Cells(self.column.iloc[present[:SAMPLE]], missing=list(self.absent))

    def _is_present(self) -> np.ndarray:
        typed = [part.notna().to_numpy() for kind, part in self.parts.items() if kind != "text"]
        return np.any([np.asarray(self.text.is_valid()), *typed], axis=0)

    @cached_property
    def distinct(self) -> tuple[np.ndarray, pd.Index]:
        """Each row's position among the distinct cells, or -1 if it is null; and those cells."""
        try:
            if self.column.dtype in (object, "category") or "text" not in self.parts:
                return pd.factorize(self.column)
            encoded = self.raw.dictionary_encode().combine_chunks()  # as pandas does, with fewer copies
            return np.asarray(encoded.indices.fill_null(-1)), pd.Index(encoded.dictionary.to_pandas())
        except TypeError:
            raise ValueError(
                f"Column {self.column.name!r} holds lists or the like. Give each value its own column."
            ) from None

    def read_each(self, text: pa.Array, read: Callable[[str], float]) -> np.ndarray:
        """`read` of each distinct spelling, for every row. Its `ReadError` is given the first such row."""
        encoded, values = text.dictionary_encode(), []
        for spelling in encoded.dictionary.to_pylist():
            try:
                values.append(read(spelling))
            except ReadError as error:
                raise self.error(pc.equal(text, spelling), *error.args) from None
        return np.append(values, np.nan)[encoded.indices.fill_null(-1)]

    def error(self, rows: Any, problem: str, topic: str = "cell", value: str = "") -> ReadError:
        """An error about the first of the marked rows."""
        at = int(np.argmax(np.asarray(rows.fill_null(False) if isinstance(rows, pa.Array) else rows)))
        cell = self.column.iloc[at]
        place = f"{self.origin}, row {self.column.index[at]}, column {self.column.name!r}"
        text = "" if pd.isna(cell) is True or str(cell) == "" else repr(cell) if isinstance(cell, str) else str(cell)
        shown = text and f": {text:.80}"
        return ReadError(f"{place}{shown} {problem}", topic, value)


def _without(text: Any, spellings: Set[str]) -> Any:
    absent = pc.is_in(text, pa.array(spellings, text.type))
    return pc.if_else(absent, None, text) if pc.any(absent).as_py() else text


def matches(text: pa.Array, pattern: str) -> pa.Array:
    """Whether each cell is wholly the pattern; null where the cell is."""
    return pc.match_substring_regex(text, f"^(?:{pattern})$")
