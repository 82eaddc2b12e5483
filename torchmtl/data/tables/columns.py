"""Read one column of one table by its record, and note what the record should learn from it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchmtl.data.labels import AmbiguousLabelError, Labels, spelt
from torchmtl.data.tables import dates, numbers
from torchmtl.data.tables.cells import Cells, matches
from torchmtl.data.tables.record import Conventions, Reading, Style

_NOUNS = {"time": "time of day"}


def table_style(columns: list[Cells], separator: str | None) -> Style:
    """How a table was saved: with semicolons or not, and the decimal mark and date order if its columns agree."""
    texts = [cells.sample.text.drop_null() for cells in columns if cells.column.dtype.kind in "OU"]
    marks = {numbers.shown_mark(text) for text in texts if 2 * matches(text, numbers.NUMBER).true_count >= len(text)}
    orders = {dates.shown_order(text)[0] for text in texts}
    semicolons = separator == ";" if separator else None
    return {"semicolons": semicolons, "decimal": sole(marks), "day_first": sole(orders)}


def sole(values: Any) -> Any:
    """The one value other than None, if there is just one."""
    known = set(values) - {None}
    return known.pop() if len(known) == 1 else None


def read_values(
    cells: Cells, reading: Reading, stated: Conventions, style: Callable[[], Style]
) -> tuple[np.ndarray, Reading]:
    """Numbers, durations in seconds, or dates and times in days; NaN where missing. Also the record as updated."""
    found, zoned = list[np.ndarray](), np.zeros(1, dtype=bool)
    for kind, part in cells.parts.items():
        if kind == "text":
            values, aware, reading = _read_text(cells, reading, stated, style())
        else:
            values, aware = _read_typed(cells, kind, part, reading)
        found.append(values)
        zoned = zoned | aware
    values = found[0] if len(found) == 1 else np.fmax.reduce([np.full(len(cells.column), np.nan), *found])
    if reading.kind == "date" and not np.isnan(values).all():
        if reading.instants is None:
            zone = str(getattr(cells.column.dtype, "tz", ""))  # A name, but a call like "tzfile(...)" for dateutil's.
            instants = bool(np.broadcast_to(zoned, values.shape)[np.argmin(np.isnan(values))])
            reading = replace(reading, instants=instants, zone=zone if zone and "(" not in zone else None)
        values = dates.on_one_clock(cells, values, zoned, reading)
    unit = {"date": dates.DAY, "time": dates.DAY, "duration": dates.SECOND}.get(reading.kind)
    return values / unit if unit else values, reading


def _read_typed(cells: Cells, kind: str, part: pd.Series, reading: Reading) -> tuple[np.ndarray, Any]:
    wanted = reading.kind
    if kind in ("number", "boolean") and wanted in ("number", "boolean", "date"):
        is_arrow = isinstance(part.dtype, pd.ArrowDtype)  # which, unlike pandas, makes no copy
        values = np.asarray(pa.array(part)) if is_arrow else part.to_numpy(float, na_value=np.nan)
        return _from_numbers(cells, values if values.dtype == np.int64 else np.asarray(values, float), reading), False
    if kind == wanted == "date":
        return dates.typed_dates(part)
    if kind == "time" and wanted in ("time", "duration"):
        codes, times = pd.factorize(part)
        since = [(3600 * t.hour + 60 * t.minute + t.second) * dates.SECOND + t.microsecond for t in times]
        return np.append(since, np.nan)[codes], False
    if kind == "duration" and (wanted in ("time", "duration") or reading.untyped):
        return pd.to_timedelta(part).to_numpy() / np.timedelta64(1, "s" if wanted == "number" else "us"), False
    if part.notna().any():
        raise cells.error(
            part.notna(), f"is not a {_NOUNS.get(wanted, wanted)}" + ", as in the fit" * bool(reading.span)
        )
    return np.full(len(part), np.nan), False


def _from_numbers(cells: Cells, values: np.ndarray, reading: Reading) -> np.ndarray:
    for code in (float(word.replace(",", ".")) for word in reading.missing if re.fullmatch(r"-?\d+([.,]\d+)?", word)):
        values = np.where((values == code) | (values == np.float32(code)), np.nan, values)
    return dates.numbered_dates(cells, values, reading) if reading.kind == "date" else values


def _read_text(cells: Cells, reading: Reading, stated: Conventions, style: Style) -> tuple[np.ndarray, Any, Reading]:
    """A column's own cells settle how it is written; then the user; then the fit, if saved alike; then its table."""
    kind = reading.kind
    if kind in ("time", "duration"):
        return cells.read_each(cells.text, dates.read_clock if kind == "time" else dates.read_duration), False, reading
    if kind == "date" and matches(cells.sample.text, r"\d+([.,]\d+)?").false_count:
        return (*iso, reading) if (iso := dates.read_iso(cells)) else _read_dates(cells, reading, stated, style)
    if plain := numbers.read_plain(cells):
        values, mark = plain
    else:
        # With nothing else to go by, 1.234 has a decimal point, except where semicolons hint at European usage.
        european = style["semicolons"] or pc.match_substring(cells.text, ",").true_count
        recorded, usual = reading.decimal if reading.saved_alike(style) else None, None if european else "."
        mark = numbers.shown_mark(cells.text) or stated.decimal
        mark = mark or numbers.settle_mark(cells, recorded, reading.span, style["decimal"] or usual)
        booleans = kind == "boolean" or reading.untyped or list(reading.span or ()) == [0, 1]
        values = numbers.read_numbers(cells, mark or ".", booleans=booleans)
    mark = mark or stated.decimal or style["decimal"]
    learnt = replace(reading, decimal=mark, style=style | {"decimal": style["decimal"] or mark})
    return _from_numbers(cells, values, reading), False, learnt


