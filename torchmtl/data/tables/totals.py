"""Totals and subtotals, which would otherwise pass for enormous observations."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from torchmtl.data.errors import ReadError
from torchmtl.data.tables.cells import SAMPLE, Cells, Table
from torchmtl.data.tables.record import NUMERIC, Reading

_ALWAYS = r"(grand|sub|sous)[- ]?totals?|total g[ée]n[ée]ral|zwischensumme|gesamt(summe|ergebnis)|[小总総][计計]"
_TOTAL = r"totals?|total[et]|totaal|summe|gesamt|insgesamt|razem|итого?|всего|合[计計]|합계"
_MAYBE = r"sum|suma|ergebnis|mean|average|mittelwert|moyenne|all|overall"  # also ordinary labels
_WORD = rf"(^|[^a-z])({_ALWAYS}|{_TOTAL}|{_MAYBE})($|[^a-z])"


def refuse_totals(
    table: Table, read: list[tuple[Cells, Any, Reading | str]], known: Mapping[str, Collection[str]], learning: bool
) -> None:
    """Raise at a row that sums up others.

    Args:
        read: The cells, the values and the record of each column that was read.
        known: By column, the labels that the fit took for data. Empty in the fit itself.
        learning: Whether to look at the other columns too, and for totals that have no label.
    """
    done = {cells.column.name for cells, _, _ in read}
    unread = [Cells(table.cells[name], table.origin) for name in table.cells if name not in done and learning]
    numbers = [values for _, values, reading in read if isinstance(reading, Reading) and reading.kind in NUMERIC]
    numbers += [cells.column.to_numpy(float, na_value=np.nan) for cells in unread if cells.column.dtype.kind in "if"]

    @cache
    def gaps() -> np.ndarray:
        """Where cells are missing, shape (columns that have any, rows)."""
        masks = [gap for _, values, _ in read if (gap := np.asarray(pd.isna(values))).any()]
        return np.array(masks, dtype=bool).reshape(-1, len(table.cells))

    labels = [cells for cells, values, _ in read if isinstance(values, pd.Categorical)]
    for cells in labels + [cells for cells in unread if cells.column.dtype.kind in "OU" and "text" in cells.parts]:
        _refuse_labelled(cells, numbers, gaps, known.get(str(cells.column.name), ()))
    # With no label to go by, a total must tower over the rest, and add up in two columns or in one beside a gap.
    votes = Counter[int]()
    for values in numbers if learning else ():
        half, some = np.fmax.reduce(values) / 2, values[:: len(values) // SAMPLE + 1]
        if 4 * np.count_nonzero(some >= half) > len(some) or not half > 0:
            continue
        if (alone := np.count_nonzero(towering := values >= half) == 1) or len(gaps()):
            rows = np.flatnonzero(towering)
            votes[rows[0]] += alone and _adds_up(values, towering, 3)
            if votes[rows[0]] > 1 or any(_adds_up(values, gap, 3) for gap in gaps()[gaps()[:, rows[:SAMPLE]].all(1)]):
                raise ReadError(f"{table.origin}, row {table.cells.index[rows[0]]} is a total of others. Delete it", "")


def _refuse_labelled(
    cells: Cells, numbers: list[np.ndarray], gaps: Callable[[], np.ndarray], known: Collection[str]
) -> None:
    """The word alone is not enough, since Total is also a firm: its rows must add up, or be unlike the others."""
    codes, labels = cells.distinct
    text = Cells(pd.Series(labels)).text
    found = pc.and_(pc.match_substring_regex(text, _WORD), pc.less(pc.utf8_length(text), 50)).fill_null(False)
    if not (suspects := [at for at in np.flatnonzero(found) if labels[at] not in known]):
        return
    spellings, counts = set(text.to_pylist()), np.bincount(codes[codes >= 0])
    rests = {at: re.sub(_WORD, " ", text[at].as_py(), count=1).strip(" :*()-") for at in suspects}
    plain = [at for at, rest in rests.items() if not rest or rest in spellings]  # "Total" and "Lyon total"
    for rows in (np.isin(codes, plain), suspected := np.isin(codes, suspects)):
        if rows.any() and any(_adds_up(values, rows, 2) for values in numbers):
            raise cells.error(rows, "marks a sum of other rows. Delete the row", "")
    for at in plain if cells.column.dtype != "category" else ():
        rows, is_sure = codes == at, bool(rests[at] or re.search(_TOTAL, text[at].as_py()))
        is_alone = counts[at] == 1 and (rows[-1] or (is_sure and np.median(counts) > 1))
        has_gaps = (is_sure or counts[at] == 1) and (gaps()[:, rows].all(1) & ~gaps()[:, ~suspected].any(1)).any()
        if is_alone or has_gaps or re.search(_ALWAYS, text[at].as_py()):
            raise cells.error(rows, "marks a total or an average, not data", "total")


def _adds_up(values: np.ndarray, rows: np.ndarray, parts: int) -> bool:
    """Whether `rows` hold the sum of the others, once for each level of totals, with at least `parts` to a total."""
    totals, rest = np.nan_to_num(values[rows]), np.nan_to_num(values[~rows])
    if np.count_nonzero(rest) < parts * len(totals) or np.abs(totals).max() <= np.abs(rest).max():
        return False
    levels = np.arange(1, 1 + min(3, len(totals)))
    return bool(np.isclose(totals.sum(), levels * rest.sum(), rtol=1e-3, atol=0).any())