def _read_dates(cells: Cells, reading: Reading, stated: Conventions, style: Style) -> tuple[np.ndarray, Any, Reading]:
    shown, punctuation = dates.shown_order(cells.text)
    if shown is not None and "date" in cells.parts and pd.to_datetime(cells.parts["date"]).dt.day.max() <= 12:
        problem = "is text among dates, so a spreadsheet has swapped the days and months of those. Import it again"
        raise cells.error(cells.text.is_valid(), problem, "")
    style = style | {"punctuation": punctuation}
    recorded = reading.day_first if reading.saved_alike(style) else None
    choices = (shown, stated.day_first, recorded, punctuation == "." or None, style["day_first"])
    day_first = next((choice for choice in choices if choice is not None and punctuation), None)
    learnt = replace(reading, day_first=day_first, style=style | {"day_first": day_first})
    return *dates.read_dates(cells, day_first, reading.first_year), learnt


def read_labels(cells: Cells, levels: Any, *, as_written: bool) -> pd.Categorical:
    """Each cell as the known level that it can only mean, or else as its own text.

    Args:
        levels: Those of the fit, or None in the fit.
        as_written: Whether only empty cells are missing, and not those like "NA".
    """
    codes, distinct = cells.distinct
    labels = list(array if (array := np.asarray(distinct)).dtype.kind == "f" else distinct)  # A float32 stays one.
    known, absent = Labels(levels or ()), {""} if as_written else cells.absent - {"none", "nil"}
    names: list[Any] = []
    for at, (cell, name) in enumerate(zip(labels, spelt(labels), strict=True)):
        try:
            position = known.find(cell) if levels else None
        except AmbiguousLabelError as error:
            raise cells.error(codes == at, error.problem, "") from None
        names.append(levels[position] if position is not None else None if name.lower() in absent else name)
    positions, found = pd.factorize(np.array([*names, None], dtype=object))
    return pd.Categorical.from_codes(
        positions.astype(np.min_scalar_type(-len(positions))).take(codes), pd.Index(found, dtype=object), validate=False
    )
